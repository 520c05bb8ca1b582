"""One command starts workers on several hosts, or says which host is unfit and why."""

import json
import signal
import sys

from support.checks import assert_exactly_once

AWKWARD = ["two words", 'it\'s "quoted"', "$(touch ran) `touch ran`", "a\nb", "!! *", "\\", "", "é"]


def test_three_hosts_train_one_model_through_an_interrupt_and_a_resume(lab, jobs):
    box1, box2, box3 = lab.box(), lab.box(), lab.box()
    script = jobs.script(f"""
        print(json.dumps([os.getcwd(), sys.argv[1:], os.environ.get("VALUE")]))
        print("a complaint", file=sys.stderr)
        assert os.uname().nodename == "head" or not os.path.exists({str(lab.folder)!r})
        os.chdir({str(jobs.home)!r})
        train_cells(3000, 2, batch_size=1, step_s=0, hold="go")
    """)
    (box1.home / ".bashrc").write_text("echo Welcome; echo No mail >&2; printf 'no line end'")
    copy = box3.home / " ".join(AWKWARD).replace("\n", "")
    copy.mkdir()
    (copy / script.name).write_text(script.read_text() + "# An edit.\n")
    value = "|".join(AWKWARD)
    third = lab.entry(box3, path=f"~/{copy.name}", env={"VALUE": value})
    cluster = lab.cluster(box1, box2, third, env={"VALUE": "~/$HOME"})

    job = lab.run(cluster, script, *AWKWARD)
    job.wait_for_work(0, 1, 2)
    job.process.send_signal(signal.SIGINT)
    job.finish(130)

    assert f"[box1:0] {json.dumps([str(jobs.home), AWKWARD, '~/$HOME'])}\n" in job.out
    assert f"[box3:2] {json.dumps([str(copy), AWKWARD, value])}\n" in job.out
    assert "[box2:1] a complaint\n" in job.err
    assert "Welcome" not in job.out + job.err
    (warning,) = job.records("alert", kind="script")
    assert "rank 2 on box3" in warning["text"] and warning["text"] in job.err
    assert job.records("note", text="weights travel over gloo")
    assert f"--resume --dir {lab.folder} --cluster {cluster}" in job.err
    lab.assert_boxes_are_idle()

    jobs.touch("go")
    here = {"host": "localhost", "devices": ["cpu"]}
    job = lab.run(lab.cluster(here, box2), "--resume", script).finish()

    assert list(job.results()) == [0, 1]
    assert_exactly_once(job.results())
    assert job.records("started")[0]["step"] > 0
    assert not job.records("alert", kind="backend")
    assert list(lab.folder.glob("checkpoints/*-final/model.safetensors"))
    assert (lab.folder / "report.html").exists()
    lab.assert_boxes_are_idle()


def test_every_mistake_in_the_file_is_named_at_once(lab, jobs):
    impostor = jobs.home / "impostor"
    impostor.write_text(f'#!/bin/sh\nexec {sys.executable} "$1" "$2" "$3" elsewhere\n')
    impostor.chmod(0o755)
    cluster = lab.cluster(
        lab.entry(lab.box(), path="~/nowhere", tunnel=True),
        lab.entry(lab.box(), path="~"),
        lab.entry(lab.box(), python="bin/python"),
        lab.entry(lab.box(), devices=[63]),
        lab.entry(lab.box(), interface="ib0"),
        lab.entry(lab.box(), python="./impostor"),
        lab.box(),
    )
    # What a login script leaves in the background keeps ssh from ending.
    lingerer = lab.boxes[1]
    (lingerer.home / ".bashrc").write_text("(while echo >&2; do sleep 0.2; done) &")

    job = lab.run(cluster, jobs.script("")).finish(2)

    for complaint in (
        "cluster.json:8: hosts[0].path: box1 has no folder ~/nowhere",
        f"hosts[1].path is {lingerer.home} on box2, which has no script train.py",
        "hosts[2].python: box3 has no bin/python",
        "hosts[3].devices lists GPU 63, but box4 has",
        "hosts[4].interface is ib0, but box5 has addresses only on lo (127.0.0.1), eth0 (",
        "hosts[5].host is box6, but its part of the launch came to elsewhere",
    ):
        assert complaint in job.err
    assert "box7" not in job.err
    lab.assert_boxes_are_idle()


def test_hosts_that_do_not_let_us_in_or_speak_another_version(lab, jobs):
    newer = jobs.home / "newer"
    newer.mkdir()
    (newer / "sitecustomize.py").write_text(
        "from paceline._protocol import messages\nmessages.VERSION = 999\n"
    )
    cluster = lab.cluster(
        lab.box(known=False),
        lab.box("AuthorizedKeysFile none"),
        lab.box("Port 2222"),
        lab.entry(lab.box("AllowStreamLocalForwarding no"), tunnel=True),
        lab.entry(lab.box(), env={"PYTHONPATH": str(newer)}),
    )

    job = lab.run(cluster, jobs.script("")).finish(1)

    for complaint in (
        "hosts[0]: ssh to box1 failed: Host key verification failed; log in once",
        "box2: Permission denied (publickey); put your key there",
        "box3 port 22: Connection refused; see that `ssh",
        "a tunnel needs AllowTcpForwarding and AllowStreamLocalForwarding",
        "Paceline on box5 speaks protocol version 999",
    ):
        assert complaint in job.err
    assert "box1" not in lab.known_hosts.read_text()
    lab.assert_boxes_are_idle()


def test_a_host_that_cannot_reach_the_coordinator_says_where_it_tried(lab, jobs):
    box = lab.box("Port 2222")
    with lab.ssh_config.open("a") as config:
        config.write(f"Host alias\nHostName {box.address}\nPort 2222\nHostKeyAlias box1\n")
    lab.head.firewall(incoming=["tcp dport 1337 reject with tcp reset"])
    cluster = lab.cluster(lab.entry(box, host="alias"), coordinator={"port": 1337})

    job = lab.run(cluster, jobs.script("")).finish(2)

    tried = f"{lab.head.address}:1337 (connection refused) or head:1337 (connection refused)"
    assert f"alias cannot reach the coordinator at {tried}" in job.err
    assert "tunnel: true" in job.err
    lab.assert_boxes_are_idle()


def test_a_dry_run_contacts_nobody(lab, jobs):
    cluster = lab.cluster(lab.entry(lab.box(), env={"API_KEY": "hunter2"}))
    lab.head.firewall(outgoing=["meta l4proto { tcp, udp } counter"])

    job = lab.run(cluster, "--dry-run", jobs.script("")).finish()

    assert "host         box1\n" in job.out and "-- box1 'sh -s'" in job.out
    assert "API_KEY" in job.out and "hunter2" not in job.out
    assert lab.head.counted_bytes() == [0]
    assert not lab.folder.exists()
