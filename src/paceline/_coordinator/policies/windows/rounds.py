"""One round of training: deal windows, collect them, reduce, commit."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from paceline._coordinator.checkpoints import Checkpoints
from paceline._coordinator.commits.exchanges import Exchanges
from paceline._coordinator.commits.log import CommitLog
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.policies.windows import planners
from paceline._coordinator.policies.windows.ledger import Ledger, ShardLedger
from paceline._coordinator.policies.windows.outer import outer_step
from paceline._coordinator.policies.windows.pacer import Pacer
from paceline._coordinator.policies.windows.streams import StreamChecker
from paceline._coordinator.roster import Member, Roster
from paceline._protocol import records, run_length, spans
from paceline._protocol.job import Job
from paceline._protocol.messages import Action, EndWindow, Group, Reduce, Window, WindowReport
from paceline._protocol.progress import Progress, training
from paceline._protocol.sums import add_sums, rolled_up

MIN_PATIENCE_S = 2.0
_WINDOWS_OF_PATIENCE = 3
_REJECTIONS_ALLOWED = 4  # Among the last `_REJECTION_MEMORY` rounds.
_REJECTION_MEMORY = 20


@dataclass
class _Round:
    opened_at: float
    pending: set[Member]
    plan: planners.Plan | None = None  # None for windows that an earlier coordinator dealt.
    first_report_at: float | None = None
    closing: bool = False
    clean: bool = True  # Nothing happened that would make its timing misleading.
    late: list[Member] = field(default_factory=list)


class Rounds:
    def __init__(
        self,
        out: Outbox,
        job: Job,
        roster: Roster,
        journal: CommitLog,
        exchanges: Exchanges,
        saves: Checkpoints,
    ) -> None:
        self.verdict: str | None = None  # Set when bad numbers keep coming.
        self._out = out
        self._job = job
        self._roster = roster
        self._journal = journal
        self._exchanges = exchanges
        self._saves = saves
        self._lessons = Pacer(out, job, roster)
        self.bench = self._lessons.bench
        self._readings = StreamChecker(out)
        self._leads: planners.Steps = {}  # Those that the last exchange allowed.
        self._ledger = self._new_ledger()
        self._round: _Round | None = None
        self._rejections: deque[bool] = deque(maxlen=_REJECTION_MEMORY)

    @property
    def open(self) -> bool:
        return self._round is not None

    def waits_for_others_too(self, member: Member) -> bool:
        pending = self._round.pending if self._round else ()
        return member in pending and len(pending) > 1

    def deal(self) -> bool:
        """Open a round, if anyone waits for one. This happens at most once for each commit."""
        progress, settings = self._journal.progress, self._job.settings
        if self._ledger.trained != progress.trained or not progress.trained:
            self._ledger, self._leads = self._new_ledger(), {}
        ready = self._roster.working()
        if ready and (not self._left(progress) or any(self._early_exit())):
            self._round = _Round(self._out.now, set())  # An empty one, to end the epoch.
            return True
        members = [m for m in ready if m.arrival and m.arrival.awaits == training(progress.epoch)]
        if not members:
            return False
        self._lessons.tuner.window_s = progress.window_s
        effective_batches = {member.rank: member.effective_batch for member in members}
        if not progress.trained and settings.policy != "sync":
            self._ledger.offer_starters({m.rank: m.lookahead * m.effective_batch for m in members})
        plan = self._plan(members)
        leases = self._ledger.lease(
            plan.lease, effective_batches, in_turns=settings.policy == "sync"
        )
        cohort = self._roster.cohort
        cohort_steps = (
            sum(plan.expected[rank] * effective_batches[rank] for rank in effective_batches)
            / progress.effective_batch
        )
        self._round = _Round(self._out.now, set(), plan)
        for member in members:
            if not plan.limit[member.rank] or not leases[member.rank]:
                member.speed.unused()
                continue
            window = Window(
                lease=leases[member.rank],
                steps=plan.limit[member.rank],
                deadline_s=plan.deadline_s,
                pace=cohort_steps / plan.expected[member.rank],
                cohort=cohort,
                lead=plan.lead.get(member.rank, 0),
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
            self._out.send(member.link, EndWindow())

    def is_within_a_step(self, since: float) -> bool:
        """Whether a worker that was told to close at `since` may still be in that step."""
        pending = self._round.pending if self._round else ()
        return any(self._out.now < since + 2 * (m.speed.step_s or 0.0) for m in pending)

    def go_on_without_the_rest(self) -> bool:
        """Stop waiting for windows that are still out. False if nobody is here to go on."""
        round_ = self._round
        if round_ is None or not round_.pending or not self._roster.working():
            return False
        round_.late += sorted(round_.pending, key=lambda member: member.rank)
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
                    self._out.send(member.link, EndWindow())

    def reported(self, member: Member, work: WindowReport) -> None:
        round_ = self._round
        on_time = round_ is not None and member in round_.pending
        # One late window is a hiccup. Two in a row are the worker's speed.
        if work.step_s is not None and (on_time or member.speed.late_streak > 1):
            member.speed.measured(work.steps, work.step_s, warm=work.warm)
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
        if round_.pending and not self._give_up_on_the_late(round_):
            return False
        members = self._roster.working()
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

    def _plan(self, members: Sequence[Member]) -> planners.Plan:
        progress, settings, ledger = self._journal.progress, self._job.settings, self._ledger
        left = self._left(progress)
        # A guess at where a stream ends lets the workers finish together there too.
        left = min(left, run_length.expected_left(progress) or left)
        given = members, left, progress.window_s, settings
        if settings.policy != "async":
            return planners.plan(*given, done=progress.step)
        held = {m.rank: spans.pieces(ledger.held(m.rank), m.effective_batch) for m in members}
        leading = {rank: min(self._leads.get(rank, 0), steps) for rank, steps in held.items()}
        took_s = self._exchanges.took_s
        return planners.plan_with_leads(
            *given, done=progress.step, leading=leading, exchange_s=took_s
        )

    def _new_ledger(self) -> Ledger:
        data, progress = self._job.spec.data, self._journal.progress
        kind = ShardLedger if data.shards > 1 else Ledger
        return kind(data.extent(progress.size), progress.trained)

    def _left(self, progress: Progress) -> int:
        """Positions that this epoch may still train on."""
        allowed, left = run_length.allowance(self._job, progress), self._ledger.left
        return left if allowed is None else min(allowed, left)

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

    def _give_up_on_the_late(self, round_: _Round) -> bool:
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
        self,
        members: Sequence[Member],
        reports: Mapping[Member, WindowReport],
        good: Mapping[Member, WindowReport],
    ) -> None:
        samples = {member: spans.size(work.trained) for member, work in good.items()}
        total = sum(samples.values())
        weights = {member: count / total for member, count in samples.items()}
        step = outer_step(weights.values(), self._job.settings, done=self._journal.progress.step)
        lightest_first = sorted(good, key=samples.__getitem__)
        changed = {index: m.rank for m in lightest_first for index in good[m].changed}

        def command(member: Member, exchange: int, group: Group) -> Reduce:
            weight = weights.get(member, 0.0)
            return Reduce(exchange=exchange, group=group, weight=weight, step=step, changed=changed)

        self._exchanges.start(
            members, command, lambda id_: self._commit(members, reports, good, "apply", id_)
        )

    def _commit(
        self,
        members: Sequence[Member],
        reports: Mapping[Member, WindowReport],
        good: Mapping[Member, WindowReport],
        action: Action,
        exchange: int | None = None,
    ) -> None:
        round_, self._round = self._round, None
        assert round_ is not None
        before = self._journal.progress
        self._ledger.commit({member.rank: work.trained for member, work in good.items()})
        void = self._readings.take_in(reports, self._ledger, before.data_pass)
        self._leads = round_.plan.lead if round_.plan and action == "apply" else {}
        record = self._lessons.learn(
            members,
            reports,
            good,
            plan=round_.plan,
            clean=round_.clean,
            duration_s=self._out.now - round_.opened_at,
            exchange_s=self._exchanges.took_s if action == "apply" else 0.0,
            epoch_size=run_length.epoch_size(self._job, before),
            behind=before.step * before.effective_batch,
        )
        rejected = {m: work.non_finite for m, work in reports.items() if work.non_finite}
        self._journal.commit(self._next_progress(good, void), members, action, exchange)
        if reports:
            progress = self._journal.progress
            where = {"round": progress.round, "epoch": progress.epoch, "step": progress.step}
            steps, trained = progress.step - before.step, progress.used_in_epoch
            self._out.emit(replace(record, steps=steps, trained=trained, **where))
            self._reject(rejected, healthy=any(m.current and m not in rejected for m in members))
        for member in round_.late:
            if not member.current and self._roster.with_rank(member.rank) is member:
                member.speed.late_streak += 1
                text = f"{member} is late, so the others go on and its window is dealt again"
                self._out.emit(records.Note(text))
        self._saves.after_commit()

    def _next_progress(self, good: Mapping[Member, WindowReport], void: int) -> Progress:
        before, job = self._journal.progress, self._job
        # Each shard can end in a short step, which is a step all the same.
        positions = sum(
            work.steps * member.effective_batch
            if job.spec.data.shards
            else spans.size(work.trained)
            for member, work in good.items()
        )
        progress = replace(
            before.stepped(positions),
            trained=self._ledger.trained,
            void=before.void + void,
            sums=add_sums(before.sums, *(work.sums for work in good.values())),
            window_s=self._lessons.tuner.window_s or before.window_s,
        )
        left, stop = self._early_exit()
        if self._left(progress) and not (left or stop):
            return progress
        self._journal.history = (*self._journal.history[: progress.epoch], rolled_up(progress.sums))
        return run_length.closed(job, progress, stop=stop)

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
