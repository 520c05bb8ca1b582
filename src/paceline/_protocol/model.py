"""What a model is made of, and how data flows through it.

Run logs keep this, so every later release has to read it: add fields with defaults, and never
change what one means. It holds no positions; the page lays it out.
"""

from typing import Literal

from msgspec import Struct

# "omitted" stands for a stretch of nodes that did not fit.
Role = Literal["module", "input", "output", "operation", "parameter", "omitted"]


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One call of a module, or something else that data passes through."""

    name: str  # The path in the model. Operations have none.
    kind: str  # The class, or the operation.
    role: Role = "module"
    group: int | None = None  # The innermost one, as an index into `ModelView.groups`.
    shape: tuple[int, ...] | None = None  # Of the first output, for the example.
    parameters: int = 0  # In one repeat of its groups,
    frozen: int = 0  # and how many of those do not train.
    shared: bool = False  # An earlier node has the same parameters.
    time_s: float | None = None  # In one forward pass, summed over all repeats.


class Group(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A frame round consecutive nodes: a module with parts, or a stretch that repeats."""

    name: str
    kind: str
    parent: int | None = None  # Always an earlier group.
    repeat: int = 1  # Only the first repeat has nodes.
    parallel: bool = False  # The repeats do not feed each other.
    time_s: float | None = None  # In one forward pass, summed over all repeats.


class Edge(Struct, frozen=True, omit_defaults=True):
    """Data that goes from a node to a later one. Both are indices into `ModelView.nodes`."""

    source: int
    target: int
    residual: bool = False  # It bypasses a longer path between the same two nodes.


class ModelView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    label: str
    digest: str  # SHA-256 of the structure, in hex.
    parameters: int  # Tied weights count once.
    trainable: int
    frozen: int
    nodes: tuple[Node, ...] = ()  # In the order in which they ran.
    groups: tuple[Group, ...] = ()
    edges: tuple[Edge, ...] = ()  # Empty if no example ran: the nodes are then the module tree.
    notes: tuple[str, ...] = ()  # What the view leaves out, and why.
    forward_s: float | None = None  # The whole model's time in one forward pass,
    passes: int | None = None  # and how many passes were timed.
    svg: str | None = None  # The user's own drawing. It is not safe to inline.
