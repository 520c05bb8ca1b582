"""Folds stretches that repeat, in kind, size and wiring, into their first repeat."""

from collections.abc import Hashable, Sequence

from paceline._monitor.model_view.diagram import Block, Frame, blocks

_MAX_PERIOD = 16  # The most items that one repeat can have, not counting what is inside them.

_Items = Sequence[Block | Frame]


def fold(root: Frame) -> None:
    readers: dict[Block, set[Block]] = {block: set() for block in blocks(root)}
    for block in readers:
        for source in block.sources:
            readers[source].add(block)
    _Folder(readers).visit(root)


class _Folder:
    def __init__(self, readers: dict[Block, set[Block]]) -> None:
        self._readers = readers  # The edges the other way round, kept in step with `sources`.

    def visit(self, frame: Frame) -> None:
        for item in frame.items:
            if isinstance(item, Frame):
                self.visit(item)
        items = [_without_idle_frame(item) for item in frame.items]
        numbers: dict[Hashable, int] = {}
        looks = [numbers.setdefault(_look(item), len(numbers)) for item in items]
        frame.items = []
        at = 0
        while at < len(items):
            candidates = (self._repeats(items, looks, at, n) for n in range(1, _MAX_PERIOD + 1))
            repeats = max(candidates, key=lambda found: sum(map(len, found)))
            frame.items.append(self._join(repeats) if repeats else items[at])
            at += sum(map(len, repeats)) or 1

    def _repeats(self, items: _Items, looks: list[int], start: int, period: int) -> list[_Items]:
        """Two or more, or none."""
        found = [items[start : start + period]]
        for at in range(start + period, len(items), period):
            following = items[at : at + period]
            if looks[at : at + period] != looks[start : start + period]:
                break
            if not self._follows(found[-1], following):
                break
            if len(found) > 1 and _feeds(found[-1], following) != _feeds(found[0], found[1]):
                break
            found.append(following)
        return found if len(found) > 1 else []

    def _follows(self, before: _Items, after: _Items) -> bool:
        """Whether folding the two hides no edge that only one of them has."""
        first, second = _flat(before), _flat(after)
        if _wiring(first) != _wiring(second):
            return False
        inside = {*first, *second}
        return all(
            two.sources - inside <= one.sources
            and self._readers[one] - inside <= self._readers[two]
            for one, two in zip(first, second, strict=True)
        )

    def _join(self, repeats: list[_Items]) -> Frame:
        first = repeats[0]
        flowing = any(block.sources for block in _flat(first))
        parallel = flowing and not _feeds(first, repeats[1])
        inside = {block for repeat in repeats for block in _flat(repeat)}
        for repeat in repeats[1:]:
            for kept, gone in zip(first, repeat, strict=True):
                self._absorb(kept, gone, inside)
        only = first[0]
        if len(first) == 1 and isinstance(only, Frame) and only.repeat == 1:
            frame = only
        else:
            frame = Frame("", "", list(first))
        frame.repeat, frame.parallel = len(repeats), parallel
        return frame

    def _absorb(self, kept: Block | Frame, gone: Block | Frame, inside: set[Block]) -> None:
        kept.calls += gone.calls
        if isinstance(kept, Frame) and isinstance(gone, Frame):
            for pair in zip(kept.items, gone.items, strict=True):
                self._absorb(*pair, inside)
        elif isinstance(kept, Block) and isinstance(gone, Block):
            for source in gone.sources:
                self._readers[source].discard(gone)
            for reader in self._readers[gone] - inside:
                reader.sources = reader.sources - {gone} | {kept}
                self._readers[kept].add(reader)


def _without_idle_frame(item: Block | Frame) -> Block | Frame:
    """A container of nothing but repeats needs no frame of its own."""
    if isinstance(item, Frame) and item.repeat == 1 and len(item.items) == 1:
        return item.items[0]
    return item


def _look(item: Block | Frame) -> Hashable:
    if isinstance(item, Frame):
        return item.kind, item.repeat, item.parallel, tuple(map(_look, item.items))
    node = item.node
    if node.role in ("input", "output"):
        return item  # Each has its own meaning, however alike they are.
    return node.role, node.kind, node.shape, node.parameters, node.frozen, item.options


def _flat(items: _Items) -> list[Block]:
    return [block for item in items for block in blocks(item)]


def _wiring(stretch: Sequence[Block]) -> set[tuple[int, int]]:
    places = {block: at for at, block in enumerate(stretch)}
    return {
        (places[source], places[block])
        for block in stretch
        for source in block.sources
        if source in places
    }


def _feeds(before: _Items, after: _Items) -> bool:
    earlier = set(_flat(before))
    return any(not earlier.isdisjoint(block.sources) for block in _flat(after))
