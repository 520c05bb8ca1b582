"""Accepts, authenticates and joins connections under asyncio, on a thread of its own if need be."""

import asyncio
import contextlib
import os
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from paceline._protocol.configs import Address
from paceline._protocol.errors import PeerError
from paceline._transport.wire import frames, pipe, tls

CHUNK_BYTES = 2**18
HANDSHAKE_S = 10.0

# All that a link can do wrong. A timeout and a TLS error are both an `OSError`.
BROKEN = (OSError, EOFError, PeerError)

_CONNECT_S = 5.0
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


async def connect_tls(address: Address | str, secret: bytes, timeout_s: float) -> Stream:
    """Connect, and then prove the secret within the time. Text is the path of a socket."""
    async with asyncio.timeout(_CONNECT_S):
        if isinstance(address, str):
            link = Stream(*await asyncio.open_unix_connection(address, limit=CHUNK_BYTES))
        else:
            opening = asyncio.open_connection(
                address.host, address.port, limit=CHUNK_BYTES, happy_eyeballs_delay=0.25
            )
            link = Stream(*await opening)
            set_socket_options(link.writer.get_extra_info("socket"))
    try:
        async with asyncio.timeout(timeout_s):
            await link.writer.start_tls(tls.client_context())
            certificate = link.writer.get_extra_info("ssl_object").getpeercert(True)
            await link.shake_hands(frames.client_handshake(secret, tls.binding(certificate)))
    except BaseException:
        link.writer.transport.abort()
        raise
    return link


def why_unreachable(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, ssl.SSLError | EOFError | ConnectionResetError):
        return "what answers there is not a Paceline run"
    if isinstance(error, OSError) and error.errno and not isinstance(error, socket.gaierror):
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)


async def accepted_stream(sock: socket.socket, ssl: ssl.SSLContext | None = None) -> Stream:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, ssl=ssl)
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


async def serve(
    listener: socket.socket,
    secret: bytes,
    handle: Callable[[Stream], Awaitable[None]],
    identity: tuple[ssl.SSLContext, bytes] | None = None,
    refused: Callable[[str], None] = lambda text: None,
) -> None:
    """Give `handle` each connection that proves the secret, and close it afterwards.

    With an `identity` from `tls.server_context`, connections are under TLS.
    """
    context, binding = identity or (None, b"")
    unauthenticated: list[asyncio.Task[Any]] = []  # Oldest first.

    async def authenticate(sock: socket.socket) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(sock)
            host = sock.getpeername()[0].removeprefix("::ffff:")
            set_socket_options(sock)
            try:
                with _counted_among(unauthenticated):
                    async with asyncio.timeout(HANDSHAKE_S):
                        if context:
                            await _readable(sock)  # An idle peer gets no TLS buffers.
                        stack.pop_all()  # From here on the transport owns the socket.
                        link = await accepted_stream(sock, context)
                        stack.callback(link.close)
                        await link.shake_hands(frames.server_handshake(secret, binding))
            except (PeerError, ssl.SSLError) as error:
                why = "it does not speak TLS 1.3" if isinstance(error, ssl.SSLError) else error
                refused(f"dropped a connection from {host}: {why}")
                return
            await handle(link)

    await accept(listener, authenticate)


async def accept(
    listener: socket.socket, handle: Callable[[socket.socket], Awaitable[None]]
) -> None:
    """Give `handle` each socket as it is, in a task of its own."""
    tasks: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.
    listener.setblocking(False)
    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of descriptors, or the peer has gone already.
            await asyncio.sleep(0.1)
            continue
        tasks.add(task := asyncio.create_task(_until_broken(handle(sock))))
        task.add_done_callback(tasks.discard)
        await asyncio.sleep(0)  # A flood must not keep the others from running.


@contextlib.contextmanager
def _counted_among(tasks: list[Any]) -> Iterator[None]:
    """List this task for the length of the block, and cancel the oldest of too many."""
    tasks.append(task := asyncio.current_task())
    if len(tasks) > _MAX_UNAUTHENTICATED:
        tasks.pop(0).cancel()
    try:
        yield
    finally:
        if task in tasks:
            tasks.remove(task)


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
