"""The batch loop of one epoch: the hot path, and the windows around it."""

import functools
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from paceline._protocol import spans
from paceline._protocol.job import Job
from paceline._protocol.messages import Window, Work
from paceline._protocol.progress import Place, closing, training
from paceline._training import randomness
from paceline._training.clock import Clock
from paceline._training.feed import Feed, batch_spans
from paceline._training.meter import Meter
from paceline._training.replica import Replica
from paceline._training.session import Leading, Release, Session

_STEPS_A_SCALER_MAY_SKIP = 16  # It halves its scale on each, from 2**16.


@dataclass
class _OpenWindow:
    order: Window
    optimizer_steps: int  # The count when it opened,
    fetched_s: float  # and the time spent on fetching batches until then.
    behind: int = 0  # Steps of a window that is still being exchanged. This one is then a lead.
    samples: int = 0  # Handed to the script, and so counted as trained when it comes back.
    busy_s: float = 0.0
    step_s: float | None = None
    warm: bool = True

    @property
    def trained(self) -> spans.Spans:
        return spans.cut(self.order.lease, self.samples)[0]

    @property
    def unused(self) -> spans.Spans:
        return spans.cut(self.order.lease, self.samples)[1]


def lookahead(feed: Feed, job: Job) -> int:
    """The steps that the loader prefetches."""
    return -(-feed.prefetch // job.recipe.accumulate)


class Loop:
    """Runs each epoch's batches in turn. Between two steps it may hand in a window."""

    def __init__(
        self, job: Job, replica: Replica, session: Session, feed: Feed, rank: int, meter: Meter
    ) -> None:
        self.meter = meter
        self.running = False  # The script is inside the batch loop.
        self.latest_epoch: int | None = None  # The last whose first batch was asked for.
        self.should_step = True
        self.batch_samples = 0
        self._job = job
        self._replica = replica
        self._session = session
        self._feed = feed
        self._rank = rank
        self._clock = Clock(replica.weights.device)
        self._window: _OpenWindow | None = None
        self._steps_ahead = 0
        self._optimizer_steps = self._stepless_samples = 0
        self._warned = False
        self._begun: int | None = None  # The epoch that the feed has got ahead on.
        self._hooks = [o.register_step_post_hook(self._count) for o in replica.optimizers.all]

    @property
    def step(self) -> int:
        return self._replica.progress.step + self._steps_ahead

    @property
    def samples_ahead(self) -> int:
        return self._steps_ahead * self._job.recipe.grain

    def batches(self, epoch: int) -> Iterator[Any]:
        replica, session, feed, clock = self._replica, self._session, self._feed, self._clock
        recipe, data, diary = self._job.recipe, self._job.recipe.data, session.diary
        replica.drop_repeated_edits(before=training(epoch))
        window = self._open(session.meet(training(epoch)))
        self.latest_epoch, first = epoch, True
        while window:
            if first:
                self._begin(epoch)
            order, progress = window.order, replica.progress
            last_step = spans.pieces(spans.gaps(progress.trained, data.size), recipe.grain) - 1
            feed.plan(window.unused)
            clock.start(order, first_of_epoch=first)
            self._window, self.running, first = window, True, False
            steps = enumerate(batch_spans(window.unused, recipe.grain), self._steps_in(window))
            for done, (at, end) in steps:
                if done >= order.steps or (window.samples and (session.stop or session.save)):
                    break
                self._steps_ahead = min(int((window.behind + done) * order.pace), last_step)
                replica.schedule.estimate(progress.step + self._steps_ahead, exact=order.pace == 1)
                while at < end:
                    asked_at = diary.fetching_since = time.perf_counter()
                    batch = feed.next()
                    diary.fetching_since = None
                    diary.fetched_s += time.perf_counter() - asked_at
                    self.batch_samples = min(data.batch_size, end - at)
                    at += self.batch_samples
                    self.should_step = at == end
                    window.samples += self.batch_samples
                    try:
                        yield batch
                    except GeneratorExit:
                        if self._window is window:
                            self.running = False
                            session.unless_raising(sys._getframe().f_back, self.leave)
                        raise
                    if self._window is not window:
                        return  # The script kept this iterator, and moved on without it.
                    session.inbox.touch()
                if clock.stepped() or session.inbox.has_news():
                    break
            self._shut(window)
            window = (
                self._rejoin(window) if window.behind else self._hand_in(window, training(epoch))
            )
        feed.rest()
        self._get_ahead(epoch + 1)

    def leave(self) -> None:
        """End the epoch for everyone, if the script has left its loop before the end."""
        if (window := self._window) is None:
            return
        assert self.latest_epoch is not None
        self._session.left_epoch = self.latest_epoch
        self._shut(window)
        if window := self._rejoin(window) if window.behind else window:
            self._hand_in(window, closing(self.latest_epoch))
        self._feed.rest()

    def close(self) -> None:
        self._window = None
        self.running, self._steps_ahead = False, 0
        for hook in self._hooks:
            hook.remove()
        self._feed.close()

    def _get_ahead(self, epoch: int) -> None:
        """Persistent loader processes can work on the next epoch during the script's own code."""
        job, recipe, feed = self._job, self._job.recipe, self._feed
        if feed.stays_warm and epoch < job.epochs and job.settings.policy != "sync":
            self._begin(epoch)
            steps = lookahead(feed, job)
            feed.get_ahead(spans.starter(self._rank, steps, recipe.grain, recipe.data.size))
            self._begun = epoch

    def _begin(self, epoch: int) -> None:
        begun, self._begun = self._begun, None
        if begun == epoch:
            return
        data, progress = self._job.recipe.data, self._replica.progress
        order = randomness.permutation(data.samples, progress.seed, epoch) if data.shuffle else None
        self._feed.begin(
            order, randomness.derive_seed(progress.seed, self._rank, progress.round, 1)
        )

    def _open(self, release: Release, behind: int = 0) -> _OpenWindow | None:
        if not isinstance(release, Window):
            return None
        return _OpenWindow(release, self._optimizer_steps, self._session.diary.fetched_s, behind)

    def _shut(self, window: _OpenWindow) -> None:
        self._window, self.running, self._steps_ahead = None, False, 0
        busy_s, step_s, warm = self._clock.stop()
        window.busy_s += busy_s
        if step_s is not None:
            window.step_s, window.warm = step_s, warm

    def _hand_in(self, window: _OpenWindow, awaits: Place) -> _OpenWindow | None:
        self._check_for_steps(window)
        work = functools.partial(
            Work,
            trained=window.trained,
            busy_s=window.busy_s,
            data_s=self._session.diary.fetched_s - window.fetched_s,
            step_s=window.step_s,
            warm=window.warm,
            sums=self.meter.take(),
        )
        order = window.order
        goes_on = order.lead and window.unused and self._session.left_epoch != self.latest_epoch
        release = self._session.report(awaits, work, may_lead=bool(goes_on))
        if not isinstance(release, Leading):
            return self._open(release)
        lead = replace(order, lease=window.unused, steps=order.lead, deadline_s=None)
        return self._open(lead, behind=self._steps_in(window))

    def _rejoin(self, lead: _OpenWindow) -> _OpenWindow | None:
        """The lead becomes the beginning of the next window, or else is rolled back."""
        release, kept = self._session.rejoin(lead.trained)
        if kept and isinstance(release, Window):
            lead.order, lead.behind = release, 0
            return lead
        self.meter.take()
        return self._open(release)

    def _steps_in(self, window: _OpenWindow) -> int:
        return spans.pieces(window.trained, self._job.recipe.grain)

    def _check_for_steps(self, window: _OpenWindow) -> None:
        if self._optimizer_steps > window.optimizer_steps:
            self._stepless_samples = 0
            return
        self._stepless_samples += window.samples
        recipe = self._job.recipe
        enough = min(_STEPS_A_SCALER_MAY_SKIP * recipe.grain, recipe.data.size)
        if self._stepless_samples >= enough and not self._warned:
            self._warned = True
            warnings.warn(
                "a whole window of batches passed without optimizer.step(); they count as "
                "trained. To accumulate gradients, pass accumulate=N to Run and step when "
                "epoch.should_step",
                stacklevel=4,
            )

    def _count(self, *_: object) -> None:
        self._optimizer_steps += 1
