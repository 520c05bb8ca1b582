"""Times a window, and says when it is over."""

import time
from collections import deque

import torch

from paceline._protocol.messages import Window

# The host may queue this many steps ahead of a GPU. The GPU then never runs dry, and the host's
# clock is never far from the device's.
_STEPS_AHEAD = 2


class Clock:
    """One for the life of a worker. It times delivered steps: the wait for data and the compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._step_s: float | None = None  # From earlier windows.
        self._ever_stepped = False
        self._steps = 0
        self._started_at = self._timed_from = 0.0
        self._untimed = 0

    def start(self, window: Window, *, first_of_epoch: bool) -> None:
        self._window = window
        self._steps = self._untimed = 0
        self._warm = self._ever_stepped
        # The first step of an epoch waits for loader processes to start.
        self._skip_first = first_of_epoch or not self._ever_stepped
        self._started_at = self._timed_from = time.perf_counter()

    def stepped(self) -> bool:
        """Count a step. True if another would end too late."""
        self._steps += 1
        self._ever_stepped = True
        skip = self._skip_first and self._steps == 1
        if self._on_gpu:
            self._in_flight.append(torch.cuda.current_stream(self._device).record_event())
            self._drain(0 if skip else _STEPS_AHEAD)
        now = time.perf_counter()
        if skip:
            self._timed_from, self._untimed = now, 1
        window = self._window
        if window.deadline_s is None:
            return False
        timed = self._steps - self._untimed - len(self._in_flight)
        step_s = (now - self._timed_from) / timed if timed > 0 else self._step_s or 0.0
        ends_s = now - self._started_at + (len(self._in_flight) + 1) * step_s
        # Running over gains one step and keeps all the others waiting. It pays while the cohort
        # would do less than one step in that time.
        return ends_s > window.deadline_s + step_s / max(window.pace, 2.0)

    def stop(self) -> tuple[float, float | None, bool]:
        """The window's length, the time of one step, and whether that is past warm-up."""
        self._drain(0)
        now = time.perf_counter()
        busy_s = now - self._started_at
        if timed := self._steps - self._untimed:
            self._step_s = (now - self._timed_from) / timed
            return busy_s, self._step_s, True
        return busy_s, busy_s if self._steps else None, self._warm

    def _drain(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            self._in_flight.popleft().synchronize()
