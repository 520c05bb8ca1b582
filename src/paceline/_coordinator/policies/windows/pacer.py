"""What the tuner and the bench learn from a round, and how the round is recorded."""

import itertools
from collections.abc import Mapping, Sequence

from paceline._coordinator.outbox import Outbox
from paceline._coordinator.pacing.sidelining import SidelinedWorkers
from paceline._coordinator.pacing.tuner import Tuner, Youth
from paceline._coordinator.policies.windows.planners import Plan
from paceline._coordinator.roster import Member, Roster
from paceline._protocol import records, spans
from paceline._protocol.job import Job
from paceline._protocol.messages import WindowReport
from paceline._protocol.sums import add_sums, rolled_up


class Pacer:
    def __init__(self, out: Outbox, job: Job, roster: Roster) -> None:
        self.tuner = Tuner(job.settings)
        self.bench = SidelinedWorkers(out, roster, job.settings)
        self._out = out
        self._job = job

    def learn(
        self,
        members: Sequence[Member],
        reports: Mapping[Member, WindowReport],
        good: Mapping[Member, WindowReport],
        *,
        plan: Plan | None,
        clean: bool,
        duration_s: float,
        exchange_s: float,
        epoch_size: int | None,
        behind: int,
    ) -> records.Round:
        """`behind` positions came before this round. The record does not say where the run is."""
        drift = max((w.drift for w in reports.values() if w.drift is not None), default=None)
        done = {m: (spans.size(work.trained), work.busy_s) for m, work in good.items()}
        sync_s = reason = None
        if clean and good:
            sync_s = max(0.0, duration_s - max(work.busy_s for work in reports.values()))
            reason = self._tune(plan, good, sync_s, exchange_s, drift, behind)
        # While the window still grows, the next round will be cheaper, unless the epoch bounds it.
        bounded = epoch_size and 2 * sum(count for count, _ in done.values()) > epoch_size
        if reason and (bounded or not self.tuner.grew):
            self.bench.weigh(members, done, duration_s)
        return records.Round(
            round=0,
            step=0,
            epoch=0,
            trained=0,
            duration_s=duration_s,
            shares=tuple(_share(m.rank, work, counts=m in good) for m, work in reports.items()),
            metrics=rolled_up(add_sums(*(work.sums for work in good.values()))),
            sync_s=sync_s,
            drift=drift,
            window_s=self.tuner.window_s,
            reason=reason,
        )

    def _tune(
        self,
        plan: Plan | None,
        good: Mapping[Member, WindowReport],
        sync_s: float,
        exchange_s: float,
        drift: float | None,
        behind: int,
    ) -> str | None:
        step_s = {m: s for m in good if m.speed.warm and (s := m.speed.step_s)}
        settings = self._job.settings
        calibrating = not settings.lockstep and plan and plan.expected_s is None
        if settings.policy == "sync" or calibrating or len(step_s) < len(good):
            return None
        anchor_s = max(step_s.values())
        rates = {m: m.effective_batch / s for m, s in step_s.items()}
        rate = sum(rates.values())
        waiting_s = 0.0
        if not settings.lockstep:
            # Steps do not end together. That costs up to one step a round, which a longer window
            # spreads thinner. Any wait beyond it would only grow with the window.
            longest_s = max(work.busy_s for work in good.values())
            lost = sum((longest_s - good[m].busy_s) * own for m, own in rates.items())
            waiting_s = min(anchor_s, lost / rate)
        trained = behind + sum(spans.size(work.trained) for work in good.values())
        limits_s = (work.longest_window_s for work in good.values())
        reason = self.tuner.observe(
            cost_s=sync_s + waiting_s,
            anchor_s=anchor_s,
            drift=drift,
            youth=Youth(trained / rate, 1 - sum((own / rate) ** 2 for own in rates.values())),
            # A lead is at most a window, so a shorter one could not cover the exchange.
            least_s=exchange_s if settings.policy == "async" else 0.0,
            lr=max((work.lr for work in good.values() if work.lr), default=None),
            longest_s=min((s for s in limits_s if s is not None), default=None),
        )
        if self.tuner.drift_is_alarming:
            self._out.alert(
                "drift",
                f"the workers' models keep drifting apart ({drift:.3f} of their size); lower the "
                "learning rate, or raise overhead_target for shorter windows",
            )
        return reason


def _share(rank: int, work: WindowReport, *, counts: bool) -> records.Share:
    if not counts:
        return records.Share(rank, 0, work.busy_s, work.data_s)
    sums = dict(itertools.islice(work.sums.items(), records.METRICS_IN_A_SHARE))
    return records.Share(rank, spans.size(work.trained), work.busy_s, work.data_s, sums)
