"""The one way that a run ends: commit what can be committed, save, and give the verdict."""

from dataclasses import dataclass, field

from paceline._coordinator.barriers import Barriers, changes_of
from paceline._coordinator.checkpoints import Checkpoints
from paceline._coordinator.commits.exchanges import Exchanges
from paceline._coordinator.commits.log import CommitLog
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.policies.windows.rounds import Rounds
from paceline._coordinator.roster import Member, Roster
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS
from paceline._protocol.messages import SaveReason
from paceline._protocol.records import Ended

# How long scripts have to reach a commit, before the last one is saved.
PATIENCE_S = 5.0


@dataclass(kw_only=True)
class Ending:
    status: int
    reason: str
    since: float
    out: Outbox
    roster: Roster
    journal: CommitLog
    exchanges: Exchanges
    rounds: Rounds
    gates: Barriers
    saves: Checkpoints
    verdict: Ended | None = field(default=None, init=False)
    _saving: bool = field(default=False, init=False)

    def tick(self) -> None:
        """A running exchange is waited for, but not one that has stalled."""
        if not self._patient and self.exchanges.lagging:
            self.exchanges.abandon()
            self.rounds.drop()

    def advance(self) -> bool:
        """Do the next thing. False if there is nothing to do but wait."""
        primary = self.roster.primary
        if primary and self.roster.primary_behind and not self._saving:
            # A later checkpoint would skip what the primary has yet to finish between epochs.
            self.rounds.drop()
            self.gates.rewind_to(primary)
            return True
        if self.rounds.open:
            return self._finish_round()
        if not self._saving:
            return self._finish_gate(primary)
        if self.saves.wanted == self._save_reason and self.journal.progress.epoch >= 0:
            self.saves.ask_one_of(self.roster.current())
        if self.saves.busy:
            return False
        self.gates.report_epoch(now_or_never=True)
        self.verdict = self._completed() if self.status == 0 else Ended(self.status, self.reason)
        return True

    @property
    def _patient(self) -> bool:
        return self.out.now < self.since + PATIENCE_S

    @property
    def _save_reason(self) -> SaveReason:
        if self.status == 0:
            return "final"
        return "failure" if self.status in (FAILED_STATUS, USAGE_STATUS) else "interrupt"

    def _finish_round(self) -> bool:
        if self.rounds.advance():
            return True
        someone_can = any(not member.crashed for member in self.roster.current())
        if someone_can and (self._patient or self.rounds.is_within_a_step(self.since)):
            return False
        if not self.rounds.go_on_without_the_rest():
            self.rounds.drop()
        return True

    def _finish_gate(self, primary: Member | None) -> bool:
        between_epochs = self.journal.progress.stage != "training"
        if between_epochs and primary and primary.current and not primary.crashed:
            if changes_of(primary):
                self.gates.go_through(self.roster.ready())
            elif primary.arrival is None and self._patient:
                return False
        self._saving = True
        self.saves.forgive()
        self.saves.want(self._save_reason)
        return True

    def _completed(self) -> Ended:
        finishers = self.roster.current()
        if self.roster.primary not in finishers:
            self.roster.elect(finishers)
        workers = tuple(member.worker for member in finishers)
        return Ended(
            self.status,
            self.reason,
            workers,
            self.roster.primary_rank,
            self.journal.progress.commit,
        )
