"""Workers come and go: admission, loss, leaving, and the limits on how many may be lost."""

from collections.abc import Collection
from typing import Literal

from paceline._coordinator.course import Course
from paceline._coordinator.evaluations import Evaluations
from paceline._coordinator.formation import Formation
from paceline._coordinator.gates import interlude_of
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._coordinator.speed import Speed
from paceline._protocol import messages as m
from paceline._protocol import records
from paceline._protocol.errors import (
    FAILED_STATUS,
    USAGE_STATUS,
    UsageError,
    signal_name,
    signal_status,
)

Cause = Literal["lost", "silent", "stuck", "left"]

_REDIAL_S = 2.0  # Time enough for a live worker whose link broke to be back.


class Membership:
    def __init__(
        self, out: Outbox, first: m.Hello, folder: str, expected: Collection[int], launched: int
    ) -> None:
        self.roster = Roster()
        self.roster.ranks = launched
        self.course = Course(out, first.job, self.roster)
        self.evaluations = Evaluations(out, self.roster)
        self.formed = False
        self._out = out
        self._folder = folder
        self._launched = launched
        self._settings = first.job.settings
        self._formation = Formation(first, expected, launched, out.now)
        self._leavers: set[Member] = set()
        # Those who were lost with a model and are not known to be dead, with the time of the loss.
        self._may_return: dict[Member, float] = {}
        self._last_loss = "no worker holds the model"

    def admit(self, link: int, hello: m.Hello) -> None:
        worker, standing = hello.worker, hello.standing
        try:
            self._formation.check(hello, self.roster)
        except UsageError as error:
            self._refuse(link, hello, str(error))
            return
        if twin := self.roster.with_rank(worker.rank):
            self._out.hang_up(twin.link)
            self._remove(twin)
        hints = self._settings.speed_hints or ()
        typical = sum(hints) / len(hints) if hints else 1.0
        member = Member(
            worker,
            link,
            heard_at=self._out.now,
            lookahead=hello.lookahead,
            progress=standing.progress,
            history=standing.history,
            staged=standing.staged,
            needs_state=standing.needs_state,
            in_window=standing.in_window,
            speed=Speed(hint=hints[worker.rank] if worker.rank < len(hints) else typical),
        )
        self.roster.add(member)
        self._stop_expecting(worker.rank, worker.pid)
        self._formation.arrived(hello)
        self._out.send(link, m.Welcome(self._folder))
        self._out.emit(records.Entered(worker))
        if self.formed:
            self._out.alert("joined", f"{worker} joined on {worker.device}", worker.rank)
            self.course.rejoined(member)
        elif len(self.roster) == 1 and standing.folder is None:
            for text in hello.damage:
                self._out.emit(records.Alert("checkpoint", text))
            for text in hello.notes:
                self._out.emit(records.Note(text))
        if standing.arrival:
            self.course.arrived(member, standing.arrival)
        if standing.ask:
            self.evaluations.ask(member, standing.ask)
        if standing.farewell:
            self.farewell(member, standing.farewell)

    def farewell(self, member: Member, message: m.Leave | m.Crash) -> None:
        if isinstance(message, m.Leave):
            member.leaving = message.signum
            self._leavers.add(member)
            self.course.rounds.close()
            return
        what = f"{member} {message.error} while {member.doing}"
        if message.stack:
            self._out.alert("stall", f"{what}:\n{message.stack}", member.rank)
        if message.usage and member.progress:
            self.course.halt(USAGE_STATUS, f"{member}: {message.error}")
        if self.roster.current() == [member] and (self.course.ending or self._is_last(member)):
            self.course.halt(FAILED_STATUS, what)
            self.course.lost(member)
            self.evaluations.lost(member)
            member.crashed, member.arrival = True, None
            return
        self._out.send(member.link, m.Dismiss(FAILED_STATUS, what, alone=True))
        self.lose(member, "stuck" if message.stack else "lost", message.error, dead=True)

    def lose(self, member: Member, cause: Cause, how: str, *, dead: bool = False) -> None:
        self._out.hang_up(member.link)
        self._remove(member)
        self._out.emit(records.Departed(member.worker, cause))
        if member.progress and not dead:
            self._may_return[member] = self._out.now
        self._count_failure(f"{member} {how} while {member.doing}", member.rank)

    def exited(self, rank: int, pid: int, how: str) -> None:
        member = self.roster.with_rank(rank)
        if member and member.worker.pid == pid:
            self.lose(member, "lost", how, dead=True)
        elif not self.formed and rank in self._formation.missing:
            self._formation.missing.remove(rank)
            self._count_failure(f"rank {rank} {how} before training began", rank)
        self._stop_expecting(rank, pid)

    def tick(self) -> None:
        now, timeout_s = self._out.now, self._settings.heartbeat_timeout
        for member in self.roster:
            if now > member.heard_at + timeout_s:
                self.lose(member, "silent", f"was silent for {timeout_s:g} s")
        self._may_return = {w: at for w, at in self._may_return.items() if now < at + timeout_s}
        self.course.tick()
        self.evaluations.tick()

    def advance(self) -> None:
        if not self.formed and not self._form():
            return
        if not self._may_return and not self.roster.any_with_a_model():
            self.course.halt(FAILED_STATUS, f"no worker is left: {self._last_loss}")
        if not self.roster.any_current() and not self.course.ending:
            # Going back to an older model would lose more than waiting for this one's holder.
            if any(map(self.course.journal.is_held_by, self._may_return)):
                return
        while self._drop_unreachable_joiners() or self._see_one_off() or self.course.step():
            pass

    def _form(self) -> bool:
        formation = self._formation
        if formation.missing and (formation.after_restart or not self.course.ending):
            if not formation.is_overdue(self._out.now):
                return False
            if not formation.after_restart:
                self.course.halt(FAILED_STATUS, formation.complaint())
        self.formed = True
        self._check_limits()
        if not self.course.ending and not formation.after_restart:
            started = records.Started(
                workers=tuple(member.worker for member in self.roster),
                epochs=formation.job.epochs,
                samples=formation.job.recipe.data.size,
            )
            self._out.emit(started)
        return True

    def _refuse(self, link: int, hello: m.Hello, reason: str) -> None:
        founder = not self.formed and not self._formation.after_restart
        if founder and hello.worker.rank in self._formation.missing:
            self.course.halt(USAGE_STATUS, reason)
            self._out.send(link, m.Dismiss(USAGE_STATUS, reason))
        else:
            self._out.alert("refused", f"a joiner was refused: {reason}", hello.worker.rank)
            self._out.send(link, m.Dismiss(USAGE_STATUS, reason, alone=True))
        self._out.hang_up(link)

    def _remove(self, member: Member) -> None:
        self.roster.remove(member)
        self._leavers.discard(member)
        self.course.lost(member)
        self.evaluations.lost(member)

    def _stop_expecting(self, rank: int, pid: int) -> None:
        for member in list(self._may_return):
            if (member.rank, member.worker.pid) == (rank, pid):
                del self._may_return[member]

    def _is_last(self, member: Member) -> bool:
        return not any(other.progress for other in self.roster if other is not member)

    def _count_failure(self, what: str, rank: int) -> None:
        self._last_loss = what
        self.roster.failures += 1
        if not self.course.ending:
            self._out.alert("lost", what, rank)
            self._check_limits()

    def _check_limits(self) -> None:
        least, most = self._settings.min_workers, self._settings.max_failures
        present = len(self.roster) + (0 if self.formed else len(self._formation.missing))
        allowed = most * self._launched if isinstance(most, float) else most
        if least > 1 and present < least:
            reason = f"{self._last_loss}, which leaves fewer than min_workers ({least})"
            self.course.halt(FAILED_STATUS, reason)
        elif allowed is not None and self.roster.failures > allowed:
            reason = f"{self._last_loss}, which is more failures than max_failures ({most})"
            self.course.halt(FAILED_STATUS, reason)

    def _see_one_off(self) -> bool:
        """Dismiss a worker that got a signal, once nothing of value would leave with it."""
        if not self._leavers or not self.course.at_rest or self.course.ending:
            return False
        stayers = [member for member in self.roster if not member.leaving]
        for member in sorted(self._leavers, key=lambda member: member.rank):
            assert member.leaving is not None
            status, name = signal_status(member.leaving), signal_name(member.leaving)
            if not any(other.progress for other in stayers):
                if all(self._out.now > at + _REDIAL_S for at in self._may_return.values()):
                    self.course.halt(status, f"interrupted by {name}")
                return False
            heirs = [other for other in stayers if other.current]
            owes = member is self.roster.primary and (
                interlude_of(member) or any(other.needs_state for other in heirs)
            )
            if member.arrival is None or owes or (member.current and not heirs):
                continue
            self._last_loss = f"{member} left after {name}"
            self._dismiss(member, status, self._last_loss)
            self._out.emit(records.Note(f"{self._last_loss}, with its work committed"))
            self._check_limits()
            return True
        return False

    def _drop_unreachable_joiners(self) -> bool:
        """A run is not given up for the sake of a worker that never got its model."""
        exchanges = self.course.exchanges
        if exchanges.verdict is None:
            return False
        joiners = [member for member in exchanges.members if member.progress is None]
        if not joiners:
            return False
        reason, exchanges.verdict = exchanges.verdict, None
        for member in joiners:
            self._out.alert("refused", f"{member} could not join: {reason}", member.rank)
            self._dismiss(member, FAILED_STATUS, reason)
        return True

    def _dismiss(self, member: Member, status: int, reason: str) -> None:
        self._out.send(member.link, m.Dismiss(status, reason, alone=True))
        self._out.hang_up(member.link)
        self._out.emit(records.Departed(member.worker, "left"))
        self._remove(member)
