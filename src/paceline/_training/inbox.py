"""Where other threads and signal handlers leave word for the training thread."""

import os
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from paceline._protocol import messages as m
from paceline._protocol.errors import FAILED_STATUS


@dataclass(frozen=True)
class Orphaned:
    reason: str


Item = m.ToWorker | m.Leave | Orphaned


class Inbox:
    """It also watches the training thread, which shows that it is alive by calling `touch`."""

    def __init__(self, stall_timeout_s: float) -> None:
        self.waiting = False  # The training thread waits for others, and so cannot be stuck.
        self.stuck = False
        self._stall_timeout_s = stall_timeout_s
        self._queue: queue.SimpleQueue[Item] = queue.SimpleQueue()  # Safe in a signal handler.
        self._seen: deque[Item] = deque()
        self._thread = threading.get_ident()
        self._touched_at = time.monotonic()

    def put(self, item: Item) -> None:
        self._queue.put(item)
        if self.stuck and isinstance(item, m.Dismiss | Orphaned):
            os._exit(FAILED_STATUS)  # The thread that could exit in good order never will.

    def has_news(self) -> bool:
        self._touched_at = time.monotonic()
        return bool(self._seen) or not self._queue.empty()

    def touch(self) -> None:
        self._touched_at = time.monotonic()

    def take(self, while_idle: Callable[[], None]) -> Item:
        """Wait for the next item. The link sees to it that one comes."""
        while not self._seen:
            self.waiting = True
            try:
                self._seen.append(self._queue.get(timeout=1.0))
            except queue.Empty:
                while_idle()
            finally:
                self.touch()
                self.waiting = False
        return self._seen.popleft()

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
        return any(not isinstance(item, m.Leave | m.Close) for item in self._seen)

    def newly_stuck(self) -> m.Crash | None:
        idle_s = time.monotonic() - self._touched_at
        if self.stuck or self.waiting or idle_s < self._stall_timeout_s:
            return None
        self.stuck = True
        frame = sys._current_frames().get(self._thread)
        stack = "".join(traceback.format_stack(frame, limit=30)) if frame else "(it has ended)"
        error = f"made no progress for {self._stall_timeout_s:g} s (stall_timeout)"
        return m.Crash(error, stack.rstrip())

    def _look(self) -> None:
        while not self._queue.empty():
            self._seen.append(self._queue.get())
