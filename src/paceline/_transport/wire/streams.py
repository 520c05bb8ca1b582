"""Accepts, authenticates and joins connections under asyncio, on a thread of its own if need be."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from paceline._protocol.errors import PeerError
from paceline._transport.wire import frames, pipe

CHUNK_BYTES = 2**18
HANDSHAKE_S = 10.0

# All that a link can do wrong. A timeout and a TLS error are both an `OSError`.
BROKEN = (OSError, EOFError, PeerError)

_MAX_UNAUTHENTICATED = 256

_T = TypeVar("_T")


@dataclass(eq=False)
class Stream:
    """Both directions of one connection."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    channel: frames.Channel[Any] = field(init=False)  # Once the handshake has succeeded.

    async def send(self, data: bytes | memoryview) -> None:
        self.writer.write(data)
        await self.writer.drain()

    async def write_value(self, value: object) -> None:
        await self.send(pipe.pack(value))

    async def read_value(self, kind: Any) -> Any:
        (length,) = pipe.LENGTH.unpack(await self.reader.readexactly(pipe.LENGTH.size))
        if length > frames.MAX_FRAME_BYTES:
            raise PeerError(f"it sent a message of {length:,} bytes")
        try:
            return msgspec.msgpack.decode(await self.reader.readexactly(length), type=kind)
        except msgspec.DecodeError as error:
            raise PeerError(f"it sent no valid message: {error}") from None

    async def client_handshake(self, secret: bytes, binding: bytes = b"") -> None:
        await self.shake_hands(frames.client_handshake(secret, binding))

    async def shake_hands(self, handshake: frames.Handshake[Any]) -> None:
        """Drive either side of the handshake. It does not yield to the loop after its last read."""
        outgoing, count = next(handshake)
        try:
            while True:
                self.writer.write(outgoing)
                outgoing, count = handshake.send(await self.reader.readexactly(count))
        except StopIteration as done:
            self.channel = done.value

    def close(self, linger_s: float = 30.0) -> None:
        """What is unsent still goes out, unless the peer is frozen and takes none of it in time."""
        transport = self.writer.transport

        def abort_if_unsent() -> None:
            if transport.get_write_buffer_size():  # Aborting a transport that has closed raises.
                transport.abort()

        if not transport.is_closing() and transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(linger_s, abort_if_unsent)
        self.writer.close()


async def accepted_stream(sock: socket.socket, **tls: Any) -> Stream:
    """Wrap a socket that was accepted."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, **tls)
    return Stream(reader, asyncio.StreamWriter(transport, protocol, reader, loop))


def set_socket_options(sock: Any) -> None:
    """Send at once, and probe: a NAT forgets a quiet connection, and a dead host closes none."""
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


async def first_of(*jobs: Awaitable[object]) -> None:
    """Run the jobs until one ends, or its link breaks."""
    tasks = [asyncio.create_task(_until_broken(job)) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


class Acceptor:
    """Accepts connections, and limits how many may be in their handshake, and for how long."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._unauthenticated: dict[asyncio.Task[Any], None] = {}  # Oldest first.

    async def serve(
        self,
        listener: socket.socket,
        secret: bytes,
        handle: Callable[[Stream], Awaitable[None]],
        *,
        identity: tuple[ssl.SSLContext, bytes] | None = None,
        refused: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Give `handle` each connection that proves the secret, and close it afterwards.

        With an `identity` from `tls.server_context`, connections are under TLS.
        """
        context, binding = identity or (None, b"")

        async def authenticate(sock: socket.socket) -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(sock)
                host = sock.getpeername()[0].removeprefix("::ffff:")
                set_socket_options(sock)
                try:
                    with self._handshake_limits():
                        if context:
                            await _readable(sock)  # An idle peer gets no TLS buffers.
                        stack.pop_all()  # From here on the transport owns the socket.
                        link = await accepted_stream(sock, ssl=context)
                        stack.callback(link.close)
                        await link.shake_hands(frames.server_handshake(secret, binding))
                except (PeerError, ssl.SSLError) as error:
                    why = "it does not speak TLS 1.3" if isinstance(error, ssl.SSLError) else error
                    refused(f"dropped a connection from {host}: {why}")
                    return
                await handle(link)

        await self.accept(listener, authenticate)

    async def accept(
        self, listener: socket.socket, handle: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        """Give `handle` each socket as it is, in a task of its own."""
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of descriptors, or the peer has gone already.
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(_until_broken(handle(sock)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # A flood must not keep the others from running.

    @contextlib.contextmanager
    def _handshake_limits(self) -> Iterator[None]:
        """Cancel this task if its handshake is late, or is the oldest of too many."""
        task = asyncio.current_task()
        assert task is not None
        self._unauthenticated[task] = None
        if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
            del self._unauthenticated[oldest := next(iter(self._unauthenticated))]
            oldest.cancel()
        deadline = asyncio.get_running_loop().call_later(HANDSHAKE_S, task.cancel)
        try:
            yield
        finally:
            deadline.cancel()
            self._unauthenticated.pop(task, None)


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)


async def _until_broken(job: Awaitable[object]) -> None:
    with contextlib.suppress(*BROKEN):
        await job


class EventLoopThread:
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
