"""Where other threads and signal handlers leave word for the training thread."""

import os
import queue
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass

from paceline._protocol import messages as m
from paceline._protocol.errors import FAILED_STATUS

_SUSPENDED_S = 3.0


@dataclass(frozen=True)
class Orphaned:
    reason: str


Item = m.ToWorker | m.Leave | Orphaned


class Inbox:
    """It also watches the training thread, which shows that it is alive by calling `touch`."""

    def __init__(self, stall_timeout_s: float, *, evictable: bool) -> None:
        self._waiting = False  # The training thread waits for others, and so cannot be stuck.
        self._reported_touch: float | None = None  # The last one before a stall was reported.
        self._evictable = evictable
        self._stall_timeout_s = stall_timeout_s
        self._queue: queue.SimpleQueue[Item] = queue.SimpleQueue()  # Safe in a signal handler.
        self._seen: deque[Item] = deque()
        self.thread = threading.get_ident()
        self._touched_at = self._checked_at = time.monotonic()

    def put(self, item: Item) -> None:
        self._queue.put(item)
        stuck = self._evictable and self._reported_touch is not None
        if stuck and isinstance(item, m.Dismiss | Orphaned):
            os._exit(FAILED_STATUS)  # The thread that could exit in good order never will.

    def has_news(self) -> bool:
        self._touched_at = time.monotonic()
        return bool(self._seen) or not self._queue.empty()

    def touch(self) -> None:
        self._touched_at = time.monotonic()

    def take(self) -> Item:
        """Wait for the next item. The link sees to it that one comes."""
        if self._seen:
            return self._seen.popleft()
        self._waiting = True
        try:
            return self._queue.get()
        finally:
            self.touch()
            self._waiting = False

    def has_verdict(self) -> bool:
        return any(isinstance(item, m.Dismiss | Orphaned) for item in self._seen)

    def take_signals(self) -> list[m.Leave]:
        self._look()
        signals = [item for item in self._seen if isinstance(item, m.Leave)]
        for item in signals:
            self._seen.remove(item)
        return signals

    def has_command(self) -> bool:
        """Whether something has come that makes a running exchange pointless."""
        self.touch()
        self._look()
        return any(not isinstance(item, m.Leave | m.EndWindow) for item in self._seen)

    def newly_stuck(self) -> m.Crash | None:
        now = time.monotonic()
        if now > self._checked_at + _SUSPENDED_S:
            self.touch()  # This thread did not run either, so the whole process was suspended.
        self._checked_at = now
        waiting, touched_at = self._waiting, self._touched_at
        in_time = now < touched_at + self._stall_timeout_s
        if waiting or in_time or touched_at == self._reported_touch:
            return None
        self._reported_touch = touched_at
        frame = sys._current_frames().get(self.thread)
        stack = "".join(traceback.format_stack(frame, limit=30)) if frame else "(it has ended)"
        error = f"made no progress for {self._stall_timeout_s:g} s (stall_timeout)"
        return m.Crash(error, stack.rstrip())

    def _look(self) -> None:
        while not self._queue.empty():
            self._seen.append(self._queue.get())
