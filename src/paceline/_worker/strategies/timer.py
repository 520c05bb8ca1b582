"""Times a window, and says when it is over."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline._device import QueuedSteps
    from paceline._protocol.messages import Window

# The host may queue this many steps ahead of a GPU. The GPU then never runs dry, and the host's
# clock is never far from the device's.
_MOST_QUEUED = 2


class WindowTimer:
    """Measures a worker's steps, with their wait for data and without warm-up."""

    def __init__(self, now: Callable[[], float], queued: QueuedSteps) -> None:
        self._now = now
        self._queued = queued
        self._step_s: float | None = None  # From earlier windows.
        self._ever_stepped = False

    def start(self, window: Window, *, first_of_epoch: bool) -> None:
        self._window = window
        self._steps = self._untimed = 0
        self._warm = self._ever_stepped
        # The first step of an epoch waits for loader processes to start.
        self._skip_first = first_of_epoch or not self._ever_stepped
        self._started_at = self._timed_from = self._now()

    def step_done(self) -> bool:
        """Count a step. True if another would end too late."""
        self._steps += 1
        self._ever_stepped = True
        skip = self._skip_first and self._steps == 1
        queued = self._queued.add(most=0 if skip else _MOST_QUEUED)
        now, window = self._now(), self._window
        if skip:
            self._timed_from, self._untimed = now, 1
        if window.deadline_s is None:
            return False
        timed = self._steps - self._untimed - queued
        step_s = (now - self._timed_from) / timed if timed > 0 else self._step_s or 0.0
        ends_s = now - self._started_at + (queued + 1) * step_s
        # Running over gains one step and keeps all the others waiting. It pays while the cohort
        # would do less than one step in that time.
        return ends_s > window.deadline_s + step_s / max(window.pace, 2.0)

    def stop(self) -> tuple[float, float | None, bool]:
        """The window's length, the time of one step, and whether that is past warm-up."""
        self._queued.wait()
        now = self._now()
        busy_s = now - self._started_at
        if timed := self._steps - self._untimed:
            self._step_s = (now - self._timed_from) / timed
            return busy_s, self._step_s, True
        return busy_s, busy_s if self._steps else None, self._warm
