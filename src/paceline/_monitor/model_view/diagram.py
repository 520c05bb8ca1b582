"""Reduces a trace to what is worth drawing: modules, and the operations that join their outputs."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from paceline._monitor.model_view import modules
from paceline._monitor.model_view.trace import Call, Step, Trace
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


@dataclass(eq=False)
class Block:
    node: Node
    sources: set["Block"] = field(default_factory=set)
    options: str = ""  # What else tells it from a block of the same kind and size.
    calls: list[str] = field(default_factory=list)  # The path of each call that it stands for.


@dataclass(eq=False)
class Frame:
    name: str
    kind: str
    items: list["Block | Frame"] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    repeat: int = 1
    parallel: bool = False


def blocks(item: Block | Frame) -> Iterator[Block]:
    if isinstance(item, Block):
        yield item
    else:
        for part in item.items:
            yield from blocks(part)


def draw(trace: Trace, depth: int) -> Frame:
    """Calls that are `depth` levels down become one block each, whatever is inside."""
    sketch = _Sketch(trace.ran)
    inputs = [sketch.end(step, "input") for step in trace.inputs]
    body = sketch.call(trace.root, depth)
    outputs = [sketch.end(step, "output") for step in _with_lists_joined(trace.outputs)]
    middle = body.items if isinstance(body, Frame) else [body] if body else []
    root = Frame("", "", _with_inputs([*middle, *outputs], inputs))
    _drop_dead_ends(root)
    _merge_formulas(root)
    return root


def _with_lists_joined(outputs: list[Step]) -> list[Step]:
    """A list of like tensors is one output. One for each layer would keep layers from folding."""
    joined = []
    for (name, shape), stretch in itertools.groupby(
        outputs, lambda step: (re.sub(r"(\.\d+)+$", "", step.name), step.shape)
    ):
        steps = list(stretch)
        sources = [source for step in steps for source in step.sources]
        joined += [Step(f"{name} ({len(steps)})", shape, sources)] if len(steps) > 1 else steps
    return joined


def _with_inputs(items: list[Block | Frame], inputs: list[Block]) -> list[Block | Frame]:
    """Each input goes just before what first reads it, which keeps its edge short."""
    waiting = set(inputs)
    placed: list[Block | Frame] = []
    for item in items:
        read = waiting & {source for block in blocks(item) for source in block.sources}
        placed += [*(block for block in inputs if block in read), item] if read else [item]
        waiting -= read
    return [*(block for block in inputs if block in waiting), *placed]


class _Sketch:
    def __init__(self, ran: bool) -> None:
        self._ran = ran
        self._origins: dict[Step, set[Block]] = {}  # The blocks whose data a step's result holds.
        self._seen_weights: set[int] = set()

    def end(self, step: Step, role: Role) -> Block:
        node = Node(name=step.name, kind=role, role=role, shape=step.shape)
        block = Block(node, self._feeding(step))
        self._origins[step] = {block}
        return block

    def call(self, call: Call, depth: int) -> Block | Frame | None:
        if depth == 0 or not any(isinstance(item, Call) for item in call.items):
            return self._module(call)
        frame = Frame(call.path, modules.kind(call.module), calls=[call.path])
        weights: dict[str, Block] = {}
        for item in call.items:
            if isinstance(item, Step):
                self._operation(item, frame, weights)
            elif (part := self.call(item, depth - 1)) is not None:
                frame.items.append(part)
        return frame

    def _module(self, call: Call) -> Block | None:
        steps = [item for item in call.walk() if isinstance(item, Step)]
        if self._ran and not steps:
            return None
        node = Node(name=call.path, kind=modules.kind(call.module), shape=call.shape)
        node = self._with_weights(node, list(call.module.parameters()))
        inside = [(modules.kind(part), modules.options(part)) for part in call.module.modules()]
        block = Block(node, options=repr(inside), calls=[call.path])
        for step in steps:
            block.sources |= self._feeding(step) - {block}
            self._origins[step] = {block}
        return block

    def _operation(self, step: Step, frame: Frame, weights: dict[str, Block]) -> None:
        sources = self._feeding(step)
        for name, weight in step.weights.items():
            if name not in weights:
                node = Node(name=name, kind="parameter", role="parameter", shape=(*weight.shape,))
                weights[name] = Block(self._with_weights(node, [weight]))
                frame.items.append(weights[name])
            sources.add(weights[name])
        notable = next((label for part, label in _NOTABLE.items() if part in step.name), None)
        if len(sources) > 1 or (sources and notable):
            name = step.name.strip("_").removesuffix("_forward")
            kind = notable or _PLAIN_NAMES.get(name, name)
            block = Block(Node(name="", kind=kind, role="operation", shape=step.shape), sources)
            frame.items.append(block)
            sources = {block}
        self._origins[step] = sources

    def _feeding(self, step: Step) -> set[Block]:
        return {block for source in step.sources for block in self._origins.get(source, ())}

    def _with_weights(self, node: Node, weights: Sequence[Tensor]) -> Node:
        parameters, frozen = modules.count(weights)
        shared = not self._seen_weights.isdisjoint(map(id, weights))
        self._seen_weights.update(map(id, weights))
        return replace(node, parameters=parameters, frozen=frozen, shared=shared)


def _drop_dead_ends(root: Frame) -> None:
    """Operations whose result nothing reads, such as those behind an `if`."""
    read: set[Block] = set()

    def visit(frame: Frame) -> None:
        kept: list[Block | Frame] = []
        for item in reversed(frame.items):
            if isinstance(item, Frame):
                visit(item)
                # A frame round one thing says nothing.
                kept += [item] if len(item.items) > 1 else item.items
            elif item in read or item.node.role not in ("operation", "parameter"):
                read.update(item.sources)
                kept.append(item)
        frame.items = kept[::-1]

    visit(root)


def _merge_formulas(root: Frame) -> None:
    merged: dict[Block, Block] = {}

    def visit(frame: Frame) -> None:
        kept: list[Block | Frame] = []
        for are_operations, stretch in itertools.groupby(frame.items, _is_operation):
            items = list(stretch)
            if are_operations and len(items) >= _MIN_MERGED:
                parts = [block for item in items for block in blocks(item)]
                formula = _formula(parts)
                merged.update(dict.fromkeys(parts, formula))
                items = [formula]
            kept += items
        frame.items = kept
        for item in kept:
            if isinstance(item, Frame):
                visit(item)

    visit(root)
    for block in blocks(root):
        block.sources = {merged.get(source, source) for source in block.sources}


def _is_operation(item: Block | Frame) -> bool:
    return isinstance(item, Block) and item.node.role == "operation"


def _formula(parts: Sequence[Block]) -> Block:
    kinds = list(dict.fromkeys(part.node.kind for part in parts))
    kind = "attention" if "attention" in kinds else ", ".join(kinds)
    sources = {source for part in parts for source in part.sources}.difference(parts)
    return Block(replace(parts[-1].node, kind=kind), sources)
