"""The worker's side of the protocol: arrive, obey, go on."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from msgspec.structs import replace

from paceline._checkpoint.best import BestCheckpoint
from paceline._checkpoint.saver import Saver
from paceline._introspection import may_be_raising
from paceline._monitor.sensors import Sensors
from paceline._monitor.telemetry import ActivityTimer, TelemetrySender
from paceline._protocol import messages as m
from paceline._protocol import spans
from paceline._protocol.errors import FAILED_STATUS, RunFailed, UsageError, error_for
from paceline._protocol.job import Job
from paceline._protocol.progress import SyncPoint
from paceline._protocol.sums import Metrics
from paceline._protocol.telemetry import Activity
from paceline._state.replica import Replica
from paceline._transport.link import Link, Listener
from paceline._worker.environment import Environment
from paceline._worker.exchanger import Exchanger
from paceline._worker.inbox import Inbox, Item, Orphaned
from paceline._worker.lead import Lead


class Leading:
    """The window is being exchanged in the background. Train on, and then call `rejoin`."""


Release = m.Window | m.Proceed | m.Finish | m.EvalChunk | m.EvalResult | Leading

_RELEASED_TO: dict[type, Activity] = {
    m.Window: "training",
    Leading: "training",
    m.EvalChunk: "evaluating",
}


class Session:
    """All methods but the three `on_...` belong to the training thread."""

    def __init__(
        self,
        replica: Replica,
        job: Job,
        seat: Environment,
        connect: Callable[[Listener], Link],
        sensors: Sensors,
    ) -> None:
        self.inbox = Inbox(job.settings.stall_timeout, evictable=not seat.alone)
        self.cohort = m.Cohort(size=1, primary=seat.rank)
        self.stop = False
        self.save = False
        self.on_checkpoint: Callable[[Path], None] = lambda path: None  # Only on the primary.
        self.left_epoch: int | None = None
        self.dismissal: m.Dismiss | None = None
        self.error: BaseException | None = None  # Once set, every further call raises it.
        self._replica = replica
        self._timeout_s = job.settings.stall_timeout
        self._link = connect(self)
        self.diary = ActivityTimer("peers")
        self.pulses = TelemetrySender(self.diary, sensors, self._link.send)
        self._saver = Saver(replica, job, seat.store(job.settings), self._link.send)
        self._best = BestCheckpoint(seat.store(job.settings))
        self._stager = Exchanger(replica, job.settings, seat, self.inbox, self._link.send)
        self._lead = Lead(job.settings.blend)
        self._may_lead = False  # The next reduce can run in the background.
        self._lead_stands = False  # What the lead went on from has not been dropped.
        self._has_window = False  # The module holds uncommitted training,
        self._has_edits = False  # or uncommitted edits.
        self._audit = False
        self._window_came_at = 0.0

    @property
    def folder(self) -> Path | None:
        return self._saver.folder

    def open(self) -> None:
        self._link.open()
        self._obey()
        self.pulses.start()

    def keep_as_best(self, history: tuple[Metrics, ...]) -> None:
        self._link.send(self._saver.save_best(history))

    def history_of_best(self) -> tuple[Metrics, ...]:
        return self._best.history(self.folder)

    def load_best(self) -> None:
        self._best.load(self.folder, self._replica.model)

    def describe(self, told: m.Describe) -> None:
        self._link.send(told)

    def meet(self, awaits: SyncPoint, metrics: Metrics | None = None) -> Release:
        """Come from outside the batch loop, and wait until the cohort reaches `awaits`."""
        self._raise_any_error()
        self.diary.turn_to("exchange")
        replica = self._replica
        replica.schedule.check_untouched()
        self._has_edits = replica.edited()
        if self._has_edits:
            replica.optimizers.check_ownership()
        changes = m.ScriptChanges(
            edited=self._has_edits, state_digest=replica.state_digest(), metrics=metrics or {}
        )
        return self._arrive(awaits, changes=changes)

    def report(
        self, awaits: SyncPoint, work: Callable[..., m.WindowReport], *, may_lead: bool
    ) -> Release:
        """Hand in a window. `work` lacks the fields that come from the weights."""
        self._raise_any_error()
        self.diary.turn_to("exchange")
        replica = self._replica
        replica.schedule.check_untouched()
        changed, non_finite = replica.weights.inspect()
        self._has_window = True
        if non_finite:
            self._drop_changes()
        drift, self._stager.drift = self._stager.drift, None
        done = work(
            changed=changed,
            non_finite=non_finite,
            drift=drift,
            lr=replica.optimizers.largest_lr(),
            longest_window_s=replica.own.longest_window(drift, replica.progress.window_s),
        )
        self._may_lead = may_lead and not (self.stop or self.save)
        return self._arrive(awaits, work=done)

    def rejoin(self, led: spans.Spans) -> tuple[Release, bool]:
        """End a lead over these samples. True if they count, as the start of the window."""
        self._raise_any_error()
        self.diary.turn_to("exchange")
        replica, before = self._replica, self._replica.progress
        replica.schedule.check_untouched()
        self._lead.lift_off()
        self._lead_stands = True
        release = self._obey()
        kept = (
            self._lead_stands
            and replica.progress.commit != before.commit
            and isinstance(release, m.Window)
            and spans.cut(release.lease, spans.size(led))[0] == led
        )
        if kept:
            self._lead.put_back()
        else:
            replica.drop_window()
        if isinstance(release, m.Window) and release.deadline_s:
            # It came during the lead's last step, and the others' clocks have run since.
            late_s = time.monotonic() - self._window_came_at
            release = replace(release, deadline_s=max(0.0, release.deadline_s - late_s))
        return release, kept

    def ask(self, ask: m.EvalRequest) -> Release:
        self._raise_any_error()
        return self._request(ask)

    def attend(self) -> None:
        """Hear signals and the end of the run during work that sends nothing for long."""
        if self.inbox.has_news():
            self._forward_signals()
            if self.inbox.has_verdict():
                self._obey()

    def unless_raising(self, frame: FrameType | None, action: Callable[[], None]) -> None:
        """`frame` has dropped one of our iterators. Act on that now if it was a plain `break`.
        If it may be a crash, the script's next call decides."""
        if threading.get_ident() != self.inbox.thread or may_be_raising(frame):
            return
        try:
            action()
        except BaseException as error:
            self.error = error  # Python ignores what is raised while it closes a generator.

    def crash(self, error: BaseException) -> None:
        """Say why this worker ends, and stay for a checkpoint if no other can write one."""
        if self.dismissal:
            return
        self._stager.give_up()
        usage = isinstance(error, UsageError)
        headline = str(error).strip().partition("\n")[0][:500]
        raised = f"raised {type(error).__name__}{': ' * bool(headline)}{headline}"
        self._link.send(m.Crash(headline if usage else raised, usage=usage))
        while not isinstance(item := self.inbox.take(), m.Dismiss | m.Finish | Orphaned):
            if isinstance(item, m.Save):
                self._saver.save(item)
        if isinstance(item, m.Dismiss):
            self.dismissal = item

    def close(self, *, patient: bool) -> None:
        self.pulses.stop()
        if patient:
            self._saver.wait(self._timeout_s)
        self._link.close()
        self._stager.close()

    def on_message(self, message: m.ToWorker) -> None:
        match message:
            case m.Heartbeat():
                pass
            case m.Welcome(folder):
                self._saver.folder = Path(folder)
            case m.Window():
                self._window_came_at = time.monotonic()
                self.inbox.put(message)
            case m.CheckpointWritten(path):
                self.on_checkpoint(Path(path))
            case m.Publish():
                self._stager.on_publish(message)
            case m.Save(at_once=True):
                threading.Thread(target=self._saver.save, args=(message,), daemon=True).start()
            case _:
                self.inbox.put(message)

    def on_heartbeat(self) -> None:
        if crash := self.inbox.newly_stuck():
            self._link.send(crash)

    def on_orphaned(self, reason: str) -> None:
        self.inbox.put(Orphaned(reason))

    def _raise_any_error(self) -> None:
        if self.error:
            raise self.error

    def _arrive(
        self,
        awaits: SyncPoint,
        *,
        work: m.WindowReport | None = None,
        changes: m.ScriptChanges | None = None,
    ) -> Release:
        arrival = m.Arrival(
            awaits=awaits,
            work=work,
            changes=changes,
            model_digest=self._replica.weights.digest() if self._audit else None,
            left_epoch=self.left_epoch,
            stop=self.stop,
            save=self.save,
        )
        self._audit = self.save = False
        return self._request(arrival)

    def _request(self, message: m.Arrival | m.EvalRequest) -> Release:
        self._forward_signals()
        self._link.send(message)
        return self._obey()

    def _forward_signals(self) -> None:
        for leave in self.inbox.take_signals():
            self._link.send(leave)

    def _obey(self) -> Release:
        try:
            self._stager.wait()
            while (release := self._handle(self._next())) is None:
                pass
        except BaseException as error:
            self.error = error
            raise
        self._may_lead = False
        self.diary.turn_to(_RELEASED_TO.get(type(release), "script"))
        return release

    def _next(self) -> Item:
        if self.cohort.size > 1:
            self.diary.turn_to("peers")
        item = self.inbox.take()
        self.diary.turn_to("exchange")
        return item

    def _handle(self, item: Item) -> Release | None:
        match item:
            case m.Reduce():
                return self._reduce(item)
            case m.Transfer():
                self._lead_stands &= item.group.index == item.source
                self._stager.transfer(item)
            case m.Commit():
                self._commit(item)
            case m.Save():
                self._saver.save(item)
            case m.Leave():
                self._link.send(item)
            case m.Window() | m.Proceed() | m.Finish():
                self.cohort, self._stager.staged = item.cohort, None
                if isinstance(item, m.Window):
                    self._drop_changes()
                return item
            case m.EvalChunk() | m.EvalResult():
                return item
            case m.Dismiss():
                self.dismissal = item
                raise error_for(item.status, item.reason)
            case Orphaned(reason):
                self.dismissal = m.Dismiss(FAILED_STATUS, reason)
                raise RunFailed(reason + self._save_without_coordinator())
        return None

    def _reduce(self, command: m.Reduce) -> Leading | None:
        if not command.weight:
            self._drop_changes()
            self._lead_stands = False
        leads, self._may_lead = self._may_lead and command.weight > 0, False
        self._stager.reduce(command, in_background=leads)
        if leads:
            self._lead.begin(*self._replica.weights.in_motion())
        return Leading() if leads else None

    def _commit(self, commit: m.Commit) -> None:
        weights = self._replica.weights
        if commit.action == "restore":
            self._lead_stands = False
            self._drop_changes()
        with self._replica.committing(commit):
            if commit.action == "apply":
                assert self._stager.staged is not None
                self._stager.staged()
            elif self._has_edits:
                weights.take_edits()
            elif self._has_window:
                weights.take_window()
        self._stager.staged = None
        self._has_window = self._has_edits = False
        self._audit = commit.audit

    def _drop_changes(self) -> None:
        if self._has_window:
            self._replica.drop_window()
        if self._has_edits:
            self._replica.drop_edits()
        self._has_window = self._has_edits = False

    def _save_without_coordinator(self) -> str:
        if self._replica.progress.commit == 0 or self._replica.progress.epoch < 0:
            return ""
        saved = self._saver.save_now("failure")
        if saved.error:
            return f", and could not write {saved.path}: {saved.error}"
        return f", and saved {saved.path}"
