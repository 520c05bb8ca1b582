"""Training in windows: some steps alone on a lease, and then a merge with the other workers."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

from paceline._protocol import run_length, spans
from paceline._protocol.messages import Window, WindowReport
from paceline._protocol.progress import SyncPoint, closing, training
from paceline._worker.context import Batch, WorkerContext
from paceline._worker.session import Release, Session
from paceline._worker.strategies.reader import BatchReader
from paceline._worker.strategies.timer import WindowTimer

_STEPS_A_SCALER_MAY_SKIP = 16  # It halves its scale on each, from 2**16.


@dataclass
class OpenWindow:
    """A window that has not been reported yet, and what has been done in it."""

    order: Window
    optimizer_steps: int  # The count when it opened,
    fetched_s: float  # and the time spent on fetching batches until then.
    overlaps: int = 0  # The steps of the window before, while that is still being exchanged.
    positions: int = 0  # Handed to the script, and so counted as trained when it comes back.
    steps: int = 0
    busy_s: float = 0.0
    step_s: float | None = None
    warm: bool = True

    @property
    def trained(self) -> spans.Spans:
        return spans.cut(self.order.lease, self.positions)[0]

    @property
    def unused(self) -> spans.Spans:
        return spans.cut(self.order.lease, self.positions)[1]


class Windows:
    """The strategy for `cadence`. It ends each window by itself, so a step needs no message."""

    def __init__(self, context: WorkerContext, session: Session) -> None:
        self.steps_ahead = 0
        self._context = context
        self._session = session
        self._replica, self._feed = context.replica, context.feed
        self._reader = BatchReader(context)
        self._timer = WindowTimer(context.now, context.queued_steps)
        self._epoch = -1
        self._window: OpenWindow | None = None
        self._window_is_over = False
        self._last_step = 0  # The most that `steps_ahead` can be in this epoch.
        self._batches_left = 0  # In the present step.
        self._stepless_positions = 0
        self._warned = False

    @property
    def should_step(self) -> bool:
        return not self._batches_left

    def begin_epoch(self, epoch: int, release: Release) -> None:
        self._epoch = epoch
        self._start(self._open(release), first_of_epoch=True)

    def next_batch(self) -> Batch | None:
        reader = self._reader
        while window := self._window:
            if self._batches_left or self._begin_step(window):
                data, positions, samples = reader.next()
                window.positions += positions
                self._batches_left -= 1
                if self._batches_left and not reader.has_more():
                    self._batches_left = 0
                return Batch(data, samples)
            self._stop(window)
            self._start(self._exchange(window), first_of_epoch=False)
        reader.end_epoch()
        if not self._replica.progress.pass_continues:
            self._prefetch_next_pass()
        return None

    def backward(self, loss: Any, weight: Any) -> None:
        self._context.accumulator.backward(loss, weight, last=self.should_step)

    def step_done(self) -> None:
        if self.should_step:
            self._window_is_over = self._timer.step_done() or self._context.inbox.has_news()

    def leave_epoch(self) -> None:
        if window := self._window:
            self._session.request_epoch_end(self._epoch)
            self._stop(window)
            self._exchange_last(window)
            self._reader.end_epoch()

    def close(self) -> None:
        self._window, self.steps_ahead = None, 0

    def _exchange(self, window: OpenWindow) -> OpenWindow | None:
        """Have the window merged, and return the next."""
        self._report(window, training(self._epoch))
        return self._open(self._session.wait())

    def _exchange_last(self, window: OpenWindow) -> None:
        self._report(window, closing(self._epoch))
        self._session.wait()

    def _open(self, release: Release, overlaps: int = 0) -> OpenWindow | None:
        if not isinstance(release, Window):
            return None
        steps, fetched_s = self._replica.optimizers.steps, self._context.activity.fetched_s
        return OpenWindow(release, steps, fetched_s, overlaps)

    def _start(self, window: OpenWindow | None, *, first_of_epoch: bool) -> None:
        if window is None:
            return
        progress = self._replica.progress
        self._reader.begin_pass(progress.data_pass)
        left = run_length.epoch_left(self._context.job, progress)
        self._last_step = (left - 1) // progress.effective_batch if left else sys.maxsize
        self._feed.plan(window.unused, progress.trained)
        self._timer.start(window.order, first_of_epoch=first_of_epoch)
        self._window, self._window_is_over, self._batches_left = window, False, 0

    def _begin_step(self, window: OpenWindow) -> bool:
        """Set the learning rate for another step. False if the window has none."""
        order, replica = window.order, self._replica
        if self._window_is_over or window.steps >= order.steps:
            return False
        if (window.steps and self._session.wants_commit) or not self._reader.has_more():
            return False
        self.steps_ahead = min(int((window.overlaps + window.steps) * order.pace), self._last_step)
        replica.schedule.estimate(replica.progress.step + self.steps_ahead, exact=order.pace == 1)
        window.steps += 1
        self._context.accumulator.begin_step()
        self._batches_left = self._context.job.spec.accumulate
        return True

    def _stop(self, window: OpenWindow) -> None:
        self.close()
        busy_s, step_s, warm = self._timer.stop()
        window.busy_s += busy_s
        if step_s is not None:
            window.step_s, window.warm = step_s, warm

    def _report(self, window: OpenWindow, awaits: SyncPoint) -> None:
        self._warn_if_stepless(window)
        empty, fingerprints = self._feed.observations()
        report = WindowReport(
            trained=window.trained,
            steps=window.steps,
            empty=empty,
            fingerprints=fingerprints,
            busy_s=window.busy_s,
            data_s=self._context.activity.fetched_s - window.fetched_s,
            step_s=window.step_s,
            warm=window.warm,
            sums=self._context.meter.take(),
        )
        self._session.report(awaits, report)

    def _prefetch_next_pass(self) -> None:
        """Let persistent loader processes work during the script's code between epochs."""
        context, progress = self._context, self._replica.progress
        goes_on = progress.stage == "closing" and run_length.has_another_epoch(
            context.job, progress
        )
        if goes_on and self._feed.can_get_ahead:
            self._reader.begin_pass(progress.next_pass)
            count = context.lookahead * context.job.spec.effective_batch
            self._feed.get_ahead(spans.first_lease(context.rank, count, progress.size or 0))

    def _warn_if_stepless(self, window: OpenWindow) -> None:
        if self._replica.optimizers.steps > window.optimizer_steps:
            self._stepless_positions = 0
            return
        self._stepless_positions += window.positions
        enough = _STEPS_A_SCALER_MAY_SKIP * self._context.job.spec.effective_batch
        enough = min(enough, self._replica.progress.size or enough)
        if self._stepless_positions >= enough and not self._warned:
            self._warned = True
            warnings.warn(
                "a whole window of batches passed without optimizer.step(); they count as "
                "trained. To accumulate gradients, pass accumulate=N to Run and step when "
                "epoch.should_step",
                stacklevel=7,  # The script's batch loop.
            )


class LockstepWindows(Windows):
    """The strategy for `sync`, whose windows have one step each."""

    def _prefetch_next_pass(self) -> None:
        """Workers take a pass's steps in turns, so none can tell what its first lease will be."""
