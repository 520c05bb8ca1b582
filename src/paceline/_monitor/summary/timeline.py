"""One worker's timeline in bounded memory: the recent past in detail, and the rest coarser."""

from collections.abc import Sequence

from msgspec import Struct

from paceline._protocol.telemetry import Slice, add_slice

# Telemetry takes varying times to arrive, so a gap that is shorter than this is no real one.
JITTER_S = 0.25


class Block(Struct, array_like=True):
    """An interval of the run, and how the worker spent it."""

    start: float
    end: float
    spent: Slice  # It adds up to less than the block if the worker was away for a part of it.

    def absorb(self, later: "Block") -> None:
        self.end = later.end
        add_slice(self.spent, later.spent)


class Timeline(Struct):
    """What one worker did over time, as blocks in order."""

    blocks: list[Block] = []
    rewrites: int = 0  # Between two of them, blocks are only added.

    def add(self, slices: Sequence[Slice], now: float, capacity: int) -> None:
        """Append slices that end at about `now`."""
        at = now - sum(sum(each.values()) for each in slices)
        if self.blocks and at < self.blocks[-1].end + JITTER_S:
            at = self.blocks[-1].end
        for each in slices:
            end = at + sum(each.values())
            self.blocks.append(Block(at, end, dict(each)))
            at = end
        if len(self.blocks) > capacity:
            self._thin(capacity)

    def _thin(self, capacity: int) -> None:
        """Keep the newest quarter, and merge the rest into about half of the capacity."""
        old, recent = self.blocks[: -capacity // 4], self.blocks[-capacity // 4 :]
        origin = old[0].start
        width = (old[-1].end - origin) / (capacity // 2) or 1.0
        merged: dict[int, Block] = {}
        for block in old:
            slot = int(((block.start + block.end) / 2 - origin) / width)
            if slot in merged:
                merged[slot].absorb(block)
            else:
                merged[slot] = block
        self.blocks = [*merged.values(), *recent]
        self.rewrites += 1
