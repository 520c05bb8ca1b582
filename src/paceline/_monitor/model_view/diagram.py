"""Reduces a trace to a diagram of blocks: modules, and the operations that join their outputs.

Stretches that repeat, in kind, size and wiring, are then folded into their first repeat.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from paceline._monitor.model_view import modules
from paceline._monitor.model_view.trace import Call, Op, Trace
from paceline._protocol.model import Node, Role

# Operations that are drawn even with one source, by a part of their name.
_NOTABLE = {
    "attention": "attention",
    "max_pool": "max pool",
    "avg_pool": "average pool",
    "upsample": "upsample",
    "mean": "mean",
}
_PLAIN_NAMES = {"mm": "matmul", "bmm": "matmul", "addmm": "matmul", "baddbmm": "matmul"}
_MIN_MERGED = 3  # This many operations in a row are one formula, and are drawn as one.
_MAX_PERIOD = 16  # The most items that one repeat can have, not counting what is inside them.


@dataclass(eq=False)
class Block:
    """One node of the diagram, and the blocks whose data it reads."""

    node: Node
    sources: set["Block"] = field(default_factory=set)
    options: str = ""  # What else tells it from a block of the same kind and size.
    calls: list[str] = field(default_factory=list)  # The path of each call that it stands for.


@dataclass(eq=False)
class Box:
    """A box round several items: a module's parts, or a stretch that repeats."""

    name: str
    kind: str
    items: list["Item"] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    repeat: int = 1
    parallel: bool = False


Item = Block | Box
_Items = Sequence[Item]


def blocks(items: _Items) -> list[Block]:
    """The blocks among these items and inside their boxes, in order."""
    nested = ([item] if isinstance(item, Block) else blocks(item.items) for item in items)
    return list(itertools.chain.from_iterable(nested))


def draw(trace: Trace, depth: int) -> Box:
    """The diagram. A call that is `depth` levels down becomes one block, whatever is inside."""
    builder = _DiagramBuilder(trace.ran)
    inputs = [builder.terminal(op, "input") for op in trace.inputs]
    body = builder.call(trace.root, depth)
    outputs = [builder.terminal(op, "output") for op in _with_lists_joined(trace.outputs)]
    middle = body.items if isinstance(body, Box) else [body] if body else []
    root = Box("", "", _with_inputs([*middle, *outputs], inputs))
    _drop_dead_ends(root)
    _merge_formulas(root)
    _RepeatFolder(root).visit(root)
    return root


def _with_lists_joined(outputs: list[Op]) -> list[Op]:
    """Make a list of like tensors one output. One for each layer would keep them from folding."""
    joined = []
    for (name, shape), stretch in itertools.groupby(
        outputs, lambda op: (re.sub(r"(\.\d+)+$", "", op.name), op.shape)
    ):
        ops = list(stretch)
        sources = [source for op in ops for source in op.sources]
        joined += [Op(f"{name} ({len(ops)})", shape, sources)] if len(ops) > 1 else ops
    return joined


def _with_inputs(items: list[Item], inputs: list[Block]) -> list[Item]:
    """Put each input just before what first reads it, which keeps its edge short."""
    waiting = set(inputs)
    placed: list[Item] = []
    for item in items:
        read = waiting & {source for block in blocks([item]) for source in block.sources}
        placed += [*(block for block in inputs if block in read), item] if read else [item]
        waiting -= read
    return [*(block for block in inputs if block in waiting), *placed]


class _DiagramBuilder:
    """Turns a trace's calls and operations into blocks, and works out their edges."""

    def __init__(self, ran: bool) -> None:
        self._ran = ran
        self._origins: dict[Op, set[Block]] = {}  # The blocks whose data an op's result holds.
        self._seen_weights: set[int] = set()

    def terminal(self, op: Op, role: Role) -> Block:
        node = Node(name=op.name, kind=role, role=role, shape=op.shape)
        block = Block(node, self._sources_of(op))
        self._origins[op] = {block}
        return block

    def call(self, call: Call, depth: int) -> Item | None:
        if depth == 0 or not any(isinstance(item, Call) for item in call.items):
            return self._module(call)
        box = Box(call.path, modules.kind(call.module), calls=[call.path])
        weights: dict[str, Block] = {}
        for item in call.items:
            if isinstance(item, Op):
                self._operation(item, box, weights)
            elif (part := self.call(item, depth - 1)) is not None:
                box.items.append(part)
        return box

    def _module(self, call: Call) -> Block | None:
        ops = [item for item in call.walk() if isinstance(item, Op)]
        if self._ran and not ops:
            return None
        node = Node(name=call.path, kind=modules.kind(call.module), shape=call.shape)
        node = self._with_weights(node, list(call.module.parameters()))
        inside = [(modules.kind(part), modules.options(part)) for part in call.module.modules()]
        block = Block(node, options=repr(inside), calls=[call.path])
        for op in ops:
            block.sources |= self._sources_of(op) - {block}
            self._origins[op] = {block}
        return block

    def _operation(self, op: Op, box: Box, weights: dict[str, Block]) -> None:
        sources = self._sources_of(op)
        for name, weight in op.weights.items():
            if name not in weights:
                node = Node(name=name, kind="parameter", role="parameter", shape=(*weight.shape,))
                weights[name] = Block(self._with_weights(node, [weight]))
                box.items.append(weights[name])
            sources.add(weights[name])
        notable = next((label for part, label in _NOTABLE.items() if part in op.name), None)
        if len(sources) > 1 or (sources and notable):
            name = op.name.strip("_").removesuffix("_forward")
            kind = notable or _PLAIN_NAMES.get(name, name)
            block = Block(Node(name="", kind=kind, role="operation", shape=op.shape), sources)
            box.items.append(block)
            sources = {block}
        self._origins[op] = sources

    def _sources_of(self, op: Op) -> set[Block]:
        return {block for source in op.sources for block in self._origins.get(source, ())}

    def _with_weights(self, node: Node, weights: Sequence[Tensor]) -> Node:
        parameters, frozen = modules.count(weights)
        shared = not self._seen_weights.isdisjoint(map(id, weights))
        self._seen_weights.update(map(id, weights))
        return replace(node, parameters=parameters, frozen=frozen, shared=shared)


def _drop_dead_ends(root: Box) -> None:
    """Remove operations whose result nothing reads, such as those behind an `if`."""
    read: set[Block] = set()

    def visit(box: Box) -> None:
        kept: list[Item] = []
        for item in reversed(box.items):
            if isinstance(item, Box):
                visit(item)
                # A box round one thing says nothing.
                kept += [item] if len(item.items) > 1 else item.items
            elif item in read or item.node.role not in ("operation", "parameter"):
                read.update(item.sources)
                kept.append(item)
        box.items = kept[::-1]

    visit(root)


def _merge_formulas(root: Box) -> None:
    """Draw each long run of operations as one block."""
    merged: dict[Block, Block] = {}

    def visit(box: Box) -> None:
        kept: list[Item] = []
        for are_operations, stretch in itertools.groupby(box.items, _is_operation):
            items = list(stretch)
            if are_operations and len(items) >= _MIN_MERGED:
                parts = blocks(items)
                merged.update(dict.fromkeys(parts, _formula(parts)))
                items = [merged[parts[0]]]
            kept += items
        box.items = kept
        for item in kept:
            if isinstance(item, Box):
                visit(item)

    visit(root)
    for block in blocks([root]):
        block.sources = {merged.get(source, source) for source in block.sources}


def _is_operation(item: Item) -> bool:
    return isinstance(item, Block) and item.node.role == "operation"


def _formula(parts: Sequence[Block]) -> Block:
    kinds = list(dict.fromkeys(part.node.kind for part in parts))
    kind = "attention" if "attention" in kinds else ", ".join(kinds)
    sources = {source for part in parts for source in part.sources}.difference(parts)
    return Block(replace(parts[-1].node, kind=kind), sources)


class _RepeatFolder:
    """Replaces each run of repeated items by a box that holds the first and their count."""

    def __init__(self, root: Box) -> None:
        # The edges the other way round, kept in step with `sources`.
        self._readers: defaultdict[Block, set[Block]] = defaultdict(set)
        for block in blocks([root]):
            for source in block.sources:
                self._readers[source].add(block)

    def visit(self, box: Box) -> None:
        for item in box.items:
            if isinstance(item, Box):
                self.visit(item)
        items = [_without_needless_box(item) for item in box.items]
        numbers: dict[Hashable, int] = {}
        keys = [numbers.setdefault(_signature(item), len(numbers)) for item in items]
        box.items = []
        at = 0
        while at < len(items):
            candidates = (self._repeats(items, keys, at, n) for n in range(1, _MAX_PERIOD + 1))
            repeats = max(candidates, key=lambda found: sum(map(len, found)))
            box.items.append(self._join(repeats) if repeats else items[at])
            at += sum(map(len, repeats)) or 1

    def _repeats(self, items: _Items, keys: list[int], start: int, period: int) -> list[_Items]:
        """The repeats of this length that begin at `start`: two or more, or none."""
        found = [items[start : start + period]]
        for at in range(start + period, len(items), period):
            following = items[at : at + period]
            if keys[at : at + period] != keys[start : start + period]:
                break
            if not self._follows(found[-1], following):
                break
            if len(found) > 1 and _feeds(found[-1], following) != _feeds(found[0], found[1]):
                break
            found.append(following)
        return found if len(found) > 1 else []

    def _follows(self, before: _Items, after: _Items) -> bool:
        """Whether folding the two hides no edge that only one of them has."""
        first, second = blocks(before), blocks(after)
        if _wiring(first) != _wiring(second):
            return False
        inside = {*first, *second}
        return all(
            two.sources - inside <= one.sources
            and self._readers[one] - inside <= self._readers[two]
            for one, two in zip(first, second, strict=True)
        )

    def _join(self, repeats: list[_Items]) -> Box:
        first = repeats[0]
        flowing = any(block.sources for block in blocks(first))
        parallel = flowing and not _feeds(first, repeats[1])
        inside = {block for repeat in repeats for block in blocks(repeat)}
        for repeat in repeats[1:]:
            for kept, gone in zip(first, repeat, strict=True):
                self._absorb(kept, gone, inside)
        box = first[0]
        if len(first) > 1 or isinstance(box, Block) or box.repeat > 1:
            box = Box("", "", list(first))
        box.repeat, box.parallel = len(repeats), parallel
        return box

    def _absorb(self, kept: Item, gone: Item, inside: set[Block]) -> None:
        kept.calls += gone.calls
        if isinstance(kept, Box) and isinstance(gone, Box):
            for pair in zip(kept.items, gone.items, strict=True):
                self._absorb(*pair, inside)
        elif isinstance(kept, Block) and isinstance(gone, Block):
            for source in gone.sources:
                self._readers[source].discard(gone)
            for reader in self._readers[gone] - inside:
                reader.sources = reader.sources - {gone} | {kept}
                self._readers[kept].add(reader)


def _without_needless_box(item: Item) -> Item:
    """A container of nothing but repeats needs no box of its own."""
    if isinstance(item, Box) and item.repeat == 1 and len(item.items) == 1:
        return item.items[0]
    return item


def _signature(item: Item) -> Hashable:
    if isinstance(item, Box):
        return item.kind, item.repeat, item.parallel, tuple(map(_signature, item.items))
    node = item.node
    if node.role in ("input", "output"):
        return item  # Each has its own meaning, however alike they are.
    return node.role, node.kind, node.shape, node.parameters, node.frozen, item.options


def _wiring(stretch: Sequence[Block]) -> set[tuple[int, int]]:
    """The edges within a stretch, as pairs of indices."""
    index = {block: at for at, block in enumerate(stretch)}
    return {(index[s], index[block]) for block in stretch for s in block.sources if s in index}


def _feeds(before: _Items, after: _Items) -> bool:
    earlier = set(blocks(before))
    return any(not earlier.isdisjoint(block.sources) for block in blocks(after))
