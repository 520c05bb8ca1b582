"""Which epoch is the best so far, for `fit`'s early stopping and its best checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from paceline._protocol.errors import UsageError
from paceline._protocol.sums import Metrics


@dataclass(frozen=True)
class EarlyStopping:
    """Ranks epochs by the history alone, so all workers agree and a resume forgets nothing."""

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

    def should_stop(self, history: Sequence[Metrics]) -> bool:
        best, waited = math.inf, 0
        for cost in self._costs([metrics for metrics in history if self.metric in metrics]):
            best, waited = (cost, 0) if cost < best - self.min_delta else (best, waited + 1)
        return self.patience is not None and waited >= self.patience

    def _costs(self, history: Sequence[Metrics]) -> list[float]:
        sign = -1 if self.higher_is_better else 1
        values = (sign * metrics.get(self.metric, math.nan) for metrics in history)
        return [math.inf if math.isnan(value) else value for value in values]
