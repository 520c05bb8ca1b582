"""What the relay and the gate do with asyncio's streams, and the thread that they do it on."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from paceline._protocol.errors import PeerError
from paceline._transport import frames, pipe

CHUNK_BYTES = 2**18
HANDSHAKE_S = 10.0

# All that a link can do wrong. A timeout and a TLS error are both an `OSError`.
BROKEN = (OSError, EOFError, PeerError)

MAX_STRANGERS = 256

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Stream:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send(self, data: bytes | memoryview) -> None:
        self.writer.write(data)
        await self.writer.drain()

    async def say(self, value: object) -> None:
        await self.send(pipe.pack(value))

    async def hear(self, kind: Any) -> Any:
        (length,) = pipe.LENGTH.unpack(await self.reader.readexactly(pipe.LENGTH.size))
        if length > frames.MAX_FRAME_BYTES:
            raise PeerError(f"it sent a message of {length:,} bytes")
        try:
            return msgspec.msgpack.decode(await self.reader.readexactly(length), type=kind)
        except msgspec.DecodeError as error:
            raise PeerError(f"it sent no valid message: {error}") from None

    async def prove(self, secret: bytes, binding: bytes = b"") -> None:
        """The handshake, from the side that dialled."""
        challenge = await self.reader.readexactly(frames.CHALLENGE_BYTES)
        handshake = frames.WorkerHandshake(secret, challenge, binding)
        await self.send(handshake.response)
        handshake.finish(await self.reader.readexactly(frames.VERDICT_BYTES))

    async def challenge(self, secret: bytes, binding: bytes = b"") -> None:
        """The handshake, from the side that listened."""
        handshake = frames.CoordinatorHandshake(secret, binding)
        await self.send(handshake.challenge)
        try:
            verdict, _ = handshake.accept(await self.reader.readexactly(frames.RESPONSE_BYTES))
        except frames.Refused as refusal:
            await self.send(refusal.reply)
            raise
        await self.send(verdict)

    def close(self, linger_s: float = 30.0) -> None:
        """What is unsent still goes out, unless the peer is frozen and takes none of it in time."""
        transport = self.writer.transport

        def abort_if_unsent() -> None:
            if transport.get_write_buffer_size():  # Aborting a transport that has closed raises.
                transport.abort()

        if not transport.is_closing() and transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(linger_s, abort_if_unsent)
        self.writer.close()


async def stream_on(sock: socket.socket, **tls: Any) -> Stream:
    """For a socket that was accepted."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, **tls)
    return Stream(reader, asyncio.StreamWriter(transport, protocol, reader, loop))


def tune(sock: Any) -> None:
    """A NAT forgets a quiet connection, and a host that loses power closes none."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 20)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)


async def splice(one: Stream, other: Stream) -> None:
    """Copy both ways until either side ends."""

    async def copy(source: Stream, target: Stream) -> None:
        while data := await source.reader.read(CHUNK_BYTES):
            await target.send(data)

    await first_of(copy(one, other), copy(other, one))


async def first_of(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run them until one ends, or its link breaks."""

    async def until_broken(job: Coroutine[Any, Any, None]) -> None:
        with contextlib.suppress(*BROKEN):
            await job

    tasks = [asyncio.create_task(until_broken(job)) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


class Porter:
    """Accepts connections. Those that have proved nothing yet are few, and not for long."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._strangers: dict[asyncio.Task[Any], None] = {}  # Oldest first.

    async def accept(
        self, listener: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of descriptors, or the peer has gone already.
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._serve(sock, serve))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # A flood must not keep the others from running.

    @contextlib.contextmanager
    def stranger(self) -> Iterator[None]:
        """Around a handshake. The oldest is cancelled to make room for a new one."""
        task = asyncio.current_task()
        assert task is not None
        self._strangers[task] = None
        if len(self._strangers) > MAX_STRANGERS:
            del self._strangers[oldest := next(iter(self._strangers))]
            oldest.cancel()
        deadline = asyncio.get_running_loop().call_later(HANDSHAKE_S, task.cancel)
        try:
            yield
        finally:
            deadline.cancel()
            self._strangers.pop(task, None)

    @staticmethod
    async def _serve(
        sock: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        with contextlib.suppress(*BROKEN):
            await serve(sock)


class Background:
    """An event loop on a thread of its own, which lasts until it is closed or the process ends."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._jobs: list[object] = []  # The loop holds its tasks only weakly.
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def start(self, job: Coroutine[Any, Any, None]) -> None:
        self._jobs.append(asyncio.run_coroutine_threadsafe(job, self._loop))

    def call(self, job: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(job, self._loop).result()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(2.0)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
