"""Nameless network namespaces, which end with their last process. They need root and iproute2."""

import ctypes
import os
import shutil
import socket
import subprocess

from suite.trial import Unavailable

INTERFACE = "eth0"
ADDRESSES = ("10.78.0.1", "10.78.0.2")

_NEW_NETWORK, _NEW_HOST_NAME = 0x40000000, 0x04000000
_LIBC = ctypes.CDLL(None, use_errno=True)


def isolate() -> None:
    """Leave this process only loopback, for baselines that listen on every interface."""
    if not hasattr(_LIBC, "unshare") or _LIBC.unshare(_NEW_NETWORK | _NEW_HOST_NAME):
        raise Unavailable("it needs a network namespace, and making one needs root on Linux")
    socket.sethostname("localhost")
    _run("ip link set lo up")


class Hosts:
    """Where ranks run: here, or with `mbit`, on two new hosts. This process is on the first."""

    def __init__(self, mbit: int | None) -> None:
        self._namespaces: list[int] = []
        if mbit is None:
            return
        for _ in ADDRESSES:
            isolate()
            self._namespaces.append(os.open("/proc/self/ns/net", os.O_RDONLY))
        first = f"/proc/{os.getpid()}/fd/{self._namespaces[0]}"
        _run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {first}")
        for rank in (1, 0):
            self.enter(rank)
            _run(f"ip address add {ADDRESSES[rank]}/24 dev {INTERFACE}")
            _run(f"ip link set {INTERFACE} up")
            _run(f"tc qdisc add dev {INTERFACE} root tbf rate {mbit}mbit burst 32kb latency 100ms")

    @property
    def interface(self) -> str:
        return INTERFACE if self._namespaces else "lo"

    def enter(self, rank: int) -> None:
        if self._namespaces and _LIBC.setns(self._namespaces[rank], _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def _run(command: str) -> None:
    tool, *arguments = command.split()
    path = shutil.which(tool) or shutil.which(tool, path="/usr/sbin:/sbin")
    if path is None:
        raise Unavailable(f"it needs {tool}; install iproute2")
    done = subprocess.run([path, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")
