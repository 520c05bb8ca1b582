"""How a worker trains within an epoch. Each of the coordinator's policies has a strategy here."""

from collections.abc import Callable
from typing import Any, Protocol

from paceline._worker.context import Batch, WorkerContext
from paceline._worker.session import Release, Session
from paceline._worker.strategies.exact import ExactSteps
from paceline._worker.strategies.overlap import OverlappedWindows
from paceline._worker.strategies.windows import LockstepWindows, Windows


class Strategy(Protocol):
    """What the step driver calls between an epoch's two barriers."""

    @property
    def steps_ahead(self) -> int:
        """The cohort's steps since the last commit, as far as this worker can tell."""

    @property
    def should_step(self) -> bool: ...

    def begin_epoch(self, epoch: int, release: Release) -> None:
        """Start from the coordinator's first command of the epoch."""

    def next_batch(self) -> Batch | None:
        """None once the epoch is over and the module holds the committed model."""

    def backward(self, loss: Any, weight: Any) -> None: ...

    def step_done(self) -> None: ...

    def leave_epoch(self) -> None:
        """End the epoch for all workers, and wait for that commit."""

    def close(self) -> None:
        """Forget whatever is under way."""


_STRATEGIES: dict[str, Callable[[WorkerContext, Session], Strategy]] = {
    "cadence": Windows,
    "exact": ExactSteps,
    "sync": LockstepWindows,
    "async": OverlappedWindows,
}


def strategy_for(context: WorkerContext, session: Session) -> Strategy:
    return _STRATEGIES[context.job.settings.policy](context, session)
