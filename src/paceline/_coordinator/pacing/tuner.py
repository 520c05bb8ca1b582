"""How long a window should be."""

import statistics
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from paceline._coordinator.pacing.guards import DRIFT_LIMIT, RISES, Guards
from paceline._protocol.settings import Settings

FIRST_WINDOW_STEPS = 10
_ROUNDS_HELD_BEFORE_ALERT = 8

# A young model changes fast, and averaging long windows of it loses more than rounds cost.
_YOUNG_SHARE = 0.125  # Of all training so far: the most that one window should add,
_YOUNG_EXTRA_TARGETS = 8  # for at most this many more times `overhead_target`.


class Youth(NamedTuple):
    trained_s: float  # What all training so far would take this cohort.
    dispersion: float  # `1 - sum(share**2)`: 0 for one worker, and near 1 for many.


class Tuner:
    """Long windows make synchronising cheap, and short ones keep the workers' models close."""

    def __init__(self, settings: Settings) -> None:
        self.window_s: float | None = None
        self.grew = False  # In the last round.
        self._target = settings.overhead_target
        self._guarded = settings.drift_guard
        self._costs_s: deque[float] = deque(maxlen=5)
        self._drifts: deque[float] = deque(maxlen=RISES + 1)
        self._rounds_held = 0
        self._guards = Guards(settings)

    @property
    def drift_is_alarming(self) -> bool:
        """True once, when holding the window has not stopped drift from rising."""
        return self._rounds_held == _ROUNDS_HELD_BEFORE_ALERT

    def observe(
        self,
        *,
        cost_s: float,
        anchor_s: float,
        drift: float | None,
        youth: Youth,
        least_s: float = 0.0,
        lr: float | None = None,
        longest_s: float | None = None,
    ) -> str:
        """Take in one round, and say why the window is now what it is.

        `anchor_s` is the slowest worker's time for one step. The window should last `least_s`,
        whatever its cost, and the script's guards allow it `longest_s`.
        """
        self._costs_s.append(cost_s)
        if drift is None:
            self._drifts.clear()  # As for a worker that is left alone.
        else:
            self._drifts.append(drift)
        self._rounds_held = self._rounds_held + 1 if self._drift_is_rising() else 0

        before = self.window_s or FIRST_WINDOW_STEPS * anchor_s
        reason = self._follow_the_cost(before, anchor_s, least_s, youth)
        ceiling = self._guards.ceiling(before, self._drifts, lr, longest_s)
        assert self.window_s is not None
        self.grew = self.window_s > before
        if ceiling and ceiling[0] < self.window_s:
            self.window_s, self.grew = max(ceiling[0], anchor_s), False
            return f"{'shrunk' if self.window_s < before else 'held'}: {ceiling[1]}"
        return reason

    def _follow_the_cost(self, before: float, anchor_s: float, least_s: float, youth: Youth) -> str:
        cost_s = statistics.median(self._costs_s)
        wanted = cost_s / self._target
        overhead = f"synchronising costs {cost_s / before:.1%} of the window"
        affordable_s = wanted / (1 + _YOUNG_EXTRA_TARGETS * youth.dispersion)
        young_s = max(_YOUNG_SHARE * youth.trained_s, FIRST_WINDOW_STEPS * anchor_s, affordable_s)
        if young_s < wanted:
            wanted, overhead = young_s, f"the run is young; {overhead}"
        if least_s > wanted:
            wanted, overhead = least_s, f"an exchange takes {least_s / before:.0%} of the window"
        if wanted > before and self._rounds_held:
            self.window_s = before
            return f"held: drift has risen {RISES} rounds running, to {self._drifts[-1]:.3f}"
        if wanted > before:
            self.window_s = min(wanted, (4 if cost_s > before / 2 else 2) * before)
            return f"grown: {overhead}"
        if wanted < 0.75 * before and before > anchor_s:
            self.window_s = max(wanted, before / 2, anchor_s)
            return f"shrunk: {overhead}"
        self.window_s = before
        return f"kept: {overhead}"

    def _drift_is_rising(self) -> bool:
        return (
            self._guarded
            and len(self._drifts) > RISES
            and self._drifts[-1] > DRIFT_LIMIT
            and all(earlier < later for earlier, later in pairwise(self._drifts))
        )
