"""Finds out in seconds whether workers can dial each other, which Gloo would take a minute to."""

import contextlib
import errno
import ipaddress
import os
import select
import socket
import time

import msgspec
import psutil

from paceline._exchange.interface import Unreachable
from paceline._exchange.rendezvous import LinkStore
from paceline._protocol.messages import Group, Route

_PROBE_S = 4.0  # Time for two lost packets.


def own_address(route: Route, group: Group) -> str:
    """The address by which this worker reached the coordinator.

    On the coordinator's own host that is loopback. There, it is the one that the others reached.
    """
    if group.head and ipaddress.ip_address(route.address).is_loopback:
        with contextlib.suppress(OSError), _listen(group.head):
            return group.head
    return route.address


def interface_of(address: str) -> str | None:
    return next(
        (
            name
            for name, entries in psutil.net_if_addrs().items()
            if any(entry.address.partition("%")[0] == address for entry in entries)
        ),
        None,
    )


class Beacon:
    """A port for peers to try. The kernel answers them, so nothing is ever accepted or read."""

    def __init__(self, address: str) -> None:
        self._socket = _listen(address)

    def check_peers(self, store: LinkStore, group: Group, site: str) -> None:
        """Dial one worker of each other host. Raises `Unreachable`."""
        address, port = self._socket.getsockname()[:2]
        store.set(f"beacon/{group.index}", msgspec.json.encode([site, address, port]))
        peers = {}
        for index in range(group.size):
            theirs = msgspec.json.decode(store.get(f"beacon/{index}"), type=tuple[str, str, int])
            if theirs[0] != site:
                peers[theirs[0]] = index, theirs[1], theirs[2]
        deadline = time.monotonic() + _PROBE_S
        with contextlib.ExitStack() as stack:
            dials = []
            for index, host, port in peers.values():
                sock = stack.enter_context(socket.socket(_family(host)))
                sock.setblocking(False)
                dials.append((sock, sock.connect_ex((host, port)), index, host))
            for sock, code, index, host in dials:
                if why := _failure(sock, code, deadline):
                    raise Unreachable(index, address, host, why)

    def close(self) -> None:
        self._socket.close()


def _failure(sock: socket.socket, code: int, deadline: float) -> str | None:
    if code == errno.EINPROGRESS:
        poll = select.poll()
        poll.register(sock, select.POLLOUT)
        if not poll.poll(max(0.0, deadline - time.monotonic()) * 1000):
            return f"no answer in {_PROBE_S:g} s"
        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return os.strerror(code) if code else None


def _listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=_family(address), backlog=socket.SOMAXCONN)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
