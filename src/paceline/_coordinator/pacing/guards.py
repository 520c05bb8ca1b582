"""The guards that can shorten a window, whatever that costs in overhead."""

from collections.abc import Sequence
from itertools import pairwise

from paceline._protocol.settings import Settings

DRIFT_LIMIT = 0.05
RISES = 3

_COMPOUNDING = 1.1
_SHARP_FALL = 0.5
_EASING = 1.1  # A ceiling rises by this each round, so the window regains its length in about 7.


class Guards:
    def __init__(self, settings: Settings) -> None:
        self._chosen = settings.guards
        self._ceiling: tuple[float, str] | None = None
        self._lr: float | None = None
        self._rounds_since_cut = RISES

    def ceiling(
        self, window_s: float, drifts: Sequence[float], lr: float | None, own_s: float | None
    ) -> tuple[float, str] | None:
        """Take in one round. Returns the longest that the next window may be, and why.

        `own_s` is what the script's own guards allow.
        """
        self._rounds_since_cut += 1
        if self._ceiling:
            limit_s, why = self._ceiling
            self._ceiling = (limit_s * _EASING, why) if limit_s < 2 * window_s else None
        if alarm := self._alarm(drifts, lr):
            self._ceiling, self._rounds_since_cut = (window_s / 2, alarm), 0
        self._lr = lr or self._lr
        own = None if own_s is None else (own_s, "the script's guard says so")
        return min(filter(None, (self._ceiling, own)), default=None)

    def _alarm(self, drifts: Sequence[float], lr: float | None) -> str | None:
        # Drift is known a round late, so a cut needs a few rounds to show in it.
        if "halve" in self._chosen and len(drifts) > RISES and self._rounds_since_cut >= RISES:
            rises = all(later > _COMPOUNDING * earlier for earlier, later in pairwise(drifts))
            if rises and drifts[-1] > DRIFT_LIMIT:
                return f"drift compounded for {RISES} rounds, to {drifts[-1]:.3f}"
        if "lr_drop" in self._chosen and lr and self._lr and lr <= _SHARP_FALL * self._lr:
            return f"the learning rate fell from {self._lr:.3g} to {lr:.3g}"
        return None
