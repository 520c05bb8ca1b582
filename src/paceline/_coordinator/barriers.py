"""Between epochs: the cohort moves from one place in the script to the next."""

from collections.abc import Sequence

from msgspec.structs import replace

from paceline._coordinator.checkpoints import Checkpoints
from paceline._coordinator.commits.log import CommitLog
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._protocol import records, run_length
from paceline._protocol.job import Job
from paceline._protocol.messages import ScriptChanges
from paceline._protocol.progress import Progress

PATIENCE_S = 2.0


def changes_of(member: Member | None) -> ScriptChanges | None:
    return member.arrival.changes if member and member.arrival else None


def has_edited(member: Member | None) -> bool:
    changes = changes_of(member)
    return changes is not None and changes.edited


class Barriers:
    """A gate opens when all have arrived, or when those who have run out of patience.

    They may go on without the primary, betting that it edits nothing. If it comes back with
    edits after all, the run is rewound to the commit that it holds.
    """

    def __init__(
        self, out: Outbox, job: Job, roster: Roster, journal: CommitLog, saves: Checkpoints
    ) -> None:
        self._out = out
        self._job = job
        self._roster = roster
        self._journal = journal
        self._saves = saves
        self._first_arrival: tuple[int, float] | None = None  # The commit, and the time.
        self._unreported: Progress | None = None  # A closed epoch that the primary may add to.

    def advance(self) -> bool:
        """Pass the gate if it is time to. True if it was passed."""
        here = self._roster.ready()
        if not here:
            return False
        if len(here) < len(self._roster.current()) and not self._can_go_without_the_rest(here):
            return False
        self.go_through(here)
        return True

    def go_through(self, here: Sequence[Member]) -> None:
        before, primary = self._journal.progress, self._roster.primary
        if primary is None or not (primary.current or self._roster.primary_behind):
            self._roster.elect(here)
            primary = self._roster.primary
        if primary in here and (theirs := changes_of(primary)):
            for member in here:
                ours = changes_of(member)
                member.needs_state = ours is None or ours.state_digest != theirs.state_digest
        progress = self._next_progress()
        epoch_s = self._journal.epoch_s
        if primary and primary in here and has_edited(primary):
            self._journal.commit(progress, [primary], "adopt")
        else:
            for member in self._roster.current():
                member.missed_gate = member not in here
            self._journal.commit(progress, here, "restore")
        if before.stage == "closing" and before.epoch >= 0:
            self._unreported = replace(before, epoch_s=epoch_s)
            self._saves.want("epoch")
        self.report_epoch()
        self._saves.after_commit()

    def take_late_edits(self) -> bool:
        """Rewind to the primary, if it is back with edits from a gate that opened without it."""
        primary = self._roster.primary
        if primary is None or not self._roster.primary_behind or not has_edited(primary):
            return False
        self._out.emit(
            records.Note(
                f"{primary}, the primary, edited the model between epochs while the others went "
                "on; their work since then is dealt again"
            )
        )
        self.rewind_to(primary)
        return True

    def rewind_to(self, primary: Member) -> None:
        self._unreported = None
        self._journal.rewind_to(primary)
        self.note_metrics(primary)
        for member in self._roster:
            # It left an epoch that is now to be done again, and must not end that one too.
            if member.arrival and member is not primary:
                member.arrival = replace(member.arrival, left_epoch=None)

    def note_metrics(self, member: Member) -> None:
        """Add what a script measured after an epoch to the history. The primary's values win."""
        changes = changes_of(member)
        if changes and member.progress:
            wins = member is self._roster.primary
            self._journal.amend_history(member.progress.epoch, changes.metrics, overwrite=wins)

    def report_epoch(self, *, now_or_never: bool = False) -> None:
        closed, history = self._unreported, self._journal.history
        if closed is None or (self._roster.primary_behind and not now_or_never):
            return
        self._unreported = None
        if closed.epoch < len(history):
            record = records.Epoch(
                epoch=closed.epoch,
                duration_s=closed.epoch_s,
                metrics=history[closed.epoch],
                samples=closed.used_in_epoch,
                skipped=run_length.skipped(self._job, closed),
                resources=self._roster.usage.take(),
            )
            self._out.emit(record)

    def _can_go_without_the_rest(self, here: Sequence[Member]) -> bool:
        commit = self._journal.progress.commit
        if self._first_arrival is None or self._first_arrival[0] != commit:
            self._first_arrival = (commit, self._out.now)
        if self._job.settings.lockstep or self._out.now < self._first_arrival[1] + PATIENCE_S:
            return False
        if self._next_progress().stage == "done":
            return False
        # All run one script, so an edit here means an edit there, and a lost bet.
        needs_primary = self._job.scheduler_metric is not None or any(map(has_edited, here))
        return not needs_primary or self._roster.primary in here

    def _next_progress(self) -> Progress:
        progress = self._journal.progress
        stop = progress.stopped or any(m.arrival.stop for m in self._roster if m.arrival)
        if progress.stage == "done":
            return progress
        if progress.stage == "opening" and stop:
            return replace(progress, stage="done", stopped=True, cut=True)
        if progress.stage == "opening":
            return replace(progress, stage="training")
        if stop or not run_length.has_another_epoch(self._job, progress):
            return replace(progress, stage="done", stopped=stop)
        return progress.next_epoch()
