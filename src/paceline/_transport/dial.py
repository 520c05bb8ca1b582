"""The worker's end of one connection to a coordinator, or to the relay that stands for it."""

import contextlib
import os
import select
import socket
import time
import weakref
from typing import IO, cast

from paceline._protocol import requests
from paceline._protocol.configs import Endpoint
from paceline._protocol.messages import ToCoordinator, ToWorker
from paceline._transport import frames, pipe


class _Dialled:
    """Every method may raise `OSError` or `PeerError`, after which it must be closed."""

    def __init__(self, endpoint: Endpoint, port: int, timeout_s: float) -> None:
        self.socket = socket.create_connection((endpoint.host, port), timeout_s)
        _sockets.add(self.socket)
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handshake = frames.WorkerHandshake(endpoint.secret, self._read(frames.CHALLENGE_BYTES))
            self.socket.sendall(handshake.response)
            self._channel = handshake.finish(self._read(frames.VERDICT_BYTES))
        except BaseException:
            self.socket.close()
            raise

    def close(self) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            data += self._some(count - len(data))
        return data

    def _some(self, most: int) -> bytes:
        if data := self.socket.recv(most):
            return data
        raise ConnectionResetError("it closed the connection")


class Connection(_Dialled):
    """A control link."""

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        super().__init__(endpoint, endpoint.port, timeout_s)
        self.heard_at = time.monotonic()
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)

    def send(self, message: ToCoordinator) -> None:
        self.socket.sendall(self._channel.pack(message))

    def receive(self, timeout_s: float) -> list[ToWorker]:
        """Whatever comes within the time, which may be nothing."""
        if not self._poll.poll(max(0.0, timeout_s) * 1000):
            return []
        data = self._some(2**16)
        self.heard_at = time.monotonic()
        return list(self._channel.unpack(data))

    def interrupt(self) -> None:
        """Make a `receive` on another thread fail."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Request(_Dialled):
    """After the errand, the socket carries bare bytes. They never leave this host unprotected."""

    def __init__(self, endpoint: Endpoint, errand: requests.Request, timeout_s: float) -> None:
        super().__init__(endpoint, endpoint.request_port, timeout_s)
        self._files = contextlib.ExitStack()
        self.socket.sendall(pipe.pack(errand))

    def as_file(self) -> IO[bytes]:
        return cast(IO[bytes], self._files.enter_context(self.socket.makefile("rwb")))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._files.close()
        super().close()


_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked loader process that kept a socket open would hide this worker's death."""
    for sock in list(_sockets):
        if (fd := sock.detach()) >= 0:
            os.close(fd)


os.register_at_fork(after_in_child=_close_in_child)
