"""Which samples of an epoch are free, leased or committed."""

from collections import deque
from collections.abc import Mapping

from paceline._protocol import spans
from paceline._protocol.spans import Span, Spans


class Ledger:
    """Only `trained` must survive: whatever is neither trained nor leased is free.

    Every span starts at a multiple of `grain`, so the only short step is the epoch's last.
    """

    def __init__(self, size: int, grain: int, trained: Spans = ()) -> None:
        self._size = size
        self._grain = grain
        self._leases: dict[int, Spans] = {}
        self.trained = trained

    @property
    def steps_left(self) -> int:
        return spans.pieces(spans.gaps(self.trained, self._size), self._grain)

    def lease(self, steps: Mapping[int, int], *, interleave: bool = False) -> dict[int, Spans]:
        """Give each rank a lease of so many steps, and free all others.

        A worker keeps the front of its old lease, which its loader has prefetched. `interleave`
        deals one step at a time in turn, so that lockstep workers move through the order together.
        """
        leases = {
            rank: self._take(deque(self._leases.get(rank, ())), count)
            for rank, count in steps.items()
        }
        taken = spans.union([*self.trained, *(span for own in leases.values() for span in own)])
        free = deque(spans.gaps(taken, self._size))
        held = {rank: spans.pieces(own, self._grain) for rank, own in leases.items()}
        if interleave:
            for depth in range(max(steps.values())):
                for rank in steps:
                    if held[rank] <= depth < steps[rank]:
                        leases[rank] += self._take(free, 1)
        else:
            for rank in steps:
                leases[rank] += self._take(free, steps[rank] - held[rank])
        self._leases = {rank: spans.join(own) for rank, own in leases.items()}
        return self._leases

    def offer_starters(self, lookaheads: Mapping[int, int]) -> None:
        """At an epoch's beginning: lease each rank what it may have prefetched."""
        reached = 0
        for rank, steps in sorted(lookaheads.items()):
            for start, end in spans.starter(rank, steps, self._grain, self._size):
                if start >= reached:
                    self._leases[rank], reached = ((start, end),), end

    def held(self, rank: int) -> int:
        """The steps in this rank's lease."""
        return spans.pieces(self._leases.get(rank, ()), self._grain)

    def commit(self, windows: Mapping[int, Spans]) -> None:
        """Mark each rank's window as trained. Raises `ValueError` if a sample already is."""
        self.trained = spans.union([*self.trained, *(s for own in windows.values() for s in own)])
        leases = {}
        for rank, window in windows.items():
            used, unused = spans.cut(self._leases.get(rank, ()), spans.size(window))
            if used == window:
                leases[rank] = unused
        self._leases = leases

    def _take(self, pool: deque[Span], steps: int) -> list[Span]:
        taken = []
        while steps > 0 and pool:
            start, end = pool.popleft()
            middle = min(end, start + steps * self._grain)
            if middle < end:
                pool.appendleft((middle, end))
            taken.append((start, middle))
            steps += (start - middle) // self._grain
        return taken
