"""Turns a trace into a `ModelView` of bounded size, and adds times to it later."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from paceline._monitor.model_view import diagram, folding, modules
from paceline._monitor.model_view.diagram import Block, Frame
from paceline._monitor.model_view.trace import Call, Step, Trace
from paceline._protocol.model import Edge, Group, ModelView, Node

MAX_NODES = 300
MAX_EDGES = 2000
_MAX_NAME_LENGTH = 100
_MAX_NOTE_LENGTH = 500
_KEPT_AT_END = 30  # Nodes after an omitted stretch.
_MAX_LISTED = 5


@dataclass(frozen=True)
class Picture:
    """A view, and the module calls that each of its nodes and groups stands for."""

    view: ModelView
    node_calls: Sequence[Sequence[str]]
    group_calls: Sequence[Sequence[str]]
    call_counts: Mapping[str, int]  # How often the example called each module.

    def paths(self) -> set[str]:
        return {"", *(path for calls in (*self.node_calls, *self.group_calls) for path in calls)}

    def timed(self, times_s: Mapping[str, float], passes: int) -> ModelView:
        """`times_s` has each module's time in a pass, which its calls share equally."""

        def total_s(calls: Sequence[str]) -> float | None:
            known = [times_s[path] / self.call_counts[path] for path in calls if path in times_s]
            return sum(known) if known else None

        nodes = zip(self.view.nodes, self.node_calls, strict=True)
        groups = zip(self.view.groups, self.group_calls, strict=True)
        return replace(
            self.view,
            nodes=tuple(replace(node, time_s=total_s(calls)) for node, calls in nodes),
            groups=tuple(replace(group, time_s=total_s(calls)) for group, calls in groups),
            forward_s=times_s.get(""),
            passes=passes,
        )


def picture(trace: Trace, label: str | None, svg: str | None, notes: Sequence[str]) -> Picture:
    model = trace.root.module
    notes = [*notes, *_unused(trace)]
    if modules.is_lazy(model):
        notes.append("Lazy parameters have no size yet, and are not counted.")
    sheet = _Sheet(_fitted(trace, notes))
    edges = sheet.edges()
    if len(edges) > MAX_EDGES:
        notes.append(f"The {len(edges) - MAX_EDGES:,} longest edges are left out.")
        edges = sorted(edges, key=lambda edge: edge.target - edge.source)[:MAX_EDGES]
    parameters, frozen = modules.count(model.parameters())
    view = ModelView(
        label=_clip(modules.kind(model) if label is None else label, _MAX_NOTE_LENGTH),
        digest=modules.digest(model),
        parameters=parameters,
        trainable=parameters - frozen,
        frozen=frozen,
        nodes=tuple(sheet.nodes),
        groups=tuple(sheet.groups),
        edges=tuple(edges),
        notes=tuple(_clip(note, _MAX_NOTE_LENGTH) for note in notes),
        svg=svg,
    )
    counts = Counter(item.path for item in trace.root.walk() if isinstance(item, Call))
    return Picture(view, [block.calls for block in sheet.blocks], sheet.group_calls, counts)


def _fitted(trace: Trace, notes: list[str]) -> Frame:
    """The most detailed diagram that is small enough."""
    full_depth = max(1, _depth(trace.root))
    for depth in range(full_depth, 0, -1):
        root = diagram.draw(trace, depth)
        folding.fold(root)
        blocks = list(diagram.blocks(root))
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


def _omit(root: Frame, stretch: Sequence[Block]) -> None:
    gone = set(stretch)
    stand_in = Block(
        Node(name="", kind=f"{len(gone):,} more", role="omitted"),
        sources={source for block in gone for source in block.sources} - gone,
        calls=[path for block in stretch for path in block.calls],
    )

    def visit(frame: Frame) -> bool:
        items = [stand_in if item is stretch[0] else item for item in frame.items]
        frame.items = [
            item for item in items if (visit(item) if isinstance(item, Frame) else item not in gone)
        ]
        return bool(frame.items)

    visit(root)
    for block in diagram.blocks(root):
        block.sources = {stand_in if source in gone else source for source in block.sources}


def _unused(trace: Trace) -> list[str]:
    """A note on the modules with parameters that the example never reached."""
    if not trace.ran:
        return []
    used: set[int] = set()
    for item in trace.root.walk():
        if isinstance(item, Step):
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


class _Sheet:
    """A diagram as flat lists."""

    def __init__(self, root: Frame) -> None:
        self.blocks: list[Block] = []
        self.nodes: list[Node] = []
        self.groups: list[Group] = []
        self.group_calls: list[list[str]] = []
        self._add(root, None)

    def edges(self) -> list[Edge]:
        places = {block: at for at, block in enumerate(self.blocks)}
        ancestors: list[set[int]] = []
        edges = []
        for target, block in enumerate(self.blocks):
            sources = sorted(places[source] for source in block.sources)
            indirect = set[int]().union(*(ancestors[source] for source in sources))
            ancestors.append(indirect.union(sources))
            for source in sources:
                # A mask that goes to every layer, or a second output, is no shortcut.
                into_layer = block.node.role == "module" or block.node.kind == "attention"
                is_mask = into_layer and self.nodes[source].role == "input"
                carries = not is_mask and block.node.role != "output"
                edges.append(Edge(source, target, carries and source in indirect))
        return edges

    def _add(self, frame: Frame, index: int | None) -> None:
        for item in frame.items:
            if isinstance(item, Block):
                name, kind = _clip(item.node.name), _clip(item.node.kind)
                self.blocks.append(item)
                self.nodes.append(replace(item.node, name=name, kind=kind, group=index))
                continue
            self.groups.append(
                Group(
                    name=_clip(item.name),
                    kind=_clip(item.kind),
                    parent=index,
                    repeat=item.repeat,
                    parallel=item.parallel,
                )
            )
            self.group_calls.append(_timed_calls(item))
            self._add(item, len(self.groups) - 1)


def _timed_calls(item: Block | Frame) -> list[str]:
    """A frame that is no module takes as long as its parts."""
    if item.calls or isinstance(item, Block):
        return item.calls
    return [path for part in item.items for path in _timed_calls(part)]


def _clip(text: str, length: int = _MAX_NAME_LENGTH) -> str:
    text = text.encode(errors="replace").decode()  # JSON cannot carry a lone surrogate.
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
