"""The batch loop of one epoch: the hot path, and the windows around it."""

import functools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from paceline._data import randomness
from paceline._data.indexed import IndexedFeed
from paceline._data.source import DataSource
from paceline._protocol import run_length, spans
from paceline._protocol.job import Job
from paceline._protocol.messages import Window, WindowReport
from paceline._protocol.progress import SyncPoint, closing, training
from paceline._state.replica import Replica
from paceline._worker.clock import Clock
from paceline._worker.meter import Meter
from paceline._worker.session import Leading, Release, Session

_STEPS_A_SCALER_MAY_SKIP = 16  # It halves its scale on each, from 2**16.

_T = TypeVar("_T")


@dataclass
class _OpenWindow:
    order: Window
    optimizer_steps: int  # The count when it opened,
    fetched_s: float  # and the time spent on fetching batches until then.
    behind: int = 0  # Steps of a window that is still being exchanged. This one is then a lead.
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


def lookahead(source: DataSource, job: Job) -> int:
    """The steps that the loader prefetches from a lease."""
    return -(-source.prefetch // job.spec.accumulate)


class Loop:
    """Runs each epoch's batches in turn. Between two steps it may hand in a window."""

    def __init__(
        self,
        job: Job,
        replica: Replica,
        session: Session,
        source: DataSource,
        rank: int,
        meter: Meter,
    ) -> None:
        self.meter = meter
        self.running = False  # The script is inside the batch loop.
        self.latest_epoch: int | None = None  # The last whose first batch was asked for.
        self.should_step = True
        self.batch_samples = 0
        self._job = job
        self._replica = replica
        self._session = session
        self._feed = source.feed(replica.weights.device, self._on_skip)
        self._lookahead = lookahead(source, job)
        self._rank = rank
        self._clock = Clock(replica.weights.device)
        self._window: _OpenWindow | None = None
        self._steps_ahead = 0
        self._optimizer_steps = self._stepless_positions = 0
        self._warned = False
        self._data_pass: int | None = None  # The one that the feed is on.
        self._hooks = [o.register_step_post_hook(self._count) for o in replica.optimizers.all]

    @property
    def steps_ahead(self) -> int:
        """The cohort's steps since the last commit: an estimate."""
        return self._steps_ahead

    def batches(self, epoch: int) -> Iterator[Any]:
        replica, session, feed, clock = self._replica, self._session, self._feed, self._clock
        job, fetch = self._job, self._fetch
        replica.drop_repeated_edits(before=training(epoch))
        window = self._open(session.meet(training(epoch)))
        self.latest_epoch, first = epoch, True
        while window:
            order, progress = window.order, replica.progress
            self._begin(progress.data_pass)
            left = run_length.epoch_left(job, progress)
            last_step = (left - 1) // progress.effective_batch if left else sys.maxsize
            feed.plan(window.unused, progress.trained)
            clock.start(order, first_of_epoch=first)
            self._window, self.running, first = window, True, False
            while window.steps < order.steps:
                if (window.steps and (session.stop or session.save)) or not fetch(feed.has_more):
                    break
                done = window.behind + window.steps
                self._steps_ahead = min(int(done * order.pace), last_step)
                replica.schedule.estimate(progress.step + self._steps_ahead, exact=order.pace == 1)
                window.steps += 1
                self.should_step, in_group = False, job.spec.accumulate
                while not self.should_step:
                    batch, positions, self.batch_samples = fetch(feed.next)
                    in_group -= 1
                    self.should_step = not in_group or not fetch(feed.has_more)
                    window.positions += positions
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
        if not replica.progress.pass_continues:
            feed.rest()
            self._get_ahead()

    def leave(self) -> None:
        """End the epoch for everyone, if the script has left its loop before the end."""
        if (window := self._window) is None:
            return
        assert self.latest_epoch is not None
        self._session.left_epoch = self.latest_epoch
        self._shut(window)
        if window := self._rejoin(window) if window.behind else window:
            self._hand_in(window, closing(self.latest_epoch))
        if not self._replica.progress.pass_continues:
            self._feed.rest()

    def close(self) -> None:
        self._window = None
        self.running, self._steps_ahead = False, 0
        for hook in self._hooks:
            hook.remove()
        self._feed.close()

    def _fetch(self, action: Callable[[], _T]) -> _T:
        diary = self._session.diary
        asked_at = diary.fetching_since = time.perf_counter()
        result = action()
        diary.fetching_since = None
        diary.fetched_s += time.perf_counter() - asked_at
        return result

    def _on_skip(self) -> None:
        """Getting to a lease in a long stream can take minutes, and is no sign of being stuck."""
        if self._window and not self._window.behind:
            self._session.attend()
        self._session.inbox.touch()

    def _get_ahead(self) -> None:
        """Persistent loader processes can work on the next lap during the script's own code."""
        job, progress, feed = self._job, self._replica.progress, self._feed
        if not isinstance(feed, IndexedFeed) or not feed.can_get_ahead:
            return
        goes_on = progress.stage == "closing" and run_length.has_another_epoch(job, progress)
        if goes_on and job.settings.policy != "sync":
            self._begin(progress.next_pass)
            count = self._lookahead * job.spec.effective_batch
            feed.get_ahead(spans.starter(self._rank, count, progress.size or 0))

    def _begin(self, data_pass: int) -> None:
        if data_pass != self._data_pass:
            progress = self._replica.progress
            own_seed = randomness.seed_for("loading", progress.seed, self._rank, progress.round)
            self._feed.begin(data_pass, progress.seed, own_seed)
            self._data_pass = data_pass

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

    def _hand_in(self, window: _OpenWindow, awaits: SyncPoint) -> _OpenWindow | None:
        self._check_for_steps(window)
        void, heads = self._feed.findings()
        work = functools.partial(
            WindowReport,
            trained=window.trained,
            steps=window.steps,
            void=void,
            heads=heads,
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
        return self._open(lead, behind=window.steps)

    def _rejoin(self, lead: _OpenWindow) -> _OpenWindow | None:
        """The lead becomes the beginning of the next window, or else is rolled back."""
        release, kept = self._session.rejoin(lead.trained)
        if kept and isinstance(release, Window):
            lead.order, lead.behind = release, 0
            return lead
        self.meter.take()
        return self._open(release)

    def _check_for_steps(self, window: _OpenWindow) -> None:
        if self._optimizer_steps > window.optimizer_steps:
            self._stepless_positions = 0
            return
        self._stepless_positions += window.positions
        enough = _STEPS_A_SCALER_MAY_SKIP * self._job.spec.effective_batch
        enough = min(enough, self._replica.progress.size or enough)
        if self._stepless_positions >= enough and not self._warned:
            self._warned = True
            warnings.warn(
                "a whole window of batches passed without optimizer.step(); they count as "
                "trained. To accumulate gradients, pass accumulate=N to Run and step when "
                "epoch.should_step",
                stacklevel=4,
            )

    def _count(self, *_: object) -> None:
        self._optimizer_steps += 1
