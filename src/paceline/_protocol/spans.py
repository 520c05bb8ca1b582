"""Sets of positions in an epoch's permutation, held as half-open ranges."""

from collections.abc import Iterable

Span = tuple[int, int]
Spans = tuple[Span, ...]


def size(spans: Iterable[Span]) -> int:
    total = 0
    for start, end in spans:  # A generator takes twice as long, and this runs for every worker.
        total += end - start
    return total


def cut(spans: Iterable[Span], count: int) -> tuple[Spans, Spans]:
    """The first `count` positions and the rest, both in the order given."""
    head: list[Span] = []
    rest: list[Span] = []
    for start, end in spans:
        middle = min(end, start + count)
        count -= middle - start
        if start < middle:
            head.append((start, middle))
        if middle < end:
            rest.append((middle, end))
    return tuple(head), tuple(rest)


def join(spans: Iterable[Span]) -> Spans:
    """Fuse each span with the one before it where they touch, keeping the order."""
    joined: list[Span] = []
    for start, end in spans:
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((start, end))
    return tuple(joined)


def union(spans: Iterable[Span]) -> Spans:
    """Sort and fuse spans. Raises `ValueError` if any position is in two of them."""
    joined = join(sorted(spans))
    reached = 0
    for start, end in joined:
        if not reached <= start < end:
            raise ValueError(f"positions {start} to {end} are empty or counted twice")
        reached = end
    return joined


def gaps(spans: Spans, total: int) -> Spans:
    """The positions below `total` that the sorted `spans` leave out."""
    starts = (0, *(end for _, end in spans))
    ends = (*(start for start, _ in spans), total)
    return tuple((start, end) for start, end in zip(starts, ends, strict=True) if start < end)


def starter(rank: int, steps: int, grain: int, total: int) -> Spans:
    """How a worker's first lease of an epoch begins, so that it can prefetch that unasked."""
    start, end = rank * steps * grain, (rank + 1) * steps * grain
    return ((start, end),) if start < end <= total else ()


def pieces(spans: Iterable[Span], grain: int) -> int:
    """How many batches or steps of `grain` positions the spans hold. A short one counts."""
    total = 0
    for start, end in spans:
        total -= (start - end) // grain
    return total
