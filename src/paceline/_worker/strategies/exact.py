"""Exact steps: the workers split each batch, sum their gradients, and all take the same step."""

import contextlib
import itertools
import statistics
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline._protocol import spans
from paceline._protocol.errors import UsageError
from paceline._protocol.messages import Segment, SegmentReport, StepTimes, WindowReport
from paceline._protocol.progress import SyncPoint, closing, training
from paceline._protocol.spans import Spans
from paceline._worker.context import Batch, WorkerContext
from paceline._worker.session import Release, Session
from paceline._worker.strategies.reader import BatchReader


class Step(NamedTuple):
    """One optimizer step of the cohort, and this worker's parts of it."""

    samples: int
    parts: list[Spans]


def steps_of(order: Segment, most: int) -> Iterator[Step]:
    """The steps of a segment, with this worker's samples in parts of at most so many."""
    index, whole = order.group.index if order.group else 0, sum(order.counts)
    for batch in spans.split(order.lease, whole):
        size = spans.size(batch)
        counts = order.counts if size == whole else order.last_counts
        own, parts = spans.cut(spans.cut(batch, sum(counts[:index]))[1], counts[index])[0], []
        for left in range(-(-counts[index] // most), 0, -1):
            part, own = spans.cut(own, -(-spans.size(own) // left))
            parts.append(part)
        yield Step(size, parts)


@dataclass
class _OpenSegment:
    """A segment that has not been committed yet, and what has been done in it."""

    order: Segment
    upcoming: Iterator[Step]
    began_at: float
    fetched_s: float  # The time spent on fetching batches until then.
    steps: int = 0
    positions: int = 0  # Of the whole cohort in those steps,
    samples: int = 0  # and of this worker.
    updates: int = 0
    last_updates: int = 0  # Those of the latest step.
    times: deque[StepTimes] = field(default_factory=lambda: deque(maxlen=1000))
    over: bool = False
    aborted: bool = False  # The other workers may not know that it is over.
    timed_out: bool = False
    error: str | None = None


class ExactSteps:
    """The strategy for `exact`. A step needs no message: the sum carries the votes to stop.

    A worker's uncommitted state is the commit plus a number of whole steps, and is never rolled
    back. A step whose sum fails is given up, and the coordinator splits that batch anew.
    """

    def __init__(self, context: WorkerContext, session: Session) -> None:
        self.steps_ahead = 0
        self._should_step = False
        self._context, self._session = context, session
        self._replica, self._gradient = context.replica, context.cohort_gradient
        self._reader = BatchReader(context)
        self._script_asks = False  # It has read `should_step`.
        self._epoch = -1
        self._segment: _OpenSegment | None = None  # While it runs,
        self._uncommitted: _OpenSegment | None = None  # and until the next is opened.
        self._guards = contextlib.ExitStack()
        self._step: Step | None = None  # Until its sum has begun.
        self._parts_left = self._part_samples = 0
        session.before_saving(self._commit_alone)

    @property
    def should_step(self) -> bool:
        if self._part_samples:
            raise UsageError(
                "under policy exact, epoch.should_step is known only after run.backward(loss), "
                "which takes the place of loss.backward()"
            )
        self._script_asks = True
        return self._should_step

    def begin_epoch(self, epoch: int, release: Release) -> None:
        self._epoch = epoch
        self._open(release)

    def next_batch(self) -> Batch | None:
        if self._part_samples:
            self._gradient.refuse_foreign()
        if self._step and not self._parts_left:
            self._skip_step(self._step)
        while segment := self._segment:
            if self._parts_left or self._begin_step(segment):
                data, _, self._part_samples = self._reader.next()
                self._parts_left -= 1
                return Batch(data, self._part_samples)
            self._open(self._exchange(segment, training(self._epoch)))
        self._reader.end_epoch()
        return None

    def backward(self, loss: Any, weight: Any) -> None:
        if not self._part_samples:
            raise UsageError(
                "under policy exact, run.backward takes one loss for each part, and this is a "
                "second, as from a closure or a GAN; add the losses up, or use policy cadence"
            )
        samples, self._part_samples = self._part_samples, 0
        self._gradient.backward(loss, weight, samples)
        if self._step and not self._parts_left:
            self._should_step = self._sum(self._step, can_step=True) is not None

    def step_done(self) -> None:
        if not self._should_step:
            return
        if not (self._gradient.updates or self._script_asks):
            raise UsageError(
                "a step's gradients were not used, and policy exact clears them; step the "
                "optimizer if epoch.should_step, and to accumulate pass accumulate=N to Run"
            )
        self._count_step()

    def _count_step(self) -> None:
        segment, now = self._segment, self._context.now()
        assert segment is not None
        step, compute_s, sum_s, summed_at = self._summed
        samples = sum(map(spans.size, step.parts))
        if step.samples == sum(segment.order.counts):
            segment.times.append(StepTimes(samples, compute_s, sum_s, now - summed_at))
        segment.steps += 1
        segment.positions += step.samples
        segment.samples += samples
        segment.last_updates = self._gradient.updates
        segment.updates += segment.last_updates
        self._should_step = False
        self._context.meter.keep()

    def leave_epoch(self) -> None:
        if segment := self._segment:
            self._session.request_epoch_end(self._epoch)
            self._count_a_taken_step()
            segment.aborted = True
            self._exchange(segment, closing(self._epoch))
            self._reader.end_epoch()

    def close(self) -> None:
        self._segment = self._step = None
        self.steps_ahead = self._parts_left = self._part_samples = 0
        self._should_step = False
        self._guards.close()

    def _open(self, release: Release) -> None:
        if not isinstance(release, Segment):
            return
        context, job = self._context, self._context.job
        most = min(job.spec.data.batch_size, job.settings.max_batch or job.spec.data.batch_size)
        upcoming, loaded = itertools.tee(steps_of(release, most))
        self._reader.begin_pass(self._replica.progress.data_pass)
        context.feed.plan_batches(part for step in loaded for part in step.parts)
        context.meter.keep()
        self._guards.enter_context(self._gradient.guarded())
        self._replica.run_ahead()
        segment = _OpenSegment(release, upcoming, context.now(), context.activity.fetched_s)
        self._segment = self._uncommitted = segment

    def _begin_step(self, segment: _OpenSegment) -> bool:
        if segment.over or (step := next(segment.upcoming, None)) is None:
            return False
        if segment.steps and self._session.wants_commit:  # It asked after the last vote.
            segment.aborted = segment.order.group is not None
            return False
        progress = self._replica.progress
        self.steps_ahead = progress.stepped(segment.positions).step - progress.step
        self._replica.schedule.estimate(progress.step + self.steps_ahead, exact=True)
        self._options = self._replica.optimizers.options()
        self._gradient.begin_step(step.samples)
        self._step, self._parts_left = step, len(step.parts)
        self._step_began_at = self._context.now()
        return True

    def _sum(self, step: Step, *, can_step: bool) -> int | None:
        """Sum the step's gradients. Returns how many workers can take it, or None if it is off."""
        context, segment, self._step = self._context, self._segment, None
        assert segment is not None
        order, group = segment.order, segment.order.group
        context.queued_steps.add(most=0 if group else 2)
        began_at = context.now()
        ends = began_at > segment.began_at + order.deadline_s or not can_step
        ends = ends or self._session.wants_commit or context.inbox.has_news()

        def all_reduce(buffer: Any) -> bool:
            assert group is not None
            error = context.exchanger.sum(group, buffer, deadline := began_at + order.patience_s)
            segment.timed_out = error == "" and context.now() > deadline
            segment.error = (
                f"a sum took over {order.patience_s:g} s" if segment.timed_out else error
            )
            return error is None

        context.activity.switch_to("exchange" if group else "training")
        votes = ends, can_step, segment.last_updates
        totals = self._gradient.sum(all_reduce if group else None, votes)
        context.activity.switch_to("training")
        # Where some scripts stepped their optimizers and others did not, the models now differ.
        if totals is None or totals[2] != len(order.counts) * segment.last_updates:
            segment.over = segment.aborted = True
            self._gradient.clear()
            self._replica.optimizers.set_options(self._options)  # The script will set them again.
            if not segment.times:  # Or a very slow worker would never be measured.
                samples = sum(map(spans.size, step.parts))
                segment.times.append(StepTimes(samples, began_at - self._step_began_at, 0.0, 0.0))
            return None
        segment.over, now = totals[0] > 0, context.now()
        self._summed = step, began_at - self._step_began_at, now - began_at, now
        return totals[1]

    def _skip_step(self, step: Step) -> None:
        """The script went past its last part without `backward`, and so past its optimizer step.

        The other workers take the step, and this one is then brought up to date.
        """
        can_step = self._sum(step, can_step=False)
        if can_step == 0:
            if self._gradient.weight:
                warnings.warn(
                    "a step was left out, because no worker called run.backward on its last part; "
                    "to skip only a part, call run.backward(loss, weight=0)",
                    stacklevel=5,  # The script's batch loop.
                )
            self._count_step()
        elif can_step:
            self._context.meter.keep()
        self._gradient.clear()

    def _count_a_taken_step(self) -> None:
        if self._should_step and self._gradient.updates:
            self.step_done()

    def _exchange(self, segment: _OpenSegment, awaits: SyncPoint) -> Release:
        context, times = self._context, segment.times
        self._gradient.check_flags()
        self.close()
        context.queued_steps.wait()
        context.meter.drop_unkept()
        typical = StepTimes(*map(statistics.median, zip(*times, strict=True))) if times else None
        report = WindowReport(
            trained=spans.cut(segment.order.lease, segment.positions)[0],
            steps=segment.steps,
            busy_s=context.now() - segment.began_at,
            data_s=context.activity.fetched_s - segment.fetched_s,
            step_s=typical and typical.compute_s * sum(segment.order.counts) / typical.samples,
            sums=context.meter.take(),
            segment=SegmentReport(
                samples=segment.samples,
                updates=segment.updates,
                times=typical,
                aborted=segment.aborted,
                timed_out=segment.timed_out,
                error=segment.error,
            ),
        )
        self._session.report(awaits, report)
        return self._session.wait()

    def _commit_alone(self) -> None:
        """Commit the steps taken since the last commit, for a checkpoint that cannot wait for one.

        The optimizers have moved on, so their state no longer fits the committed weights.
        """
        segment, replica = self._uncommitted, self._replica
        if segment is None or not replica.is_ahead or self._gradient.updating:
            return
        if self._should_step and 0 < self._gradient.updates < len(replica.optimizers.all):
            return
        self._count_a_taken_step()
        replica.commit_alone(spans.cut(segment.order.lease, segment.positions)[0])
