"""The launcher's one queue: its threads and its signal handlers post, and its main loop reads."""

import contextlib
import queue
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.keeper import CoordinatorExit
from paceline._protocol.records import Record

_POLL_S = 0.1


@dataclass(frozen=True)
class Signal:
    signum: int


News = Record | CoordinatorExit | WorkerExit | Signal


class Mailbox:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[News] = queue.SimpleQueue()

    def post(self, news: News) -> None:
        self._queue.put(news)

    def next(self) -> News | None:
        """None if nothing came for a moment, so that the caller can look at its deadlines."""
        try:
            return self._queue.get(timeout=_POLL_S)
        except queue.Empty:
            return None

    @contextlib.contextmanager
    def receiving_signals(self) -> Iterator[None]:
        signums = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            signums.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            signums = []  # Python gives them only to the main one.
        before = {n: signal.signal(n, lambda got, _: self.post(Signal(got))) for n in signums}
        try:
            yield
        finally:
            for signum, handler in before.items():
                signal.signal(signum, handler)
