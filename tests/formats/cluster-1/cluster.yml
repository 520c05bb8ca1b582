# Version 1 of the cluster file, with every key. Every later release must read it as it is.
version: 1
coordinator: {host: head.lan, port: 1337}
env:
  OMP_NUM_THREADS: 4
  RELEASE: 1.10
hosts:
  - &first
    host: box1
    devices: [0, "cuda:1", cpu]
    path: ~/my project
    python: .venv/bin/python
    interface: eth0
    tunnel: true
    ssh:
      target: box1.lan
      port: 2222
      user: me
      identity_file: keys/lab
      options:
        - ProxyJump=gateway
        - ConnectTimeout 5
    env:
      DATA: /data/café
  - <<: *first
    host: box2
    devices: all
    tunnel: false
    ssh: {identity_file: ~/.ssh/lab}
  - you@box3
