"""What the cohort does next. This is the order of business for the whole run."""

from dataclasses import dataclass

from msgspec.structs import replace

from paceline._coordinator.exchanges import Exchanges
from paceline._coordinator.gates import Gates, has_edited, interlude_of
from paceline._coordinator.journal import Journal
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._coordinator.rounds import Rounds
from paceline._coordinator.saves import Saves
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS
from paceline._protocol.job import Job
from paceline._protocol.messages import Arrival, Group, Proceed, SaveReason, Transfer
from paceline._protocol.progress import OVER, opening
from paceline._protocol.records import Ended

# How long a halt waits for scripts to reach a commit, before it saves the last one.
HALT_PATIENCE_S = 5.0


@dataclass
class _Ending:
    record: Ended
    since: float
    saving: bool = False

    def patient(self, now: float) -> bool:
        return now < self.since + HALT_PATIENCE_S

    @property
    def save_reason(self) -> SaveReason:
        if self.record.status == 0:
            return "final"
        return "failure" if self.record.status in (FAILED_STATUS, USAGE_STATUS) else "interrupt"


class Course:
    """`step` looks only at what the members hold and wait for, never at how that came about. So
    one path serves the start, a resume, a regroup after a death and a new coordinator."""

    def __init__(self, out: Outbox, job: Job, roster: Roster) -> None:
        self.ended: Ended | None = None
        self.journal = Journal(out, roster)
        self.exchanges = Exchanges(out, job.settings)
        self.saves = Saves(out, roster, job.settings)
        self.rounds = Rounds(out, job, roster, self.journal, self.exchanges, self.saves)
        self._gates = Gates(out, job, roster, self.journal, self.saves)
        self._out = out
        self._roster = roster
        self._ending: _Ending | None = None

    @property
    def ending(self) -> bool:
        return self._ending is not None

    @property
    def at_rest(self) -> bool:
        """No work is under way that a departure would lose."""
        return not (self.rounds.open or self.exchanges.running)

    def halt(self, status: int, reason: str) -> None:
        """Commit what can be, save, and end the run. The first reason stands."""
        self._reconsider_completion()
        if self._ending is None:
            self._ending = _Ending(Ended(status, reason), self._out.now)
            self.rounds.close()

    def arrived(self, member: Member, arrival: Arrival) -> None:
        member.arrival, member.in_window, member.evaluating = arrival, False, False
        self._gates.note_metrics(member)
        if arrival.save:
            self.saves.want("request")
        if arrival.work:
            self.rounds.reported(member, arrival.work)
        if not self.rounds.open:
            return
        if not self.exchanges.running and not self.ending and self._release(member):
            return
        has_news = arrival.stop or arrival.save or arrival.left_epoch is not None
        if has_news or member.leaving or arrival.work is None or not member.current:
            self.rounds.close()

    def rejoined(self, member: Member) -> None:
        """A worker whose link broke loses nothing, if it is back before the next commit."""
        if self.journal.is_held_by(member) and self._roster.any_current():
            member.current = True
            if member.in_window:
                self.rounds.expect(member)

    def lost(self, member: Member) -> None:
        self.exchanges.lost(member)
        self.rounds.lost(member)
        self.saves.lost(member)

    def tick(self) -> None:
        self.exchanges.tick()
        self.saves.tick()
        if self.saves.worth_a_commit:
            self.rounds.close()
        if self._ending and not self._ending.patient(self._out.now) and self.exchanges.lagging:
            self.exchanges.abandon()
            self.rounds.drop()

    def step(self) -> bool:
        """Do the next thing. False if there is nothing to do but wait."""
        if self.ended or self.exchanges.running:
            return False
        self._reconsider_completion()
        if self.exchanges.verdict:
            self.rounds.drop()
        if verdict := self.exchanges.verdict or self.rounds.verdict:
            self.halt(FAILED_STATUS, verdict)
        if not self._roster.any_current() and self._recover():
            return True
        if self._ending:
            return self._wind_down(self._ending)
        if not self._roster.any_current():
            return False
        if self.rounds.open:
            return self.rounds.advance()
        self._gates.report_epoch()
        return self._gates.take_late_edits() or self._catch_up() or self._go_on()

    def _recover(self) -> bool:
        """No member holds the committed model, so the newest that any does hold takes its place."""
        self.rounds.drop()
        held = {m: m.progress for m in self._roster if m.progress}
        if not held:
            return False
        source = max(held, key=lambda m: (held[m].commit, held[m].round, m.speed.hint))
        progress, roster = held[source], self._roster
        self.journal.rewind_to(source)
        roster.ranks = max(roster.ranks, progress.ranks)
        if progress.commit == 0:
            self.journal.commit(progress, [source], "restore")
            return True
        roster.primary_rank = progress.primary
        for member in roster:
            if member.staged == progress.commit:
                self.journal.tell(member, "apply")
        if progress.stage == "training":
            self.rounds.inherit()
        return True

    def _catch_up(self) -> bool:
        """Send the committed model, or the primary's `state`, to waiting members that lack it."""
        roster = self._roster
        behind = [
            member
            for member in roster
            if member.arrival
            and (member.needs_state or not member.current)
            and not self._may_open_epoch_as_it_is(member)
        ]
        sources = [member for member in roster.ready() if member not in behind]
        if not behind or not roster.ready():
            return False
        if not sources:
            # The primary is gone, and its `state` with it. Any other copy is as good as the next.
            roster.ready()[0].needs_state = False
            return True
        source = roster.primary if roster.primary in sources else sources[0]
        assert source is not None
        keeps_state = roster.primary if roster.primary_behind else None

        def command(member: Member, exchange: int, group: Group) -> Transfer:
            receivers = behind if member is source else [member]
            return Transfer(
                exchange=exchange,
                group=group,
                source=self.exchanges.members.index(source),
                model=any(not receiver.current for receiver in receivers),
                state=any(receiver is not keeps_state for receiver in receivers),
            )

        def finish(_: int) -> None:
            for member in behind:
                member.needs_state = False
                self.journal.tell(member, "apply")
            if self.saves.wanted == "epoch":
                self.saves.after_commit()

        self.exchanges.start([source, *behind], command, finish)
        return True

    def _may_open_epoch_as_it_is(self, member: Member) -> bool:
        """Whether a member that missed only this epoch's gates can run the top of the script's
        loop first. That code expects the model which the member still holds."""
        if member.current or member.arrival is None or member.progress is None:
            return False
        progress, missed = self.journal.progress, member.missed_gate
        if member is self._roster.primary:
            missed = self._roster.primary_behind and not has_edited(member)
        return (
            missed
            and progress.stage != "done"
            and member.arrival.awaits == member.progress.place + 1 == opening(progress.epoch)
        )

    def _release(self, member: Member) -> bool:
        """Let a member go on with its script, if the cohort has got to where it waits."""
        progress, arrival = self.journal.progress, member.arrival
        if arrival is None or arrival.awaits > progress.place:
            return False
        if not self._may_open_epoch_as_it_is(member):
            wants_window = arrival.awaits == progress.place and progress.stage == "training"
            # What follows an epoch cannot be undone, so it waits until no rewind can come.
            too_soon = self._roster.primary_behind and progress.stage in ("closing", "done")
            if wants_window or too_soon or member.needs_state or not member.current:
                return False
        if self._roster.primary is None:
            self._roster.elect(self._roster.current())
        epoch = None if progress.stage == "done" else progress.epoch
        self._out.send(member.link, Proceed(epoch, self._roster.cohort))
        member.arrival = None
        return True

    def _go_on(self) -> bool:
        if [member for member in self._roster if self._release(member)]:
            return True
        stage = self.journal.progress.stage
        if stage == "training":
            return self.rounds.deal() or self._halt_if_all_are_past_the_epoch()
        if self._roster.primary_behind and stage != "opening":
            return False
        if stage != "done":
            return self._gates.advance()
        if not self._all_at_the_end():
            return False
        if any(map(interlude_of, self._roster)):
            self._gates.go_through(self._roster.ready())
        else:
            self.halt(0, "training completed")
        return True

    def _halt_if_all_are_past_the_epoch(self) -> bool:
        """After a rewind, a script cannot go back to an epoch that it has left."""
        if len(self._roster.ready()) < len(self._roster):
            return False
        self.halt(
            FAILED_STATUS, "the run went back to an epoch that all remaining workers have left"
        )
        return True

    def _reconsider_completion(self) -> None:
        if self._ending and self._ending.record.status == 0 and not self._all_at_the_end():
            self._ending = None  # A worker came or went during the last checkpoint.

    def _all_at_the_end(self) -> bool:
        """Whether every worker that ever had a model waits with the final one."""
        members = [member for member in self._roster if member.progress]
        return bool(members) and all(
            m.current and not m.needs_state and m.arrival and m.arrival.awaits == OVER
            for m in members
        )

    def _wind_down(self, ending: _Ending) -> bool:
        roster, stage = self._roster, self.journal.progress.stage
        patient = ending.patient(self._out.now)
        if roster.primary and roster.primary_behind and not ending.saving:
            # A later checkpoint would skip what the primary has yet to finish between epochs.
            self.rounds.drop()
            self._gates.rewind_to(roster.primary)
            return True
        able = [member for member in roster.current() if not member.crashed]
        if self.rounds.open:
            if self.rounds.advance():
                return True
            if able and (patient or self.rounds.is_within_a_step(ending.since)):
                return False
            if self.rounds.go_on_without_the_rest():
                return True
            self.rounds.drop()
        if not ending.saving:
            primary = roster.primary
            if stage != "training" and primary in able:
                if interlude_of(primary):
                    self._gates.go_through(roster.ready())
                elif primary.arrival is None and patient:
                    return False
            ending.saving = True
            self.saves.forgive()
            self.saves.want(ending.save_reason)
        if self.saves.wanted == ending.save_reason and self.journal.progress.epoch >= 0:
            self.saves.ask_one_of(roster.current())
        if self.saves.busy:
            return False
        self._gates.report_epoch(now_or_never=True)
        self.ended = ending.record
        if self.ended.status == 0:
            if roster.primary not in roster.current():
                roster.elect(roster.current())
            finishers = tuple(member.worker for member in roster.current())
            self.ended = replace(self.ended, finishers=finishers, primary=roster.primary_rank)
        return True
