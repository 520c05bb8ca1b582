"""Turns a plain loop's calls into records."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline._api.plain_loop.desk import Desk
from paceline._monitor.sinks.log import LogReader
from paceline._monitor.summary.summary import Summary
from paceline._protocol import records as r
from paceline._protocol.errors import UsageError
from paceline._protocol.messages import Describe
from paceline._protocol.sums import Metrics, Rollup, Sums, add_sums, rolled_up
from paceline._worker.meter import Meter

_POINT_INTERVAL_S = 1.0
_POINTS_TO_DOUBLE = 16  # Early on points come sooner: this many each time the steps double.


class Tracker:
    """It cannot see the batches, so it counts a new step whenever a name is logged again."""

    def __init__(self, desk: Desk, rollups: Mapping[str, Rollup], earlier: Summary) -> None:
        self.history: list[Metrics] = [epoch.metrics for epoch in earlier.epochs]
        self._desk = desk
        self._meter = Meter(rollups)
        self._at_epoch_end = Meter({})
        self._epoch = earlier.epochs[-1].epoch + 1 if earlier.epochs else 0
        self._step = self._epoch_from = self._point_from = sum(e.samples for e in earlier.epochs)
        self._round = 0
        self._sums: Sums = {}  # Of this epoch.
        self._in_step: set[str] = set()
        self._epoch_since = self._point_since = time.perf_counter()

    def open(
        self,
        epochs: int | None,
        steps_per_epoch: int | None,
        first_epoch: int | None,
        dashboard: int | str | None,
    ) -> None:
        self._epoch = self._epoch if first_epoch is None else first_epoch
        started = r.Started(
            workers=(),
            epochs=epochs,
            samples=steps_per_epoch,
            unit="step",
            epoch=self._epoch,
            step=self._step,
        )
        self._desk.open(started, dashboard)
        self._epoch_since = self._point_since = time.perf_counter()

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._in_step or not self._in_step.isdisjoint(values):
            enough = self._step - self._point_from > self._step // _POINTS_TO_DOUBLE
            if enough or time.perf_counter() > self._point_since + _POINT_INTERVAL_S:
                self._add_point()
            self._step += bool(values)
            self._in_step.clear()
        self._meter.add(values, 1)
        self._in_step.update(values)

    def log_tag(self, values: Mapping[str, Any]) -> None:
        self._meter.add(values, 1)

    def end_epoch(self, values: Mapping[str, Any], seconds: float | None) -> None:
        self._at_epoch_end.take()  # What a call that raised has left.
        self._at_epoch_end.add(values, 1)
        self._step = max(self._step, self._epoch_from + 1)  # Without `log`, an epoch is a step.
        self._add_point()
        metrics, now = (
            rolled_up(self._sums) | rolled_up(self._at_epoch_end.take()),
            time.perf_counter(),
        )
        self.history.append(metrics)
        record = r.Epoch(
            epoch=self._epoch,
            duration_s=now - self._epoch_since if seconds is None else seconds,
            metrics=metrics,
            samples=self._step - self._epoch_from,
        )
        self._epoch, self._epoch_from, self._sums = self._epoch + 1, self._step, {}
        self._epoch_since = self._point_since = now
        self._in_step.clear()
        self._desk.add(record)

    def describe(self, told: Describe) -> None:
        if told.metadata:
            self._desk.add(r.Metadata(told.metadata))
        if told.model:
            self._desk.add(r.Model(told.model))

    @contextlib.contextmanager
    def story(self) -> Iterator[Summary]:
        with self._desk.recorder.story() as story:
            yield story

    def close(self, ended: r.Ended) -> None:
        try:
            with contextlib.suppress(RuntimeError):  # After a CUDA error, nothing can be read.
                self._add_point()
        finally:
            self._desk.close(ended)

    def _add_point(self) -> None:
        if not (steps := self._step - self._point_from):
            return
        sums, now = self._meter.take(), time.perf_counter()
        self._sums, self._round = add_sums(self._sums, sums), self._round + 1
        duration_s = now - self._point_since
        self._point_from, self._point_since = self._step, now
        record = r.Round(
            round=self._round,
            epoch=self._epoch,
            step=self._step,
            steps=steps,
            trained=self._step - self._epoch_from,
            duration_s=duration_s,
            shares=(r.Share(0, steps, duration_s),),
            metrics=rolled_up(sums),
        )
        self._desk.add(record)


def story_before(folder: Path, first_epoch: int | None) -> Summary:
    """What a resumed `Monitor` takes over from the log."""
    try:
        story = LogReader(folder).story()
    except OSError as error:
        raise UsageError(f"cannot resume from {error.filename}: {error.strerror}") from None
    story.epochs = [e for e in story.epochs if first_epoch is None or e.epoch < first_epoch]
    return story
