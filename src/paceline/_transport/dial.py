"""The worker's end of one connection to a coordinator."""

import contextlib
import select
import socket
import time

from paceline._protocol.messages import ToCoordinator, ToWorker
from paceline._protocol.ticket import Door
from paceline._transport import frames


class Connection:
    """Every method may raise `OSError` or `PeerError`, after which it must be closed."""

    def __init__(self, door: Door, timeout_s: float) -> None:
        self._socket = socket.create_connection((door.host, door.port), timeout_s)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handshake = frames.WorkerHandshake(door.secret, self._read(frames.CHALLENGE_BYTES))
            self._socket.sendall(handshake.response)
            self._channel = handshake.finish(self._read(frames.VERDICT_BYTES))
        except BaseException:
            self._socket.close()
            raise
        self.local_host: str = self._socket.getsockname()[0]
        self.heard_at = time.monotonic()
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: ToCoordinator) -> None:
        self._socket.sendall(self._channel.pack(message))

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
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            data += self._some(count - len(data))
        return data

    def _some(self, most: int) -> bytes:
        if data := self._socket.recv(most):
            return data
        raise ConnectionResetError("it closed the connection")
