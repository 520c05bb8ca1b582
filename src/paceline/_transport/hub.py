"""Sums tensors as they stream through. A relay and the coordinator each run one of these.

    worker ─┐
    worker ─┴─ relay ─┐
    worker ─── relay ─┴─ coordinator

A node holds one chunk of the sum at a time, and reads on only when that has gone out. It knows
nothing of faults: when any link breaks it closes all, and the coordinator forms a new group.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from paceline._protocol.errors import PeerError
from paceline._protocol.requests import HUB_HEADER, HubOp, JoinHub
from paceline._transport.wire.streams import CHUNK_BYTES, Stream, first_of

_CHUNK_BYTES = 520 * 504  # Whole values of every kind: int8 comes in units of 260 bytes.

Dial = Callable[[JoinHub], Awaitable[Stream]]
_Sink = Callable[[bytes | memoryview], Awaitable[None]]


@dataclass
class _Group:
    """The links that take part in the same collectives."""

    id: int
    links: dict[Stream, JoinHub] = field(default_factory=dict)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Hub:
    """One node of the tree of sums. A relay's has an `upstream`, which dials the coordinator's."""

    def __init__(self, upstream: Dial | None = None) -> None:
        self._upstream = upstream
        self._group = _Group(0)

    async def attach(self, link: Stream, request: JoinHub) -> None:
        """Add a link to its group. Returns when the group is over, and the link is to be closed."""
        if request.group > self._group.id:
            # The coordinator runs one exchange at a time, so only the newest group matters.
            self._group.over.set()
            self._group = _Group(request.group)
        group = self._group
        if request.group < group.id or group.over.is_set():
            return
        group.links[link] = request
        members = sum(each.members for each in group.links.values())
        if members == (request.neighbours if self._upstream else request.size):
            try:
                await first_of(self._run(group, members), group.over.wait())
            finally:
                group.over.set()
        await group.over.wait()

    async def _run(self, group: _Group, members: int) -> None:
        links = sorted(group.links, key=lambda link: group.links[link].index)

        async def send_down(data: bytes | memoryview) -> None:
            # All get it before any can have read it, so one that then leaves cuts nobody short.
            for link in links:
                link.writer.write(data)
            for link in links:
                await link.writer.drain()

        async def copy_down(source: Stream) -> None:
            while data := await source.reader.read(CHUNK_BYTES):
                await send_down(data)

        if self._upstream is None or members == group.links[links[0]].size:
            await _reduce(links, send_down, announce=False)
            return
        upstream = await self._upstream(replace(group.links[links[0]], members=members))
        with contextlib.closing(upstream):
            await first_of(_reduce(links, upstream.send, announce=True), copy_down(upstream))


async def _reduce(links: Sequence[Stream], sink: _Sink, *, announce: bool) -> None:
    """Reduce each collective of these links into `sink`, with its header if `announce` is set."""
    while True:
        ops = [HUB_HEADER.unpack(await link.reader.readexactly(HUB_HEADER.size)) for link in links]
        op, size_bytes = min(ops)
        if any(size != size_bytes or (op < HubOp.GIVE and kind != op) for kind, size in ops):
            raise PeerError("the members of a group are out of step")
        if announce:
            await sink(HUB_HEADER.pack(op, size_bytes))
        senders = [link for link, (kind, _) in zip(links, ops, strict=True) if kind != HubOp.TAKE]
        for start in range(0, size_bytes if senders else 0, _CHUNK_BYTES):
            await sink(await _sum(senders, min(_CHUNK_BYTES, size_bytes - start), HubOp(op)))


async def _sum(senders: Sequence[Stream], count: int, op: HubOp) -> bytes | memoryview:
    first = await senders[0].reader.readexactly(count)
    if len(senders) == 1:
        return first
    # Most runs never use the hub, and the launcher should start quickly.
    import numpy

    from paceline._protocol.codec import CODECS

    codec = CODECS.get(op.name.removeprefix("SUM_").lower())

    def values(data: bytes) -> Any:
        if codec:
            return codec.unpack(numpy.frombuffer(data, numpy.uint8))
        return numpy.frombuffer(data, "<f4" if op == HubOp.SUM_FLOAT32 else "<f8")

    total = values(first).copy()
    for link in senders[1:]:
        chunk = values(await link.reader.readexactly(count))
        with numpy.errstate(all="ignore"):  # The workers judge what is not finite.
            total += chunk
    result: memoryview = (codec.pack(total, True) if codec else total).data
    return result.cast("B")
