"""When a checkpoint is written, and by whom."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._protocol.messages import Save, Saved, SaveReason
from paceline._protocol.records import Checkpoint
from paceline._protocol.settings import Settings

_RETRY_S = 10.0  # After every worker has failed to write.


@dataclass(frozen=True)
class _Request:
    id: int
    writer: Member
    reason: SaveReason
    deadline: float


class Saves:
    def __init__(self, out: Outbox, roster: Roster, settings: Settings) -> None:
        self._out = out
        self._roster = roster
        self._settings = settings
        self._wanted: SaveReason | None = None
        self._request: _Request | None = None  # The newest: it makes older ones moot.
        self._failed: set[Member] = set()
        self._asked_at = out.now

    @property
    def busy(self) -> bool:
        return self._request is not None

    @property
    def wanted(self) -> SaveReason | None:
        overdue = self._out.now > self._asked_at + self._settings.checkpoint_interval
        return self._wanted or ("interval" if overdue and not self.busy else None)

    def want(self, reason: SaveReason) -> None:
        self._wanted = reason

    def forgive(self) -> None:
        """Let those whose write failed try again."""
        self._failed.clear()

    def after_commit(self) -> None:
        """The primary's `state` belongs in a checkpoint, so none is taken while it is behind."""
        if self.wanted and not self._roster.primary_behind:
            ready = self._roster.ready()
            if self._failed.issuperset(ready) and self._out.now > self._asked_at + _RETRY_S:
                self.forgive()
            self.ask_one_of(ready)

    def ask_one_of(self, candidates: Sequence[Member]) -> bool:
        """Ask for the wanted checkpoint. False if all candidates have failed to write one."""
        able = [member for member in candidates if member not in self._failed]
        reason = self.wanted
        if not able or reason is None:
            return False
        writer = min(able, key=lambda m: (m.arrival is None, m is not self._roster.primary))
        self._wanted, self._asked_at = None, self._out.now
        deadline = self._out.now + self._settings.stall_timeout
        self._request = _Request(self._out.new_id(), writer, reason, deadline)
        self._out.send(writer.link, Save(self._request.id, reason, at_once=not writer.arrival))
        return True

    def answered(self, writer: Member, answer: Saved) -> None:
        if answer.error:
            self._blame(writer, f"{writer} could not write {answer.path}: {answer.error}")
        else:
            self._out.emit(Checkpoint(answer.round, answer.reason, answer.path, writer.rank))
        if self._request and self._request.id == answer.request:
            self._settle(self._request, saved=not answer.error)

    def lost(self, member: Member) -> None:
        self._failed.discard(member)
        if self._request and self._request.writer is member:
            self._settle(self._request, saved=False)

    def tick(self) -> None:
        request = self._request
        if request and self._out.now > request.deadline:
            timeout_s = self._settings.stall_timeout
            text = f"{request.writer} has not finished a checkpoint in {timeout_s:g} s"
            self._blame(request.writer, text)
            self._settle(request, saved=False)

    def _blame(self, writer: Member, text: str) -> None:
        self._failed.add(writer)
        self._out.alert("checkpoint", text, writer.rank)

    def _settle(self, request: _Request, *, saved: bool) -> None:
        self._request = None
        if not saved:
            self._wanted = self._wanted or request.reason
