"""Measures bandwidth through a host's relay and under TLS, as a run's bytes go.

Transfers double in size and each is answered, so a slow link is soon done with, and nothing is left
in flight to slow the next host's.
"""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Iterator

from paceline._doctor.messages import Speed
from paceline._protocol.configs import Endpoint
from paceline._protocol.requests import RelayedControl
from paceline._transport.wire import frames, tls
from paceline._transport.wire.streams import CHUNK_BYTES, EventLoopThread, Stream, serve

MEASURE_S = 20.0

_ENOUGH_S = 0.3
_FIRST_BYTES, _LAST_BYTES = 2**14, 2**24
_SIZES = struct.Struct("!II")  # Bytes that follow, and bytes wanted back.


@contextlib.contextmanager
def serving(public: socket.socket, secret: bytes) -> Iterator[None]:
    """Answer measurements on the coordinator's port. Each comes as a relayed control link."""

    async def answer(link: Stream) -> None:
        await link.read_value(RelayedControl)
        await link.shake_hands(frames.server_handshake(secret))
        while True:
            up_bytes, down_bytes = _SIZES.unpack(await link.reader.readexactly(_SIZES.size))
            await _receive(link, up_bytes)
            await _send(link, down_bytes)

    with contextlib.closing(EventLoopThread("paceline-bandwidth")) as background:
        background.start(serve(public, secret, answer, tls.server_context()))
        yield


async def measure(relay: Endpoint) -> Speed:
    async with asyncio.timeout(MEASURE_S):
        link = Stream(*await asyncio.open_connection(relay.host, relay.port, limit=CHUNK_BYTES))
        with contextlib.closing(link):
            await link.shake_hands(frames.client_handshake(relay.secret))
            return Speed(await _rate(link, up=True), await _rate(link, up=False))


async def _rate(link: Stream, *, up: bool) -> int:
    latency_s = min([await _time(link, 1, 1) for _ in range(3)])
    size_bytes = _FIRST_BYTES
    while True:
        taken_s = await (_time(link, size_bytes, 1) if up else _time(link, 1, size_bytes))
        # TCP needs several round trips to get up to speed.
        if size_bytes >= _LAST_BYTES or taken_s >= _ENOUGH_S + min(4 * latency_s, 1.0):
            return round(size_bytes / max(taken_s - latency_s, taken_s / 2))
        size_bytes *= 2


async def _time(link: Stream, up_bytes: int, down_bytes: int) -> float:
    began = time.perf_counter()
    await link.send(_SIZES.pack(up_bytes, down_bytes))
    await _send(link, up_bytes)
    await _receive(link, down_bytes)
    return time.perf_counter() - began


async def _send(link: Stream, size_bytes: int) -> None:
    """Send zeros, which nothing on the way can compress under TLS."""
    for start in range(0, size_bytes, CHUNK_BYTES):
        await link.send(bytes(min(CHUNK_BYTES, size_bytes - start)))


async def _receive(link: Stream, size_bytes: int) -> None:
    for start in range(0, size_bytes, CHUNK_BYTES):
        await link.reader.readexactly(min(CHUNK_BYTES, size_bytes - start))
