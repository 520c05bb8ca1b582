"""Which epoch is the best so far, for `fit`'s early stopping and its best checkpoint."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from paceline._checkpoint import formats
from paceline._checkpoint.storage import Store
from paceline._protocol.errors import RunFailed, UsageError
from paceline._protocol.sums import Metrics
from paceline._run_folder.checkpoints import Damaged
from paceline._state.slots import bare_name


@dataclass(frozen=True)
class Judge:
    """It goes by the history alone, so all workers agree, and a resume forgets nothing."""

    metric: str
    higher_is_better: bool
    patience: int | None
    min_delta: float

    def check(self, history: Sequence[Metrics]) -> None:
        if history[-1] and not any(self.metric in metrics for metrics in history):
            raise UsageError(
                f"metric is {self.metric!r}, but the epoch's metrics are {sorted(history[-1])}; "
                "name one of them"
            )

    def latest_is_best(self, history: Sequence[Metrics]) -> bool:
        *earlier, latest = self._costs(history)
        return latest < min(earlier, default=math.inf)

    def is_out_of_patience(self, history: Sequence[Metrics]) -> bool:
        best, waited = math.inf, 0
        for cost in self._costs([metrics for metrics in history if self.metric in metrics]):
            best, waited = (cost, 0) if cost < best - self.min_delta else (best, waited + 1)
        return self.patience is not None and waited >= self.patience

    def _costs(self, history: Sequence[Metrics]) -> list[float]:
        sign = -1 if self.higher_is_better else 1
        values = (sign * metrics.get(self.metric, math.nan) for metrics in history)
        return [math.inf if math.isnan(value) else value for value in values]


class BestCheckpoint:
    """Reads the one that a run folder has."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def history(self, folder: Path | None) -> tuple[Metrics, ...]:
        """As it was then. A damaged one has none, so that any epoch replaces it."""
        if (path := self._find(folder)) is None:
            return ()
        try:
            with self._store.at_hand(path) as files:
                return formats.read_manifest(files).history
        except Damaged:
            return ()

    def load(self, folder: Path | None, model: nn.Module) -> None:
        if (path := self._find(folder)) is None:
            warnings.warn("no best checkpoint was written, so the last weights stay", stacklevel=4)
            return
        try:
            with self._store.at_hand(path) as files:
                saved = formats.read_model(files)
        except Damaged as error:
            raise RunFailed(f"the best checkpoint, {path}, is damaged: {error}") from None
        keys = {bare_name(key): key for key in model.state_dict()}
        model.load_state_dict({keys.get(key, key): saved[key] for key in saved}, strict=False)

    def _find(self, folder: Path | None) -> Path | None:
        paths = self._store.checkpoints(str(folder))
        return next((path for path in paths if path.name.endswith("-best")), None)
