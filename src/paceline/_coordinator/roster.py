"""Who is in the cohort, and what each member holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from paceline._coordinator.pacing.speed import Speed
from paceline._protocol.messages import Arrival, Cohort, Route, Worker
from paceline._protocol.progress import Progress
from paceline._protocol.sums import Metrics
from paceline._protocol.telemetry import Usage

# The primary changes hands only for a clear gain, so that near-equal workers do not swap it.
_CLEARLY_FASTER = 1.25


@dataclass(eq=False)
class Member:
    worker: Worker
    link: int
    heard_at: float
    effective_batch: int = 1  # Positions in one of its steps.
    lookahead: int = 0
    route: Route = field(default_factory=Route)
    progress: Progress | None = None  # The last commit that it was given.
    history: tuple[Metrics, ...] = ()  # The history that came with that commit.
    current: bool = False  # It holds the committed model.
    needs_state: bool = False  # Its `state` is not the primary's.
    missed_gate: bool = False  # It is out of date only because an epoch began without it.
    prepared: int | None = None  # From its `Hello`: the exchange whose result it holds.
    arrival: Arrival | None = None  # Set exactly while it waits for a command.
    in_window: bool = False
    evaluating: bool = False
    leaving: int | None = None  # The signal that it got.
    aside: bool = False  # It costs the cohort more than it gives, and sits out for a while.
    was_aside: bool = False
    crashed: bool = False  # Kept only to write a last checkpoint.
    speed: Speed = field(default_factory=Speed)

    def __str__(self) -> str:
        return str(self.worker)

    @property
    def rank(self) -> int:
        return self.worker.rank

    @property
    def rate(self) -> float | None:
        """Positions a second."""
        step_s = self.speed.step_s
        return self.effective_batch / step_s if step_s else None

    @property
    def doing(self) -> str:
        if self.in_window:
            return "training"
        if self.progress is None:
            return "joining"
        if self.arrival:
            return "synchronising"
        return "evaluating" if self.evaluating else "between epochs"


class Roster:
    def __init__(self, favourite: int | None = None) -> None:
        self.favourite = favourite  # The rank that the user wants as primary.
        self._by_rank: dict[int, Member] = {}
        self._by_link: dict[int, Member] = {}
        self._in_order: list[Member] | None = None
        self.primary_rank = 0
        self.ranks = 0  # Ranks below this have been given out.
        self.failures = 0
        self.usage = Usage()

    def __iter__(self) -> Iterator[Member]:
        """Members by rank. It is safe to remove some on the way."""
        if self._in_order is None:
            self._in_order = [self._by_rank[rank] for rank in sorted(self._by_rank)]
        return iter(self._in_order)

    def __len__(self) -> int:
        return len(self._by_rank)

    def add(self, member: Member) -> None:
        self._by_rank[member.rank] = self._by_link[member.link] = member
        self._in_order = None
        self.ranks = max(self.ranks, member.rank + 1)

    def remove(self, member: Member) -> None:
        del self._by_rank[member.rank], self._by_link[member.link]
        self._in_order = None
        self.usage.forget(member.rank)

    def with_rank(self, rank: int) -> Member | None:
        return self._by_rank.get(rank)

    def on_link(self, link: int) -> Member | None:
        return self._by_link.get(link)

    def current(self) -> list[Member]:
        return [member for member in self if member.current]

    def any_current(self) -> bool:
        return any(member.current for member in self._by_rank.values())

    def any_with_a_model(self) -> bool:
        return any(member.progress for member in self._by_rank.values())

    def ready(self) -> list[Member]:
        """Members that hold the committed model and wait for a command."""
        return [member for member in self if member.current and member.arrival]

    def working(self) -> list[Member]:
        """Those of `ready` that take part in rounds."""
        return [member for member in self if member.current and member.arrival and not member.aside]

    @property
    def primary(self) -> Member | None:
        return self._by_rank.get(self.primary_rank)

    @property
    def primary_behind(self) -> bool:
        """The cohort went on while the primary was between epochs. Its edits still count."""
        primary = self.primary
        if primary is None or primary.current or primary.progress is None:
            return False
        return primary.progress.commit > 0 and primary.progress.stage in ("opening", "closing")

    @property
    def cohort(self) -> Cohort:
        return Cohort(len(self), self.primary_rank)

    def elect(self, candidates: Iterable[Member]) -> None:
        """Make the fastest candidate primary, unless the present one is nearly as fast."""

        def merit(member: Member) -> tuple[bool, bool, bool, float]:
            speed = member.speed
            rate = (speed.warm and member.rate) or speed.hint
            edge = _CLEARLY_FASTER if member is self.primary else 1.0
            return member.leaving is None, member.rank == self.favourite, speed.warm, edge * rate

        self.primary_rank = max(candidates, key=merit).rank
