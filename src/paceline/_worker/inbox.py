"""The queue through which other threads and signal handlers reach the training thread."""

import os
import queue
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from paceline._protocol import messages as m
from paceline._protocol.errors import FAILED_STATUS

_SUSPENDED_S = 3.0


@dataclass(frozen=True)
class Orphaned:
    """The link has given up on reaching a coordinator."""

    reason: str


Item = m.ToWorker | m.Leave | Orphaned


class Inbox:
    """Holds commands and signals in order, and notices when the training thread stops looking."""

    def __init__(
        self, now: Callable[[], float], stall_timeout_s: float, *, evictable: bool
    ) -> None:
        self.window_came_at = 0.0
        self._now = now
        self._stall_timeout_s = stall_timeout_s
        self._evictable = evictable
        self._queue: queue.SimpleQueue[Item] = queue.SimpleQueue()  # Safe in a signal handler.
        self._seen: deque[Item] = deque()
        self._waiting = False  # The training thread waits for others, and so cannot be stuck.
        self._reported_touch: float | None = None  # The last one before a stall was reported.
        self.watch_this_thread()

    def watch_this_thread(self) -> None:
        self.thread = threading.get_ident()
        self._touched_at = self._checked_at = self._now()

    def put(self, item: Item) -> None:
        if isinstance(item, m.Window):
            self.window_came_at = self._now()
        self._queue.put(item)
        stuck = self._evictable and self._reported_touch is not None
        if stuck and isinstance(item, m.Dismiss | Orphaned):
            os._exit(FAILED_STATUS)  # The thread that could exit in good order never will.

    def touch(self) -> None:
        """Show that the training thread is making progress."""
        self._touched_at = self._now()

    def has_news(self) -> bool:
        self._touched_at = self._now()
        return bool(self._seen) or not self._queue.empty()

    def has_dismissal(self) -> bool:
        return any(isinstance(item, m.Dismiss | Orphaned) for item in self._look())

    def has_command(self) -> bool:
        """Whether something has come that makes a running exchange pointless."""
        self.touch()
        return any(not isinstance(item, m.Leave | m.EndWindow) for item in self._look())

    def take(self) -> Item:
        """Wait for the next item."""
        if self._seen:
            return self._seen.popleft()
        self._waiting = True
        try:
            return self._queue.get()
        finally:
            self.touch()
            self._waiting = False

    def take_signals(self) -> list[m.Leave]:
        signals = [item for item in self._look() if isinstance(item, m.Leave)]
        for item in signals:
            self._seen.remove(item)
        return signals

    def newly_stuck(self) -> m.Crash | None:
        """From another thread: a report with the training thread's stack, once for each stall."""
        now = self._now()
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

    def _look(self) -> deque[Item]:
        while not self._queue.empty():
            self._seen.append(self._queue.get())
        return self._seen
