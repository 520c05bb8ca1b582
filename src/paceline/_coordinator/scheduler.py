"""What the cohort does next. This is the order of business for the whole run."""

from paceline._coordinator.barriers import Barriers, changes_of
from paceline._coordinator.checkpoints import Checkpoints
from paceline._coordinator.commits.catch_up import CatchUp
from paceline._coordinator.commits.exchanges import Exchanges
from paceline._coordinator.commits.log import CommitLog
from paceline._coordinator.ending import Ending
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.policies.windows.rounds import Rounds
from paceline._coordinator.roster import Member, Roster
from paceline._protocol.errors import FAILED_STATUS
from paceline._protocol.job import Job
from paceline._protocol.messages import Arrival, Proceed
from paceline._protocol.progress import OVER
from paceline._protocol.records import Ended


class Scheduler:
    """`step` looks only at what the members hold and wait for, never at how that came about. So
    one path serves the start, a resume, a regroup after a death and a new coordinator."""

    def __init__(self, out: Outbox, job: Job, roster: Roster) -> None:
        self.journal = CommitLog(out, roster)
        self.exchanges = Exchanges(out, job.settings)
        self.saves = Checkpoints(out, roster, job.settings)
        self.rounds = Rounds(out, job, roster, self.journal, self.exchanges, self.saves)
        self._gates = Barriers(out, job, roster, self.journal, self.saves)
        self._catch_up = CatchUp(roster, self.journal, self.exchanges, self.saves)
        self._out = out
        self._roster = roster
        self._ending: Ending | None = None

    @property
    def ending(self) -> bool:
        return self._ending is not None

    @property
    def ended(self) -> Ended | None:
        return self._ending.verdict if self._ending else None

    @property
    def at_rest(self) -> bool:
        """No work is under way that a departure would lose."""
        return not (self.rounds.open or self.exchanges.running)

    def halt(self, status: int, reason: str) -> None:
        """Commit what can be, save, and end the run. The first reason stands."""
        self._reconsider_completion()
        if self._ending is None:
            self._ending = Ending(
                status=status,
                reason=reason,
                since=self._out.now,
                out=self._out,
                roster=self._roster,
                journal=self.journal,
                exchanges=self.exchanges,
                rounds=self.rounds,
                gates=self._gates,
                saves=self.saves,
            )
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

    def rejoined(self, member: Member, arrival: Arrival | None) -> None:
        """A worker whose link broke loses nothing, if it is back before the next commit."""
        if self.journal.is_held_by(member) and self._roster.any_current():
            member.current = True
            if member.in_window:
                self.rounds.expect(member)
            if arrival and arrival == arrival.settled() and member is not self._roster.primary:
                member.needs_state = True  # Another may have become primary meanwhile.

    def lost(self, member: Member) -> None:
        self.exchanges.lost(member)
        self.rounds.lost(member)
        self.saves.lost(member)

    def tick(self) -> None:
        self.exchanges.tick()
        self.saves.tick()
        if self.saves.worth_a_commit:
            self.rounds.close()
        if self._ending:
            self._ending.tick()

    def step(self) -> bool:
        """Do the next thing. False if there is nothing to do but wait."""
        if self.ended or self.exchanges.running:
            return False
        self._reconsider_completion()
        self.rounds.bench.review(all_are_needed=self.journal.progress.stage == "done")
        if self.exchanges.verdict:
            self.rounds.drop()
        if verdict := self.exchanges.verdict or self.rounds.verdict:
            self.halt(FAILED_STATUS, verdict)
        if not self._roster.any_current() and self._recover():
            return True
        if self._ending:
            return self._ending.advance()
        if not self._roster.any_current():
            return False
        if self.rounds.open:
            return self.rounds.advance()
        self._gates.report_epoch()
        return self._gates.take_late_edits() or self._catch_up.advance() or self._go_on()

    def _recover(self) -> bool:
        """No member holds the committed model, so the newest that any does hold takes its place."""
        self.rounds.drop()
        held = {m: m.progress for m in self._roster if m.progress}
        if not held:
            return False
        favourite = self._roster.favourite
        source = max(
            held, key=lambda m: (held[m].commit, held[m].round, m.rank == favourite, m.speed.hint)
        )
        progress, roster = held[source], self._roster
        self.journal.rewind_to(source)
        roster.ranks = max(roster.ranks, progress.ranks)
        if progress.commit == 0:
            self.journal.commit(progress, [source], "restore")
            return True
        roster.primary_rank = progress.primary
        for member in roster:
            if member.prepared == progress.commit:
                self.journal.tell(member, "apply")
        if progress.stage == "training":
            self.rounds.inherit()
        return True

    def _release(self, member: Member) -> bool:
        """Let a member go on with its script, if the cohort has got to where it waits."""
        progress, arrival = self.journal.progress, member.arrival
        if arrival is None or arrival.awaits > progress.place:
            return False
        if not self._catch_up.can_wait(member):
            wants_window = arrival.awaits == progress.place and progress.stage == "training"
            # What follows an epoch cannot be undone, so it waits until no rewind can come.
            too_soon = self._roster.primary_behind and progress.stage in ("closing", "done")
            if wants_window or too_soon or member.needs_state or not member.current:
                return False
        if self._roster.primary is None:
            if not self._roster.any_current():
                return False
            self._roster.elect(self._roster.current())
        epoch = None if progress.stage == "done" else progress.epoch
        self._out.send(member.link, Proceed(epoch, self._roster.cohort))
        member.arrival = None
        return True

    def _go_on(self) -> bool:
        stage, place = self.journal.progress.stage, self.journal.progress.place
        # In training, those who wait for this very place want a window, and are most of all.
        due = [
            m
            for m in self._roster
            if m.arrival and m.arrival.awaits < place + (stage != "training")
        ]
        if [member for member in due if self._release(member)]:
            return True
        if stage == "training":
            return self.rounds.deal() or self._halt_if_all_are_past_the_epoch()
        if self._roster.primary_behind and stage != "opening":
            return False
        if stage != "done":
            return self._gates.advance()
        if not self._all_at_the_end():
            return False
        if any(map(changes_of, self._roster)):
            self._gates.go_through(self._roster.ready())
        else:
            self.halt(0, "training completed")
        return True

    def _halt_if_all_are_past_the_epoch(self) -> bool:
        """After a rewind, a script cannot go back to an epoch that it has left."""
        if len(self._roster.ready()) < len(self._roster):
            return False
        self.halt(FAILED_STATUS, "the run went back to an epoch that all its workers have left")
        return True

    def _reconsider_completion(self) -> None:
        if self._ending and self._ending.status == 0 and not self._all_at_the_end():
            self._ending = None  # A worker came or went during the last checkpoint.

    def _all_at_the_end(self) -> bool:
        """Whether every worker that ever had a model waits with the final one."""
        members = [member for member in self._roster if member.progress]
        return bool(members) and all(
            m.current and not m.needs_state and m.arrival and m.arrival.awaits == OVER
            for m in members
        )
