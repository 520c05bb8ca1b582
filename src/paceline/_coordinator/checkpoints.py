"""When a checkpoint is written, and by whom."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._protocol.messages import CheckpointWritten, Save, Saved, SaveReason
from paceline._protocol.records import Checkpoint
from paceline._protocol.settings import Settings

_RETRY_S = 60.0  # After every worker has failed to write.


@dataclass(frozen=True)
class _Request:
    id: int
    writer: Member
    reason: SaveReason


class Checkpoints:
    def __init__(self, out: Outbox, roster: Roster, settings: Settings) -> None:
        self._out = out
        self._roster = roster
        self._settings = settings
        self._wanted: SaveReason | None = None
        self._request: _Request | None = None  # The newest: it makes older ones moot.
        self._silent_since = 0.0  # Since when its writer has owed an answer to any request.
        self._failed: set[Member] = set()  # Not to be asked for now.
        self._suspects: set[Member] = set()  # To be asked last, until they succeed.
        self._asked_at = out.now

    @property
    def busy(self) -> bool:
        return self._request is not None

    @property
    def wanted(self) -> SaveReason | None:
        overdue = self._out.now > self._asked_at + self._settings.checkpoint_interval
        return self._wanted or ("interval" if overdue and not self.busy else None)

    @property
    def worth_a_commit(self) -> bool:
        """Whether a timed checkpoint is due, and would be written if the round ended now."""
        if self.wanted != "interval" or self._roster.primary_behind:
            return False
        return self._may_retry or not self._failed.issuperset(self._roster.current())

    def want(self, reason: SaveReason) -> None:
        self._wanted = reason

    def forgive(self) -> None:
        """Let those whose write failed try again."""
        self._failed.clear()

    def after_commit(self) -> None:
        """The primary's `state` belongs in a checkpoint, so the writer must have it."""
        if self.wanted and not self._roster.primary_behind:
            ready = self._roster.ready()
            if self._may_retry and self._failed.issuperset(ready):
                self.forgive()
            self.ask_one_of([member for member in ready if not member.needs_state])

    def ask_one_of(self, candidates: Sequence[Member]) -> None:
        """Ask for the wanted checkpoint, unless all candidates have failed to write one."""
        able = [member for member in candidates if member not in self._failed]
        reason, primary = self.wanted, self._roster.primary
        if not able or reason is None:
            return
        writer = min(able, key=lambda m: (m in self._suspects, not m.arrival, m is not primary))
        if self._request is None or self._request.writer is not writer:
            self._silent_since = self._out.now
        self._wanted, self._asked_at = None, self._out.now
        self._request = _Request(self._out.new_id(), writer, reason)
        self._out.send(writer.link, Save(self._request.id, reason, at_once=not writer.arrival))

    def answered(self, writer: Member, answer: Saved) -> None:
        if answer.error:
            self._blame(writer, f"{writer} could not write {answer.path}: {answer.error}")
        else:
            self._suspects.discard(writer)
            self._out.emit(Checkpoint(answer.round, answer.reason, answer.path, writer.rank))
            if primary := self._roster.primary:
                self._out.send(primary.link, CheckpointWritten(answer.path))
        if self._request and self._request.writer is writer:
            self._silent_since = self._out.now
            if self._request.id == answer.request:
                self._settle(self._request, saved=not answer.error)

    def lost(self, member: Member) -> None:
        self._failed.discard(member)
        self._suspects.discard(member)
        if self._request and self._request.writer is member:
            self._settle(self._request, saved=False)

    def tick(self) -> None:
        request, timeout_s = self._request, self._settings.stall_timeout
        if request and self._out.now > self._silent_since + timeout_s:
            text = f"{request.writer} has not finished a checkpoint in {timeout_s:g} s"
            self._blame(request.writer, text)
            self._settle(request, saved=False)

    @property
    def _may_retry(self) -> bool:
        return self._out.now > self._asked_at + _RETRY_S

    def _blame(self, writer: Member, text: str) -> None:
        self._failed.add(writer)
        self._suspects.add(writer)
        self._out.alert("checkpoint", text, writer.rank)

    def _settle(self, request: _Request, *, saved: bool) -> None:
        self._request = None
        if not saved:
            self._wanted = self._wanted or request.reason
