"""One round of training: deal windows, collect them, reduce, commit."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from paceline._coordinator import pacing
from paceline._coordinator.exchanges import Exchanges
from paceline._coordinator.journal import Action, Journal
from paceline._coordinator.ledger import Ledger
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._coordinator.saves import Saves
from paceline._coordinator.tuner import Tuner
from paceline._protocol import records, spans
from paceline._protocol.job import Job
from paceline._protocol.messages import Close, Group, Reduce, Window, Work
from paceline._protocol.progress import Progress, training
from paceline._protocol.sums import add_sums, rolled_up

MAX_MOMENTUM = 0.7
MIN_PATIENCE_S = 2.0
_WINDOWS_OF_PATIENCE = 3
_REJECTIONS_ALLOWED = 4  # Among the last `_REJECTION_MEMORY` rounds.
_REJECTION_MEMORY = 20


@dataclass
class _Round:
    opened_at: float
    pending: set[Member]
    plan: pacing.Plan | None = None  # None for windows that an earlier coordinator dealt.
    first_report_at: float | None = None
    closing: bool = False
    clean: bool = True  # Nothing happened that would make its timing misleading.
    set_aside: list[Member] = field(default_factory=list)


class Rounds:
    def __init__(
        self,
        out: Outbox,
        job: Job,
        roster: Roster,
        journal: Journal,
        exchanges: Exchanges,
        saves: Saves,
    ) -> None:
        self.verdict: str | None = None  # Set when bad numbers keep coming.
        self._out = out
        self._job = job
        self._roster = roster
        self._journal = journal
        self._exchanges = exchanges
        self._saves = saves
        self._tuner = Tuner(job.settings)
        self._ledger = self._new_ledger()
        self._round: _Round | None = None
        self._rejections: deque[bool] = deque(maxlen=_REJECTION_MEMORY)

    @property
    def open(self) -> bool:
        return self._round is not None

    def deal(self) -> bool:
        """Open a round, if anyone waits for one. This happens at most once for each commit."""
        progress, settings = self._journal.progress, self._job.settings
        if self._ledger.trained != progress.trained:
            self._ledger = self._new_ledger()
        ready = self._roster.ready()
        if ready and (not self._ledger.steps_left or any(self._early_exit())):
            self._round = _Round(self._out.now, set())  # An empty one, to end the epoch.
            return True
        members = [m for m in ready if m.arrival and m.arrival.awaits == training(progress.epoch)]
        if not members:
            return False
        self._tuner.window_s = progress.window_s
        plan = pacing.plan(
            members, self._ledger.steps_left, progress.window_s, settings, done=progress.step
        )
        leases = self._ledger.lease(plan.lease, interleave=settings.policy == "sync")
        cohort_steps = sum(plan.expected.values())
        self._round = _Round(self._out.now, set(), plan)
        for member in members:
            if not plan.limit[member.rank]:
                member.speed.unused()
                continue
            window = Window(
                lease=leases[member.rank],
                steps=plan.limit[member.rank],
                deadline_s=plan.deadline_s,
                pace=cohort_steps / plan.expected[member.rank],
                cohort=self._roster.cohort,
            )
            self._out.send(member.link, window)
            member.arrival, member.in_window = None, True
            self._round.pending.add(member)
        return True

    def inherit(self) -> None:
        """Take over whatever windows were dealt on the present commit, and bring them in."""
        self._ledger = self._new_ledger()
        pending = {member for member in self._roster.current() if member.in_window}
        self._round = _Round(self._out.now, pending, clean=False)
        self.close()

    def expect(self, member: Member) -> None:
        """Count on the window of a member that is back after losing its link."""
        if self._round:
            self._round.pending.add(member)
            self._out.send(member.link, Close())

    def is_within_a_step(self, since: float) -> bool:
        """Whether a worker that was told to close at `since` may still be in that step."""
        pending = self._round.pending if self._round else ()
        return any(self._out.now < since + 2 * (m.speed.step_s or 0.0) for m in pending)

    def go_on_without_the_rest(self) -> bool:
        """Stop waiting for windows that are still out. False if nobody is here to go on."""
        round_ = self._round
        if round_ is None or not round_.pending or not self._roster.ready():
            return False
        round_.set_aside += sorted(round_.pending, key=lambda member: member.rank)
        round_.closing = False
        self.close()
        round_.pending.clear()
        round_.clean = False
        return True

    def drop(self) -> None:
        self._round = None

    def close(self) -> None:
        """Have every worker end its window now."""
        if self._round and not self._round.closing:
            self._round.closing = True
            for member in self._roster:
                if member in self._round.pending:
                    self._out.send(member.link, Close())

    def reported(self, member: Member, work: Work) -> None:
        round_ = self._round
        on_time = round_ is not None and member in round_.pending
        steps = spans.pieces(work.trained, self._job.recipe.grain)
        # One late window is a hiccup. Two in a row are the worker's speed.
        if work.step_s is not None and (on_time or member.speed.late_streak > 1):
            member.speed.measured(steps, work.step_s, warm=work.warm)
        if round_ is None or not on_time:
            return
        member.speed.late_streak = 0
        round_.pending.remove(member)
        round_.first_report_at = round_.first_report_at or self._out.now
        if work.non_finite is None and self._would_idle(round_, member):
            self.close()

    def lost(self, member: Member) -> None:
        if self._round:
            self._round.pending.discard(member)
            self._round.clean = False

    def advance(self) -> bool:
        """Reduce and commit the open round if it is time to. True if anything was done."""
        round_ = self._round
        assert round_ is not None
        if round_.pending and not self._set_late_workers_aside(round_):
            return False
        members = self._roster.ready()
        if not members:
            return False
        reports = {m: m.arrival.work for m in members if m.arrival and m.arrival.work}
        good = {m: work for m, work in reports.items() if work.trained and not work.non_finite}
        if not good:
            self._commit(members, reports, good, "restore")
        elif len(members) == 1:
            self._commit(members, reports, good, "adopt")
        else:
            self._reduce(members, reports, good)
        return True

    def _new_ledger(self) -> Ledger:
        recipe = self._job.recipe
        return Ledger(recipe.data.size, recipe.grain, self._journal.progress.trained)

    def _early_exit(self) -> tuple[bool, bool]:
        """Whether any script has left the batch loop, and whether any has asked to stop."""
        arrivals = [member.arrival for member in self._roster if member.arrival]
        epoch = self._journal.progress.epoch
        return any(a.left_epoch == epoch for a in arrivals), any(a.stop for a in arrivals)

    def _would_idle(self, round_: _Round, member: Member) -> bool:
        """Whether `member` is back so early that dealing again beats having it wait."""
        if round_.plan is None or self._job.settings.lockstep:
            return False
        if round_.plan.expected_s is None:
            return True
        early_s = round_.opened_at + round_.plan.expected_s - self._out.now
        return early_s > 0.15 * round_.plan.expected_s + (member.speed.step_s or 0.0)

    def _set_late_workers_aside(self, round_: _Round) -> bool:
        if self._job.settings.lockstep:
            return False
        since = round_.first_report_at
        if round_.plan and round_.plan.expected_s is not None:
            since = round_.opened_at + round_.plan.expected_s
        elif round_.plan is None:
            since = since or round_.opened_at
        if since is None:
            return False
        patience_s = max(MIN_PATIENCE_S, _WINDOWS_OF_PATIENCE * (since - round_.opened_at))
        waited_s = self._out.now - since
        # Patience doubles for a worker that was late before, so that it gets through in the end.
        if any(waited_s < patience_s * 2**member.speed.late_streak for member in round_.pending):
            return False
        return self.go_on_without_the_rest()

    def _reduce(
        self, members: Sequence[Member], reports: Mapping[Member, Work], good: Mapping[Member, Work]
    ) -> None:
        samples = {member: spans.size(work.trained) for member, work in good.items()}
        total = sum(samples.values())
        weights = {member: count / total for member, count in samples.items()}
        momentum = 0.0
        if self._job.settings.outer == "momentum":
            momentum = min(MAX_MOMENTUM, 1 - sum(weight**2 for weight in weights.values()))
        lightest_first = sorted(good, key=samples.__getitem__)
        changed = {index: m.rank for m in lightest_first for index in good[m].changed}

        def command(member: Member, exchange: int, group: Group) -> Reduce:
            weight = weights.get(member, 0.0)
            return Reduce(
                exchange=exchange, group=group, weight=weight, momentum=momentum, changed=changed
            )

        self._exchanges.start(
            members, command, lambda id_: self._commit(members, reports, good, "apply", id_)
        )

    def _commit(
        self,
        members: Sequence[Member],
        reports: Mapping[Member, Work],
        good: Mapping[Member, Work],
        action: Action,
        exchange: int | None = None,
    ) -> None:
        round_, self._round = self._round, None
        assert round_ is not None
        self._ledger.commit({member.rank: work.trained for member, work in good.items()})
        record, first_step = self._measure(round_, reports, good), self._journal.progress.step
        rejected = {m: work.non_finite for m, work in reports.items() if work.non_finite}
        self._journal.commit(self._next_progress(good), members, action, exchange)
        if reports:
            progress = self._journal.progress
            steps = progress.step - first_step
            self._out.emit(replace(record, round=progress.round, step=progress.step, steps=steps))
            self._reject(rejected, healthy=any(m.current and m not in rejected for m in members))
        for member in round_.set_aside:
            if not member.current and self._roster.with_rank(member.rank) is member:
                member.speed.late_streak += 1
                text = f"{member} is late, so the others go on and its window is dealt again"
                self._out.emit(records.Note(text))
        self._saves.after_commit()

    def _next_progress(self, good: Mapping[Member, Work]) -> Progress:
        before, grain = self._journal.progress, self._job.recipe.grain
        progress = replace(
            before,
            trained=self._ledger.trained,
            step=before.step + sum(spans.pieces(work.trained, grain) for work in good.values()),
            sums=add_sums(before.sums, *(work.sums for work in good.values())),
            window_s=self._tuner.window_s or before.window_s,
        )
        left, stop = self._early_exit()
        unfinished = self._ledger.steps_left > 0
        if unfinished and not (left or stop):
            return progress
        self._journal.history = (*self._journal.history[: progress.epoch], rolled_up(progress.sums))
        return replace(progress, stage="closing", stopped=stop, cut=stop and unfinished)

    def _measure(
        self, round_: _Round, reports: Mapping[Member, Work], good: Mapping[Member, Work]
    ) -> records.Round:
        """Let the tuner learn from the round, and describe it."""
        duration_s = self._out.now - round_.opened_at
        drift = max((w.drift for w in reports.values() if w.drift is not None), default=None)
        sync_s = reason = None
        if round_.clean and good:
            longest_s = max(work.busy_s for work in reports.values())
            sync_s = max(0.0, duration_s - longest_s)
            reason = self._tune(round_, good, sync_s, drift)
        return records.Round(
            round=0,
            step=0,
            epoch=self._journal.progress.epoch,
            trained=spans.size(self._ledger.trained),
            duration_s=duration_s,
            shares=tuple(_share(m.rank, work, counts=m in good) for m, work in reports.items()),
            metrics=rolled_up(add_sums(*(work.sums for work in good.values()))),
            sync_s=sync_s,
            drift=drift,
            window_s=self._tuner.window_s,
            reason=reason,
        )

    def _tune(
        self, round_: _Round, good: Mapping[Member, Work], sync_s: float, drift: float | None
    ) -> str | None:
        step_s = {m: m.speed.step_s for m in good if m.speed.warm and m.speed.step_s}
        settings = self._job.settings
        calibrating = not settings.lockstep and round_.plan and round_.plan.expected_s is None
        if settings.policy == "sync" or calibrating or len(step_s) < len(good):
            return None
        anchor_s = max(step_s.values())
        waiting_s = 0.0
        if not settings.lockstep:
            # Steps do not end together. That costs up to one step a round, which a longer window
            # spreads thinner. Any wait beyond it would only grow with the window.
            longest_s = max(work.busy_s for work in good.values())
            lost_steps = sum((longest_s - good[m].busy_s) / s for m, s in step_s.items())
            waiting_s = min(anchor_s, lost_steps / sum(1 / s for s in step_s.values()))
        reason = self._tuner.observe(cost_s=sync_s + waiting_s, anchor_s=anchor_s, drift=drift)
        if self._tuner.drift_is_alarming:
            self._out.alert(
                "drift",
                f"the workers' models keep drifting apart ({drift:.3f} of their size); lower the "
                "learning rate, or raise overhead_target for shorter windows",
            )
        return reason

    def _reject(self, rejected: Mapping[Member, str], *, healthy: bool) -> None:
        self._rejections.append(bool(rejected))
        for member, tensor in rejected.items():
            text = f"{member} made {tensor} NaN or infinite"
            self._out.alert("rejected", f"{text}; its window is dealt again", member.rank)
            # Out of date, it is sent a healthy peer's optimizer state.
            member.current = member.current and not healthy
            if sum(self._rejections) > _REJECTIONS_ALLOWED:
                self.verdict = (
                    f"{text}, and {sum(self._rejections)} of the last {len(self._rejections)} "
                    "rounds had such numbers; check the learning rate and the data"
                )


def _share(rank: int, work: Work, *, counts: bool) -> records.Share:
    if not counts:
        return records.Share(rank, 0, work.busy_s, work.data_s)
    sums = dict(itertools.islice(work.sums.items(), records.METRICS_IN_A_SHARE))
    return records.Share(rank, spans.size(work.trained), work.busy_s, work.data_s, sums)
