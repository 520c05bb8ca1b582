"""Decides from each round's reports how long the next window should be."""

import statistics
from collections import deque
from itertools import pairwise

from paceline._coordinator.cohort.roster import Member
from paceline._coordinator.run_state import RunState
from paceline._protocol import spans

FIRST_WINDOW_STEPS = 10

# A young model changes fast, and averaging long windows of it loses more than rounds cost.
_YOUNG_SHARE = 0.125  # Of all training so far: the most that one window should add,
_YOUNG_EXTRA_TARGETS = 8  # for at most this many more times `overhead_target`.

_DRIFT_LIMIT = 0.05
_RISES = 3
_ROUNDS_HELD_BEFORE_ALERT = 8
_COMPOUNDING = 1.1
_SHARP_FALL = 0.5
_EASING = 1.1  # A ceiling rises by this each round, so the window regains its length in about 7.


class RoundResult:
    """The members that end a round, their reports, and the good ones: those that count."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.reports = {m: m.arrival.report for m in members if m.arrival and m.arrival.report}
        self.good = {m: w for m, w in self.reports.items() if w.trained and not w.non_finite}
        self.samples = {member: spans.size(report.trained) for member, report in self.good.items()}
        self.total = sum(self.samples.values())
        drifts = (report.drift for report in self.reports.values() if report.drift is not None)
        self.drift = max(drifts, default=None)


class Tuner:
    """Picks a window long enough to make synchronising cheap, and short enough to limit drift."""

    def __init__(self, run: RunState, *, lockstep: bool) -> None:
        self.window_s: float | None = None
        self.grew = False  # In the last round.
        self._run, self._settings, self._lockstep = run, run.job.settings, lockstep
        self._costs_s: deque[float] = deque(maxlen=5)
        self._drifts: deque[float] = deque(maxlen=_RISES + 1)
        self._rounds_held = 0
        self._ceiling: tuple[float, str] | None = None  # Set by a guard, with the reason.
        self._rounds_since_cut = _RISES
        self._lr: float | None = None

    def continue_from(self, window_s: float | None) -> None:
        self.window_s = window_s

    def observe(self, result: RoundResult, sync_s: float, least_s: float) -> str | None:
        """Take in a round before its commit, and say why the window is now what it is.

        The window should last `least_s`, whatever its cost. None while a worker is warming up.
        """
        good, progress = result.good, self._run.commits.progress
        step_s = {m: s for m in good if m.speed.warm and (s := m.speed.step_s)}
        if len(step_s) < len(good):
            return None
        anchor_s = max(step_s.values())
        rates = {m: m.effective_batch / s for m, s in step_s.items()}
        rate = sum(rates.values())
        if not self._lockstep:
            # Steps do not end together. That costs up to one step a round, which a longer window
            # spreads thinner. Any wait beyond it would only grow with the window.
            longest_s = max(report.busy_s for report in good.values())
            lost = sum((longest_s - good[m].busy_s) * own for m, own in rates.items())
            sync_s += min(anchor_s, lost / rate)
        self._costs_s.append(sync_s)
        self._watch_drift(result.drift)

        before = self.window_s or FIRST_WINDOW_STEPS * anchor_s
        cost_s = statistics.median(self._costs_s)
        wanted = cost_s / self._settings.overhead_target
        why = f"synchronising costs {cost_s / before:.1%} of the window"
        trained_s = (progress.step * progress.effective_batch + result.total) / rate
        dispersion = 1 - sum((own / rate) ** 2 for own in rates.values())  # 0 for one worker.
        affordable_s = wanted / (1 + _YOUNG_EXTRA_TARGETS * dispersion)
        young_s = max(_YOUNG_SHARE * trained_s, FIRST_WINDOW_STEPS * anchor_s, affordable_s)
        if young_s < wanted:
            wanted, why = young_s, f"the run is young; {why}"
        if least_s > wanted:
            wanted, why = least_s, f"an exchange takes {least_s / before:.0%} of the window"

        after, change = before, "kept"
        if wanted > before and self._rounds_held:
            change, why = "held", f"drift has risen {_RISES} rounds running, to {result.drift:.3f}"
        elif wanted > before:
            after, change = min(wanted, (4 if cost_s > before / 2 else 2) * before), "grown"
        elif wanted < 0.75 * before and before > anchor_s:
            after, change = max(wanted, before / 2, anchor_s), "shrunk"
        if (ceiling := self._apply_guards(result, before)) and ceiling[0] < after:
            after, why = max(ceiling[0], anchor_s), ceiling[1]
            change = "shrunk" if after < before else "held"
        self.window_s, self.grew = after, change == "grown"
        return f"{change}: {why}"

    def _watch_drift(self, drift: float | None) -> None:
        if drift is None:
            self._drifts.clear()  # As for a worker that is left alone.
        else:
            self._drifts.append(drift)
        held = self._settings.drift_guard and self._drift_rises(by=1.0)
        self._rounds_held = self._rounds_held + 1 if held else 0
        if self._rounds_held == _ROUNDS_HELD_BEFORE_ALERT:
            self._run.out.alert(
                "drift",
                f"the workers' models keep drifting apart ({drift:.3f} of their size); lower the "
                "learning rate, or raise overhead_target for shorter windows",
            )

    def _drift_rises(self, *, by: float) -> bool:
        drifts = self._drifts
        high = len(drifts) > _RISES and drifts[-1] > _DRIFT_LIMIT
        return high and all(later > by * earlier for earlier, later in pairwise(drifts))

    def _apply_guards(self, result: RoundResult, window_s: float) -> tuple[float, str] | None:
        """The longest that the guards let the next window be, whatever that costs, and why."""
        guards, reports = self._settings.guards, result.good.values()
        lr = max((report.lr for report in reports if report.lr), default=None)
        self._rounds_since_cut += 1
        alarm = None
        # Drift is known a round late, so a cut needs a few rounds to show in it.
        may_halve = "halve" in guards and self._rounds_since_cut >= _RISES
        if may_halve and self._drift_rises(by=_COMPOUNDING):
            alarm = f"drift compounded for {_RISES} rounds, to {result.drift:.3f}"
        elif "lr_drop" in guards and lr and self._lr and lr <= _SHARP_FALL * self._lr:
            alarm = f"the learning rate fell from {self._lr:.3g} to {lr:.3g}"
        self._lr = lr or self._lr
        if alarm:
            self._ceiling, self._rounds_since_cut = (window_s / 2, alarm), 0
        elif self._ceiling:
            limit_s, why = self._ceiling
            self._ceiling = (limit_s * _EASING, why) if limit_s < 2 * window_s else None
        limits_s = (report.longest_window_s for report in reports)
        own = ((s, "the script's guard says so") for s in limits_s if s is not None)
        return min(filter(None, (self._ceiling, *own)), default=None)
