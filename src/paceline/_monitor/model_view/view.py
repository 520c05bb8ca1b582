"""Turns a trace into a `ModelView` of bounded size, and adds times to it later."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from paceline._monitor.model_view import diagram, modules
from paceline._monitor.model_view.diagram import Block, Box, Item
from paceline._monitor.model_view.trace import Call, Op, Trace
from paceline._protocol.model import Edge, Group, ModelView, Node

MAX_NODES = 300
MAX_EDGES = 2000
_MAX_NAME_LENGTH = 100
_MAX_NOTE_LENGTH = 500
_KEPT_AT_END = 30  # Nodes after an omitted stretch.
_MAX_LISTED = 5


class TracedView:
    """The `view` of a trace. It knows which module calls each node and group stands for."""

    def __init__(self, trace: Trace, label: str | None, svg: str | None, notes: list[str]) -> None:
        model = trace.root.module
        notes = [*notes, *_unused(trace)]
        if modules.is_lazy(model):
            notes.append("Lazy parameters have no size yet, and are not counted.")
        self._nodes: dict[Block, Node] = {}
        self._groups: dict[Box, Group] = {}
        self._flatten(_fitted(trace, notes), None)
        self._call_counts = Counter(c.path for c in trace.root.walk() if isinstance(c, Call))
        edges = _edges(list(self._nodes))
        if len(edges) > MAX_EDGES:
            notes.append(f"The {len(edges) - MAX_EDGES:,} longest edges are left out.")
            edges = sorted(edges, key=lambda edge: edge.target - edge.source)[:MAX_EDGES]
        parameters, frozen = modules.count(model.parameters())
        self.view = ModelView(
            label=_clip(modules.kind(model) if label is None else label, _MAX_NOTE_LENGTH),
            digest=modules.digest(model),
            parameters=parameters,
            trainable=parameters - frozen,
            frozen=frozen,
            nodes=tuple(self._nodes.values()),
            groups=tuple(self._groups.values()),
            edges=tuple(edges),
            notes=tuple(_clip(note, _MAX_NOTE_LENGTH) for note in notes),
            svg=svg,
        )

    def paths(self) -> set[str]:
        """The modules whose times the view can show."""
        return {""}.union(*map(_timed_calls, self._nodes), *map(_timed_calls, self._groups))

    def timed(self, times_s: Mapping[str, float], passes: int) -> ModelView:
        """The view with times, from each module's time in a pass. Its calls share that equally."""

        def total_s(item: Item) -> float | None:
            paths = [path for path in _timed_calls(item) if path in times_s]
            return sum(times_s[path] / self._call_counts[path] for path in paths) if paths else None

        return replace(
            self.view,
            nodes=tuple(replace(node, time_s=total_s(of)) for of, node in self._nodes.items()),
            groups=tuple(replace(group, time_s=total_s(of)) for of, group in self._groups.items()),
            forward_s=times_s.get(""),
            passes=passes,
        )

    def _flatten(self, box: Box, index: int | None) -> None:
        for item in box.items:
            if isinstance(item, Block):
                name, kind = _clip(item.node.name), _clip(item.node.kind)
                self._nodes[item] = replace(item.node, name=name, kind=kind, group=index)
            else:
                name, kind = _clip(item.name), _clip(item.kind)
                self._groups[item] = Group(
                    name=name, kind=kind, parent=index, repeat=item.repeat, parallel=item.parallel
                )
                self._flatten(item, len(self._groups) - 1)


def _fitted(trace: Trace, notes: list[str]) -> Box:
    """The most detailed diagram that is small enough."""
    full_depth = max(1, _depth(trace.root))
    for depth in range(full_depth, 0, -1):
        root = diagram.draw(trace, depth)
        blocks = diagram.blocks([root])
        if len(blocks) <= MAX_NODES and sum(len(each.sources) for each in blocks) <= MAX_EDGES:
            break
    if depth < full_depth:
        notes.append(f"The model is large, so modules below level {depth} are collapsed.")
    if len(blocks) > MAX_NODES:
        gone = blocks[MAX_NODES - _KEPT_AT_END - 1 : -_KEPT_AT_END]
        notes.append(f"The model is large, so {len(gone):,} nodes are collapsed into one.")
        _omit(root, gone)
    return root


def _depth(call: Call) -> int:
    return max((1 + _depth(item) for item in call.items if isinstance(item, Call)), default=0)


def _omit(root: Box, stretch: Sequence[Block]) -> None:
    gone = set(stretch)
    placeholder = Block(
        Node(name="", kind=f"{len(gone):,} more", role="omitted"),
        sources={source for block in gone for source in block.sources} - gone,
        calls=[path for block in stretch for path in block.calls],
    )

    def visit(box: Box) -> bool:
        items = [placeholder if item is stretch[0] else item for item in box.items]
        box.items = [
            item for item in items if (visit(item) if isinstance(item, Box) else item not in gone)
        ]
        return bool(box.items)

    visit(root)
    for block in diagram.blocks([root]):
        block.sources = {placeholder if source in gone else source for source in block.sources}


def _unused(trace: Trace) -> list[str]:
    """A note on the modules with parameters that the example never reached."""
    if not trace.ran:
        return []
    used: set[int] = set()
    for item in trace.root.walk():
        if isinstance(item, Op):
            used.update(map(id, item.weights.values()))
        elif not any(isinstance(part, Call) for part in item.items):
            used.update(map(id, item.module.parameters()))
    paths = [
        path
        for path, module in modules.by_path(trace.root.module).items()
        if path and (own := set(map(id, module.parameters(recurse=False)))) and not own & used
    ]
    if not paths:
        return []
    more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return [
        f"Not drawn, as the example did not reach them: {', '.join(paths[:_MAX_LISTED])}{more}."
    ]


def _edges(blocks: Sequence[Block]) -> list[Edge]:
    indices = {block: at for at, block in enumerate(blocks)}
    ancestors: list[set[int]] = []
    edges = []
    for target, block in enumerate(blocks):
        sources = sorted(indices[source] for source in block.sources)
        indirect = set[int]().union(*(ancestors[source] for source in sources))
        ancestors.append(indirect.union(sources))
        for source in sources:
            # A mask that goes to every layer, or a second output, is no shortcut.
            into_layer = block.node.role == "module" or block.node.kind == "attention"
            is_mask = into_layer and blocks[source].node.role == "input"
            carries = not is_mask and block.node.role != "output"
            edges.append(Edge(source, target, carries and source in indirect))
    return edges


def _timed_calls(item: Item) -> list[str]:
    """The calls whose times add up to the item's. A box that is no module has its parts'."""
    if item.calls or isinstance(item, Block):
        return item.calls
    return [path for part in item.items for path in _timed_calls(part)]


def _clip(text: str, length: int = _MAX_NAME_LENGTH) -> str:
    text = text.encode(errors="replace").decode()  # JSON cannot carry a lone surrogate.
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
