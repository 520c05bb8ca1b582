"""The coordinator's one entry point, which hands each event to the part that decides on it."""

from paceline._coordinator import events as e
from paceline._coordinator.membership.membership import Membership
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member
from paceline._protocol import messages as m
from paceline._protocol import records
from paceline._protocol.configs import ExpectedWorkers
from paceline._protocol.errors import FAILED_STATUS

# A longer gap between two events means that the coordinator itself was not running.
_PAUSE_S = 1.0

_IN_PASSING = (m.Heartbeat, m.Telemetry, m.Describe, m.Publish)


class Coordinator:
    def __init__(self, muster: ExpectedWorkers) -> None:
        self.ended = muster.ended
        self._muster = muster
        self._out = Outbox(muster.term)
        self._folder: str | None = None
        self._early: list[e.Exited | e.Halt] = []  # They came before any worker did.
        self._run: Membership | None = None
        self._heartbeat_s = 1.0
        self._heartbeat_at = 0.0

    def handle(self, event: e.Event, now: float) -> list[e.Effect]:
        gap_s, self._out.now = now - self._out.now, now
        if self._run and gap_s > _PAUSE_S:
            for member in self._run.roster:
                member.heard_at = now
        if self.ended:
            self._after_the_end(event, self.ended)
        elif self._took_in_passing(event):
            return self._out.take()
        else:
            self._dispatch(event)
        if self._run and not self.ended:
            self._run.advance()
            if self._run.course.ended:
                self._end(self._run.course.ended)
        return self._out.take()

    def _took_in_passing(self, event: e.Event) -> bool:
        """Deal with a message from which no decision can follow, as from most in a large cohort.

        Of a round's reports and answers, only the last one moves anything.
        """
        run = self._run
        if run is None or type(event) is not e.Received:
            return False
        message, member = event.message, run.roster.on_link(event.link)
        if member is None or member.crashed:
            return False
        if type(message) is m.Prepared:
            in_passing = run.course.exchanges.waits_for_several
        elif type(message) is m.Arrival:
            in_passing = run.course.rounds.waits_for_others_too(member)
        else:
            in_passing = isinstance(message, _IN_PASSING)
        if in_passing:
            member.heard_at = self._out.now
            self._receive(run, member, message)
        return in_passing

    def _dispatch(self, event: e.Event) -> None:
        run = self._run
        match event:
            case e.FolderClaimed(folder):
                self._folder = folder
            case e.RaiseAlert(kind, text):
                self._out.alert(kind, text)
            case e.Received(link, m.Hello() as hello):
                (run or self._open(hello)).admit(link, hello)
            case e.Received(link, m.Reserve(count)) if run:
                first, run.roster.ranks = run.roster.ranks, run.roster.ranks + count
                self._out.send(link, m.Reserved(tuple(range(first, first + count))))
            case e.Received(link, message) if run and (member := run.roster.on_link(link)):
                member.heard_at = self._out.now
                self._receive(run, member, message)
            case e.Closed(link) if run and (member := run.roster.on_link(link)):
                run.disconnected(member)
            case e.Undelivered(link, name) if run and (member := run.roster.on_link(link)):
                text = f"a {name} message did not reach {member}, which is still running"
                self._out.alert("undelivered", text, member.rank)
            case e.Exited(rank, pid, how) if run:
                run.exited(rank, pid, how)
            case e.Halt(status, reason) if run:
                run.course.halt(status, reason)
            case e.Halt(status, reason) if self._muster.term == 0 or self._folder is None:
                self._end(records.Ended(status, reason))
            case e.Exited() | e.Halt():
                self._early.append(event)
            case e.Tick():
                self._out.flush_alerts()
                if run:
                    run.tick()
                    self._beat(run)

    def _receive(self, run: Membership, member: Member, message: m.ToCoordinator) -> None:
        course = run.course
        match message:
            case m.Prepared() if not member.crashed:
                course.exchanges.done(member, message.exchange)
            case m.Arrival() if not member.crashed:
                course.arrived(member, message)
            case m.Saved():
                course.saves.answered(member, message)
            case m.Telemetry():
                run.bulletin.pulse(member, message)
            case m.Describe():
                run.bulletin.describe(member, message)
            case _ if member.crashed:
                pass
            case m.ExchangeFailed(exchange, error):
                course.exchanges.broken(member, exchange, error)
            case m.PeerUnreachable():
                course.exchanges.cut_off(member, message)
            case m.Publish():
                course.exchanges.relay(member, message)
            case m.EvalRequest():
                run.evaluations.ask(member, message)
            case m.Leave() | m.Crash():
                run.departure(member, message)

    def _open(self, first: m.Hello) -> Membership:
        assert self._folder is not None
        self._out.emit(records.Opened(self._folder, first.job.settings, self._muster.term))
        self._heartbeat_s = first.job.settings.heartbeat_interval_s
        self._run = Membership(self._out, first, self._folder, self._muster)
        for event in self._early:
            self._dispatch(event)
        return self._run

    def _beat(self, run: Membership) -> None:
        if self._out.now >= self._heartbeat_at + self._heartbeat_s:
            self._heartbeat_at = self._out.now
            for member in run.roster:
                self._out.send(member.link, m.Heartbeat())

    def _end(self, ended: records.Ended) -> None:
        self.ended = ended
        self._out.flush_alerts(everything=True)
        self._out.emit(ended)
        for member in self._run.roster if self._run else ():
            self._out.send(member.link, _verdict(ended, member.worker))

    def _after_the_end(self, event: e.Event, ended: records.Ended) -> None:
        """A worker may still turn up: it was slow to start, or missed the verdict."""
        match event:
            case e.Received(link, m.Hello(worker, session=held)):
                has_model = held.progress is not None and held.progress.commit == ended.commit
                has_state = not held.needs_state or worker.rank == ended.primary
                self._out.send(link, _verdict(ended, worker if has_model and has_state else None))
            case e.Received(link, m.Reserve()):
                self._out.send(link, _verdict(ended, None))


def _verdict(ended: records.Ended, worker: m.Worker | None) -> m.Finish | m.Dismiss:
    if ended.status:
        return m.Dismiss(ended.status, ended.reason)
    if worker in ended.finishers and ended.primary is not None:
        return m.Finish(m.Cohort(len(ended.finishers), ended.primary))
    return m.Dismiss(FAILED_STATUS, "the run has already ended")
