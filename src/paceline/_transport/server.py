"""The coordinator's process.

Its launcher writes a `CoordinatorConfig` and then events to its standard input, and reads
records from its
standard output, with `None` between them as a sign of life.
"""

import asyncio
import contextlib
import itertools
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from typing import IO, Any, cast

from paceline._coordinator import events as e
from paceline._coordinator.core import Coordinator
from paceline._protocol.configs import CoordinatorConfig
from paceline._protocol.errors import FAILED_STATUS, PeerError, signal_status
from paceline._protocol.messages import ToCoordinator, ToWorker
from paceline._protocol.records import Record, Round, Telemetry
from paceline._transport import frames, pipe
from paceline._transport.checkpoint_server import CheckpointServer
from paceline._transport.gateway import Gateway
from paceline._transport.shell import CoordinatorShell
from paceline._transport.streams import HANDSHAKE_S, MAX_STRANGERS

FromLauncher = e.Exited | e.Halt | e.RaiseAlert

_TICK_S = 0.1
_LAST_WORDS_S = 2.0
_MAX_UNSENT_BYTES = 2 * frames.MAX_FRAME_BYTES
_MAX_UNREAD_RECORDS = 10_000


class _Connection(asyncio.Protocol):
    def __init__(self, server: "Server", link: int, secret: bytes) -> None:
        self._server = server
        self._link = link
        self._handshake = frames.CoordinatorHandshake(secret)
        self._response = b""
        self._channel: frames.Channel[ToCoordinator] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._deadline = asyncio.get_running_loop().call_later(HANDSHAKE_S, self.close)
        self._transport.write(self._handshake.challenge)
        self._server.meet(self._link, self)

    def data_received(self, data: bytes) -> None:
        try:
            if self._channel is None:
                data = self._shake_hands(data)
            for message in self._channel.unpack(data) if self._channel else ():
                self._server.handle(e.Received(self._link, message))
        except PeerError as error:
            if isinstance(error, frames.Refused):
                self._transport.write(error.reply)
            self.close()
            host = (self._transport.get_extra_info("peername") or ["an unknown address"])[0]
            self._server.handle(
                e.RaiseAlert("refused", f"dropped a connection from {host}: {error}")
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._server.forget(self._link)

    def send(self, message: ToWorker) -> bool:
        """False if the worker is there, and yet the message cannot be delivered."""
        assert self._channel is not None
        if self._transport.is_closing():
            return True
        with contextlib.suppress(ValueError):
            if self._transport.get_write_buffer_size() < _MAX_UNSENT_BYTES:
                self._transport.write(self._channel.pack(message))
                return True
        self._transport.abort()
        return False

    def close(self) -> None:
        self._transport.close()
        # A frozen peer never takes what is left to send.
        self._deadline = asyncio.get_running_loop().call_later(HANDSHAKE_S, self._transport.abort)

    def _shake_hands(self, data: bytes) -> bytes:
        """Return whatever follows the handshake."""
        missing = frames.RESPONSE_BYTES - len(self._response)
        self._response += data[:missing]
        if len(self._response) == frames.RESPONSE_BYTES:
            verdict, self._channel = self._handshake.accept(self._response)
            self._transport.write(verdict)
            self._deadline.cancel()
            self._server.trust(self._link)
        return data[missing:]


class Server:
    def __init__(self, brief: CoordinatorConfig, output: IO[bytes]) -> None:
        self._brief = brief
        self._links = itertools.count()
        self._strangers: dict[int, _Connection] = {}
        self._trusted: dict[int, _Connection] = {}
        self._launcher_is_gone = False
        self._unread: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._station = CoordinatorShell(
            Coordinator(brief.muster),
            brief.script,
            self._publish,
            endpoint=brief.endpoint,
            public=brief.public_fd is not None,
            folder=brief.folder,
            dashboard=brief.dashboard,
        )
        threading.Thread(target=self._write_records, args=(output,), daemon=True).start()

    async def serve(self, orders: IO[bytes]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_crash)
        threading.Thread(target=self._read_orders, args=(orders, loop), daemon=True).start()
        self._open_the_gate(loop)
        await loop.create_server(
            lambda: _Connection(self, next(self._links), self._brief.endpoint.secret),
            sock=socket.socket(fileno=self._brief.control_fd),
            backlog=socket.SOMAXCONN,
        )
        while not self._launcher_is_gone or (self._trusted and not self._station.ended):
            self.handle(e.Tick())
            self._publish(None)
            await asyncio.sleep(_TICK_S)
        # Workers hang up when they have read the verdict. Leaving first could cut it off.
        deadline = loop.time() + _LAST_WORDS_S
        while self._trusted and loop.time() < deadline:
            await asyncio.sleep(_TICK_S / 10)
        self._station.close()

    def handle(self, event: e.Event) -> None:
        undelivered = []
        for effect in self._station.handle(event):
            if (connection := self._trusted.get(effect.link)) is None:
                continue
            if isinstance(effect, e.Hangup):
                connection.close()
            elif not connection.send(effect.message):
                undelivered.append(e.Undelivered(effect.link, type(effect.message).__name__))
        for failure in undelivered:
            self.handle(failure)

    def meet(self, link: int, connection: _Connection) -> None:
        self._strangers[link] = connection
        if len(self._strangers) > MAX_STRANGERS:
            self._strangers.pop(next(iter(self._strangers))).close()

    def trust(self, link: int) -> None:
        if connection := self._strangers.pop(link, None):
            self._trusted[link] = connection

    def forget(self, link: int) -> None:
        self._strangers.pop(link, None)
        if self._trusted.pop(link, None):
            self.handle(e.Closed(link))

    def _open_the_gate(self, loop: asyncio.AbstractEventLoop) -> None:
        def refused(text: str) -> None:
            loop.call_soon_threadsafe(self.handle, e.RaiseAlert("refused", text))

        brief = self._brief
        self._gate = Gateway(
            brief.endpoint,
            CheckpointServer(brief.script, lambda: self._station.folder),
            local=socket.socket(fileno=brief.request_fd),
            public=None if brief.public_fd is None else socket.socket(fileno=brief.public_fd),
            refused=refused,
        )

    def _publish(self, record: Record | None) -> None:
        # A launcher that is suspended must not hold up the run. The log misses nothing.
        # It can do without rounds, vitals and signs of life, but acts on the rest.
        backlog = self._unread.qsize()
        if (record is None and backlog) or (
            isinstance(record, Round | Telemetry) and backlog > _MAX_UNREAD_RECORDS
        ):
            return
        self._unread.put(record)

    def _write_records(self, output: IO[bytes]) -> None:
        with contextlib.suppress(OSError):
            while True:
                pipe.write(output, self._unread.get())

    def _read_orders(self, orders: IO[bytes], loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(EOFError):
            while True:
                loop.call_soon_threadsafe(self.handle, pipe.read(orders, FromLauncher))
        loop.call_soon_threadsafe(self._lose_launcher)

    def _lose_launcher(self) -> None:
        self._launcher_is_gone = True
        self.handle(e.Halt(signal_status(signal.SIGHUP), "the launcher is gone"))


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """After a bug, no state can be trusted. A new coordinator starts clean from the workers."""
    error = context.get("exception")
    if error is None or isinstance(error, OSError):
        return
    traceback.print_exception(error)
    os._exit(FAILED_STATUS)


def main() -> None:
    # A scheduler signals every process of a job. The workers need this one to commit and save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    brief = pipe.read(sys.stdin.buffer, CoordinatorConfig)
    asyncio.run(Server(brief, sys.stdout.buffer).serve(sys.stdin.buffer))
    os._exit(0)  # The threads are blocked on the pipes, which would trip an orderly exit.


if __name__ == "__main__":
    main()
