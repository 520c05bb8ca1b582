"""Both ends of the authenticated socket between the launcher and a worker that an engine started.

Its closing is how the launcher learns that the worker has died.
"""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence

from paceline._launch.fleets import messages as m
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.fleets.remote import Connection, Received
from paceline._protocol.configs import Address
from paceline._protocol.errors import FAILED_STATUS, RunFailed
from paceline._transport.wire import pipe, tls
from paceline._transport.wire.frames import Refused
from paceline._transport.wire.streams import (
    BROKEN,
    Acceptor,
    EventLoopThread,
    Stream,
    set_socket_options,
)

_CONNECT_S = 5.0
_ANSWER_S = 60.0


def accept_workers(
    listener: socket.socket, secret: bytes, deliver: Callable[[Connection, Received], None]
) -> EventLoopThread:
    """Deliver the messages of every worker that connects, on the thread that is returned."""

    async def read(stream: Stream) -> None:
        connection = _WorkerConnection(stream)
        try:
            while True:
                deliver(connection, await stream.read_value(m.FromWorker))
        finally:
            deliver(connection, RunFailed("died or was cut off"))

    background = EventLoopThread("paceline-workers")
    background.start(Acceptor().serve(listener, secret, read, identity=tls.server_context()))
    return background


class _WorkerConnection:
    """The launcher's end. Any thread may use it, and is never held up."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._loop = stream, asyncio.get_running_loop()

    def send(self, message: m.ToWorker) -> None:
        self._if_open(lambda: self._stream.writer.write(pipe.pack(message)))

    def hang_up(self) -> None:
        self._if_open(self._stream.close)

    def _if_open(self, action: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._stream.writer.is_closing() or action())


class LauncherConnection:
    """The worker's end. A thread of its own reads it, whatever the script is doing."""

    def __init__(self, on_started: Callable[[str], None], on_lost: Callable[[], None]) -> None:
        self.address: Address | None = None
        self.training_started = False
        self.outcome: m.RunEnded | None = None
        self._on_started, self._on_lost = on_started, on_lost
        self._background = EventLoopThread("paceline-launcher")
        self._stream: Stream | None = None
        self._fd: int | None = None
        self._leaving = False
        self._heard_at = 0.0
        self._released, self._closed = threading.Event(), threading.Event()
        os.register_at_fork(after_in_child=self._drop_in_child)

    def register(
        self, addresses: Sequence[Address], secret: bytes, request: m.Register
    ) -> m.Admit | m.Refusal:
        """Try each address. Raises `ConnectionError`, or `Refused` for a wrong token or version."""
        failures = []
        for address in addresses:
            try:
                return self._background.call(self._register(address, secret, request))
            except Refused:
                raise
            except BROKEN as error:
                refused = isinstance(error, ConnectionRefusedError)
                why = "connection refused" if refused else getattr(error, "strerror", None)
                failures.append(f"{address} ({why or 'no answer'})")
        raise ConnectionError(" or ".join(failures))

    def leave(self, ended: WorkerExit) -> None:
        """Report an exit, and wait until the run goes on without this worker, or is over."""
        if not self._leaving and self._stream:
            self._leaving, self._heard_at = True, time.monotonic()
            self._background.start(self._stream.write_value(ended))  # If it fails, so does `_read`.
            self._wait_for(self._released)

    def linger(self) -> None:
        """After `leave`, wait for as long as the launcher needs this process to exist."""
        if self._stream:
            self._wait_for(self._closed)

    def _wait_for(self, event: threading.Event) -> None:
        while not event.wait(0.5) and time.monotonic() < self._heard_at + _ANSWER_S:
            pass

    async def _register(
        self, address: Address, secret: bytes, request: m.Register
    ) -> m.Admit | m.Refusal:
        async with asyncio.timeout(_CONNECT_S):
            opening = asyncio.open_connection(address.host, address.port, happy_eyeballs_delay=0.25)
            stream = Stream(*await opening)
        with contextlib.ExitStack() as unless_admitted:
            unless_admitted.callback(stream.writer.transport.abort)
            set_socket_options(sock := stream.writer.get_extra_info("socket"))
            async with asyncio.timeout(_ANSWER_S):
                await stream.writer.start_tls(tls.client_context())
                certificate = stream.writer.get_extra_info("ssl_object").getpeercert(True)
                await stream.client_handshake(secret, tls.binding(certificate))
                await stream.write_value(request)
                while not isinstance(
                    answer := await stream.read_value(m.ToWorker), m.Admit | m.Refusal
                ):
                    pass  # A heartbeat may come first.
            if isinstance(answer, m.Admit):
                unless_admitted.pop_all()
                self._stream, self._fd, self.address = stream, sock.fileno(), address
                self._background.start(self._read(stream))
        return answer

    async def _read(self, stream: Stream) -> None:
        with contextlib.suppress(*BROKEN):
            while True:
                message = await stream.read_value(m.ToWorker)
                self._heard_at = time.monotonic()
                match message:
                    case m.TrainingStarted(folder):
                        self.training_started = True
                        self._on_started(folder)
                    case m.Release():
                        self._released.set()
                    case m.RunEnded():
                        self.outcome = message
        self._fd = None
        stream.close()
        if not self._leaving and self.outcome and self.outcome.evicted:
            os._exit(self.outcome.status or FAILED_STATUS)  # The script may be stuck.
        if not self._leaving and not self.outcome:
            self._on_lost()
        self._released.set()
        self._closed.set()

    def _drop_in_child(self) -> None:
        """Close a forked loader's copy of the socket, which would hide this worker's death."""
        fd, self._fd, self._stream = self._fd, None, None
        if fd is not None:
            null = os.open(os.devnull, os.O_RDONLY)
            os.dup2(null, fd, inheritable=False)  # Its socket object still owns the number.
            os.close(null)
