"""Workers come and go: admission, loss, crashes and leaving on notice."""

from paceline._coordinator.barriers import changes_of
from paceline._coordinator.evaluations import Evaluations
from paceline._coordinator.membership.admission import Admission
from paceline._coordinator.membership.lost_workers import LostWorkers
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.pacing.speed import Speed
from paceline._coordinator.roster import Member, Roster
from paceline._coordinator.scheduler import Scheduler
from paceline._coordinator.telemetry import TelemetryRecorder
from paceline._protocol import messages as m
from paceline._protocol import records, run_length
from paceline._protocol.configs import ExpectedWorkers
from paceline._protocol.errors import (
    FAILED_STATUS,
    USAGE_STATUS,
    UsageError,
    signal_name,
    signal_status,
)


class Membership:
    def __init__(self, out: Outbox, first: m.Hello, folder: str, muster: ExpectedWorkers) -> None:
        self.roster = Roster(first.job.settings.primary)
        self.roster.ranks = muster.launched
        self.course = Scheduler(out, first.job, self.roster)
        self.evaluations = Evaluations(out, self.roster)
        self.bulletin = TelemetryRecorder(out, self.roster)
        self._formed = False
        self._out = out
        self._folder = folder
        self._settings = first.job.settings
        self._formation = Admission(first, muster, out.now)
        self._losses = LostWorkers(self.roster, self._settings, muster.launched)
        self._leavers: set[Member] = set()
        self._crashes: dict[Member, m.Crash] = {}

    def admit(self, link: int, hello: m.Hello) -> None:
        worker, session = hello.worker, hello.session
        try:
            self._formation.check(hello, self.roster)
        except UsageError as error:
            self._refuse(link, hello, str(error))
            return
        if twin := self.roster.with_rank(worker.rank):
            self._remove(twin)
        hints = self._settings.speed_hints or ()
        typical = sum(hints) / len(hints) if hints else 1.0
        member = Member(
            worker,
            link,
            heard_at=self._out.now,
            effective_batch=hello.job.spec.effective_batch,
            lookahead=hello.lookahead,
            route=hello.route,
            progress=session.progress,
            history=session.history,
            prepared=session.prepared,
            needs_state=session.needs_state,
            in_window=session.in_window,
            speed=Speed(hint=hints[worker.rank] if worker.rank < len(hints) else typical),
        )
        self.roster.add(member)
        self._losses.returned(worker.rank, worker.pid)
        self._formation.arrived(hello)
        self._out.send(link, m.Welcome(self._folder))
        self._out.emit(records.Entered(worker, hello.hardware))
        if text := self._formation.other_script(hello):
            self._out.alert("script", text)
        if self._formed:
            self._out.alert("joined", f"{worker} joined on {worker.device}", worker.rank)
            self.course.rejoined(member, session.arrival)
        elif len(self.roster) == 1 and session.folder is None:
            for text in hello.damage:
                self._out.emit(records.Alert("checkpoint", text))
            for text in hello.notes:
                self._out.emit(records.Note(text))
        if session.arrival:
            self.course.arrived(member, session.arrival)
        if session.ask:
            self.evaluations.ask(member, session.ask)
        if session.departure:
            self.departure(member, session.departure)

    def departure(self, member: Member, message: m.Leave | m.Crash) -> None:
        if isinstance(message, m.Crash):
            self._crashes[member] = message
        else:
            member.leaving = message.signum
            self._leavers.add(member)
            self.course.rounds.close()

    def disconnected(self, member: Member) -> None:
        what = self._lose(member, "lost", "lost its connection")
        self._losses.absent(member, what, self._out.now, evicted=False)

    def exited(self, rank: int, pid: int, how: str) -> None:
        member = self.roster.with_rank(rank)
        if member and member.worker.pid == pid:
            self._losses.dead(self._lose(member, "lost", how))
        elif not self._formed and self._formation.expects(rank, pid):
            self._give_up_on(rank, "lost", how)
        self._losses.exited(rank, pid)

    def tick(self) -> None:
        now, timeout_s = self._out.now, self._settings.heartbeat_timeout
        for member in self.roster:
            if now > member.heard_at + timeout_s:
                what = self._lose(member, "silent", f"was silent for {timeout_s:g} s")
                self._losses.absent(member, what, now, evicted=True)
        self._losses.tick(now)
        self.course.tick()
        self.evaluations.tick()

    def advance(self) -> None:
        while self._settle_a_crash() or self._step():
            pass

    def _step(self) -> bool:
        course, roster, now = self.course, self.roster, self._out.now
        still_to_come = 0 if self._formed else len(self._formation.missing)
        if reason := self._losses.limit_crossed(still_to_come):
            course.halt(FAILED_STATUS, reason)
        if not self._formed:
            return self._form()
        if not roster.any_current():
            absent = self._losses.may_return(now, soon=course.ending)
            # Going back to an older model, or saving none, would lose more than the wait.
            if any(map(course.journal.is_held_by, absent)):
                return False
            if not absent and not roster.any_with_a_model():
                course.halt(FAILED_STATUS, f"no worker is left: {self._losses.latest}")
        return self._drop_unreachable_joiners() or self._see_one_off() or course.step()

    def _form(self) -> bool:
        formation = self._formation
        if formation.awaits_a_model(
            self.roster, self._crashes.keys() | self._leavers, self._out.now
        ):
            return False
        if formation.missing and (formation.after_restart or not self.course.ending):
            if not formation.is_overdue(self._out.now):
                return False
            if not formation.after_restart:
                self.course.halt(FAILED_STATUS, formation.complaint())
        self._formed = True
        if formation.after_restart:
            for rank in sorted(formation.missing):
                self._give_up_on(rank, "silent", "did not come back")
            self.roster.failures += formation.earlier_failures
            # The last coordinator may have died with a checkpoint still to ask for.
            self.course.saves.want("interval")
        elif len(self.roster) and not self.course.ending:
            held = (member.progress for member in self.roster if member.progress)
            newest = max(held, key=lambda progress: progress.round, default=None)
            span = (
                run_length.expected_length(formation.job, newest)
                if newest
                else run_length.RunLength()
            )
            started = records.Started(
                workers=tuple(member.worker for member in self.roster),
                epochs=span.epochs,
                samples=span.epoch_size,
                unit=formation.job.spec.data.unit,
                last_step=span.last_step,
                epoch=newest.epochs_behind if newest else None,
                step=newest.step if newest else None,
            )
            self._out.emit(started)
        return True

    def _refuse(self, link: int, hello: m.Hello, reason: str) -> None:
        founder = not self._formed and not self._formation.after_restart
        if founder and hello.worker.rank in self._formation.missing:
            self.course.halt(USAGE_STATUS, reason)
        else:
            self._out.alert("refused", f"a joiner was refused: {reason}", hello.worker.rank)
        self._out.send(link, m.Dismiss(USAGE_STATUS, reason))
        self._out.hang_up(link)

    def _give_up_on(self, rank: int, cause: records.Cause, how: str) -> None:
        what = f"rank {rank} {how} before training began"
        if former := self._formation.missing.pop(rank):
            self._out.emit(records.Departed(former, cause))
            what = f"{former} {how} while the coordinator was restarted"
        self._out.alert("lost", what, rank)
        self._losses.dead(what)

    def _settle_a_crash(self) -> bool:
        """Dismiss a worker whose script has failed. The last one stays to write a checkpoint."""
        for member, crash in self._crashes.items():
            has_trained = member.progress is not None and member.progress.commit > 0
            if has_trained and not self.roster.any_current():
                continue  # It may turn out to hold the newest model.
            alone = not any(other.progress for other in self.roster if other is not member)
            if alone and self._losses.may_return(self._out.now, soon=True):
                continue
            del self._crashes[member]
            what = f"{member} {crash.error} while {member.doing}"
            if crash.stack:
                self._out.alert("stall", f"{what}:\n{crash.stack}", member.rank)
            stays = self.roster.current() == [member] and (alone or self.course.ending)
            if stays:
                self.course.lost(member)
                self.evaluations.lost(member)
                member.crashed, member.arrival = True, None
            if crash.usage and member.progress:
                self.course.halt(USAGE_STATUS, f"{member}: {crash.error}")
            if stays:
                self.course.halt(FAILED_STATUS, what)
            else:
                self._out.send(member.link, m.Dismiss(FAILED_STATUS, what))
                self._losses.dead(
                    self._lose(member, "stuck" if crash.stack else "lost", crash.error)
                )
            return True
        return False

    def _see_one_off(self) -> bool:
        """Dismiss a worker that got a signal, once nothing of value would leave with it."""
        if not self._leavers or not self.course.at_rest or self.course.ending:
            return False
        stayers = [member for member in self.roster if not member.leaving]
        heirs = [member for member in stayers if member.current]
        for member in sorted(self._leavers, key=lambda member: member.rank):
            assert member.leaving is not None
            status, name = signal_status(member.leaving), signal_name(member.leaving)
            if not any(other.progress for other in stayers):
                if not self._losses.may_return(self._out.now, soon=True):
                    self.course.halt(status, f"interrupted by {name}")
                return False
            owes = member is self.roster.primary and (
                changes_of(member) or any(heir.needs_state for heir in heirs)
            )
            if member.arrival is None or owes or (member.current and not heirs):
                continue
            self._losses.latest = f"{member} left after {name}"
            self._dismiss(member, status, self._losses.latest)
            self._out.emit(records.Note(f"{self._losses.latest}, with its work committed"))
            return True
        return False

    def _drop_unreachable_joiners(self) -> bool:
        """A run is not given up for a worker that never got its model, or that it did without."""
        exchanges = self.course.exchanges
        if exchanges.verdict is None:
            return False
        joiners = [
            member
            for member in exchanges.members
            if (member.progress is None or (member.was_aside and not member.current))
            and member in self.roster
        ]
        if not joiners:
            return False
        reason, exchanges.verdict = exchanges.verdict, None
        for member in joiners:
            self._out.alert("refused", f"{member} could not join: {reason}", member.rank)
            self._dismiss(member, FAILED_STATUS, reason)
        return True

    def _dismiss(self, member: Member, status: int, reason: str) -> None:
        self._out.send(member.link, m.Dismiss(status, reason))
        self._out.emit(records.Departed(member.worker, "left"))
        self._remove(member)

    def _lose(self, member: Member, cause: records.Cause, how: str) -> str:
        what = f"{member} {how} while {member.doing}"
        self._out.emit(records.Departed(member.worker, cause))
        if not self.course.ending:
            self._out.alert("lost", what, member.rank)
        self._remove(member)
        return what

    def _remove(self, member: Member) -> None:
        self._out.hang_up(member.link)
        self.roster.remove(member)
        self._leavers.discard(member)
        self._crashes.pop(member, None)
        self.course.lost(member)
        self.evaluations.lost(member)
