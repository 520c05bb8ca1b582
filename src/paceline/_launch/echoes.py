"""Fifty workers that refuse one command line, or print its help, say so once."""

import math
import time
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

Channel = Literal["stdout", "stderr"]

_HOLD_S = 10.0  # A worker that lives so long after a line was not on its way out.
_MAX_LINES = 2000


class Line(NamedTuple):
    channel: Channel
    rank: int
    prefix: bytes
    text: bytes  # With its end, unless more of it is to come.


class Echoes:
    """Holds back a worker that only repeats what another has said, until it is clear why.

    That needs no knowledge of the script's parser, and the first to speak is never delayed.
    """

    def __init__(self) -> None:
        self._shown: dict[tuple[Channel, int], bytes] = {}  # The first line to have each number.
        self._said: Counter[tuple[int, Channel]] = Counter()
        self._held: defaultdict[int, list[tuple[int, Line]]] = defaultdict(list)
        self._held_since: dict[int, float] = {}
        self._over = False

    def sift(self, line: Line) -> list[Line]:
        """What to show now."""
        number = self._said[line.rank, line.channel]
        if self._over or number >= _MAX_LINES:
            return [*self.release(), line]
        self._said[line.rank, line.channel] += 1
        self._held[line.rank].append((number, line))
        shown = self._shown.get((line.channel, number))
        # One that was repeating may only have overtaken the other for a moment.
        if shown == line.text or (shown is None and line.rank in self._held_since):
            self._held_since.setdefault(line.rank, time.monotonic())
            return []
        return self._show(self._take(line.rank))

    def last_words(self, rank: int) -> list[Line]:
        """That worker has exited. What it held and nobody else has said is still to show."""
        held = self._take(rank)
        return self._show(
            [(n, line) for n, line in held if self._shown.get((line.channel, n)) != line.text]
        )

    def overdue(self) -> list[Line]:
        since = min(self._held_since.values(), default=math.inf)
        return self.release() if time.monotonic() > since + _HOLD_S else []

    def release(self) -> list[Line]:
        """From here on nothing is held."""
        self._over = True
        return [line for rank in list(self._held) for _, line in self._take(rank)]

    def _take(self, rank: int) -> list[tuple[int, Line]]:
        self._held_since.pop(rank, None)
        return self._held.pop(rank, [])

    def _show(self, numbered: list[tuple[int, Line]]) -> list[Line]:
        for number, line in numbered:
            self._shown.setdefault((line.channel, number), line.text)
        return [line for _, line in numbered]
