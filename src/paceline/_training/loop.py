"""The batch loop of one epoch: the hot path, and the windows around it."""

import functools
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paceline._protocol import spans
from paceline._protocol.job import Job
from paceline._protocol.messages import Window, Work
from paceline._protocol.progress import Place, closing, training
from paceline._training import randomness
from paceline._training.clock import Clock
from paceline._training.feed import Feed, batch_spans
from paceline._training.meter import Meter
from paceline._training.replica import Replica
from paceline._training.session import Release, Session

_STEPS_A_SCALER_MAY_SKIP = 16  # It halves its scale on each, from 2**16.


@dataclass
class _OpenWindow:
    lease: spans.Spans
    optimizer_steps: int  # The count when it opened,
    fetched_s: float  # and the time spent on fetching batches until then.
    samples: int = 0  # Handed to the script, and so counted as trained when it comes back.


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
        release = session.meet(training(epoch))
        self.latest_epoch, first = epoch, True
        while isinstance(release, Window):
            if first:
                self._begin(epoch)
            window = self._window = _OpenWindow(
                release.lease, self._optimizer_steps, diary.fetched_s
            )
            progress = replica.progress
            last_step = spans.pieces(spans.gaps(progress.trained, data.size), recipe.grain) - 1
            feed.plan(release.lease)
            clock.start(release, first_of_epoch=first)
            self.running, first = True, False
            for done, (at, end) in enumerate(batch_spans(release.lease, recipe.grain)):
                self._steps_ahead = min(int(done * release.pace), last_step)
                replica.schedule.estimate(progress.step + self._steps_ahead)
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
                if clock.stepped() or done + 1 == release.steps:
                    break
                if session.inbox.has_news() or session.stop or session.save:
                    break
            release = self._hand_in(training(epoch))
        feed.rest()

    def leave(self) -> None:
        """End the epoch for everyone, if the script has left its loop before the end."""
        if self._window is not None:
            assert self.latest_epoch is not None
            self._session.left_epoch = self.latest_epoch
            self._hand_in(closing(self.latest_epoch))
            self._feed.rest()

    def close(self) -> None:
        self._window = None
        self.running, self._steps_ahead = False, 0
        for hook in self._hooks:
            hook.remove()
        self._feed.close()

    def _begin(self, epoch: int) -> None:
        data, progress = self._job.recipe.data, self._replica.progress
        order = randomness.permutation(data.samples, progress.seed, epoch) if data.shuffle else None
        self._feed.begin(
            order, randomness.derive_seed(progress.seed, self._rank, progress.round, 1)
        )

    def _hand_in(self, awaits: Place) -> Release:
        window, self._window = self._window, None
        assert window is not None
        self.running, self._steps_ahead = False, 0
        busy_s, step_s, warm = self._clock.stop()
        self._check_for_steps(window)
        trained, _ = spans.cut(window.lease, window.samples)
        work = functools.partial(
            Work,
            trained=trained,
            busy_s=busy_s,
            data_s=self._session.diary.fetched_s - window.fetched_s,
            step_s=step_s,
            warm=warm,
            sums=self.meter.take(),
        )
        return self._session.report(awaits, work)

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
