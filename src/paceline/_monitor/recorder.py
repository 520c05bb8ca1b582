"""Takes a run's records to its log, its story, its dashboard and its report."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline._monitor.sinks import exports
from paceline._monitor.sinks.log import MAX_BYTES, LogReader, Recap, RecordLog
from paceline._monitor.sinks.view import Viewer
from paceline._monitor.summary.summary import Summary
from paceline._protocol import records as r
from paceline._protocol.errors import UsageError

if TYPE_CHECKING:
    from paceline._monitor.sinks.dashboard import Dashboard

_PATIENCE_S = 60.0
_REPORT_INTERVAL_S = 600.0
_FIRST_REPORT_S = 30.0  # It doubles, so that a run which is killed early has a report too.


class Recorder:
    """Nothing here raises, and `add` waits for no reader. What goes wrong is left in `troubles`.

    One thread at a time may call it, but for `story`, which any may.
    """

    def __init__(self, folder: Path | None, max_log_bytes: int = MAX_BYTES) -> None:
        self._folder = folder
        self._log = RecordLog(folder, max_log_bytes) if folder else None
        self._log_works = self._story_works = self._report_works = True
        self._log_has_gap = False
        self._troubles: deque[r.Alert] = deque()
        self._story = Summary()
        self._lock = threading.Lock()  # Guards the story.
        self._backlog: deque[tuple[r.Record, float]] = deque()  # Came while the story was in use.
        self._dashboard: Dashboard | None = None
        self._reporter: threading.Thread | None = None
        self._reported_at = time.monotonic()
        self._report_interval_s = _FIRST_REPORT_S
        self._report_is_stale = True
        with contextlib.suppress(OSError):  # Writing will fail too, and say why.
            if folder and (earlier := LogReader(folder)):
                # A long log takes seconds to read, and the workers should not wait for that.
                self._lock.acquire()
                _start(self._replay, earlier)

    def add(self, record: r.Record) -> None:
        now = time.time()
        self._write(record, now)
        self._backlog.append((record, now))
        if self._lock.acquire(blocking=False):
            try:
                self._catch_up()
                self._recap_if_due(now)
            finally:
                self._lock.release()
        self._report_is_stale = True
        overdue = time.monotonic() > self._reported_at + self._report_interval_s
        idle = self._reporter is None or not self._reporter.is_alive()
        if idle and (overdue or isinstance(record, r.Ended)):
            self._reported_at = time.monotonic()
            self._report_interval_s = min(_REPORT_INTERVAL_S, 2 * self._report_interval_s)
            # From Python 3.12 no thread starts at exit. `close` then writes the report.
            with contextlib.suppress(RuntimeError):
                self._reporter = _start(self._report)

    def troubles(self) -> Iterator[r.Alert]:
        while self._troubles:
            yield self._troubles.popleft()

    @contextlib.contextmanager
    def summary(self) -> Iterator[Summary]:
        """Raises `TimeoutError` if it stays in use, as by code that a signal handler cut into."""
        if not self._lock.acquire(timeout=_PATIENCE_S):
            raise TimeoutError("the run's records are in use; try `paceline report`")
        try:
            self._catch_up()
            yield self._story
        finally:
            self._lock.release()

    def serve(self, address: int | str, secret: bytes) -> r.Serving | None:
        """Start the dashboard. A token, if it needs one, follows from `secret`."""
        from paceline._monitor.sinks.dashboard import Dashboard  # aiohttp is slow to import.

        try:
            self._dashboard = Dashboard(address, secret, self._update)
        except UsageError as error:
            self._troubles.append(r.Alert("dashboard", f"{error}; the run goes on without it"))
            return None
        return r.Serving(self._dashboard.url, self._dashboard.address)

    def close(self) -> None:
        if self._reporter:
            self._reporter.join()
        if self._report_is_stale:
            self._report()
        if self._dashboard:
            self._dashboard.close()
        if self._log:
            self._log.close()

    def _update(self, viewer: Viewer) -> dict[str, Any]:
        with self.summary() as story:
            return viewer.update(story, live=True)

    def _write(self, record: r.Record, now: float) -> None:
        if self._log:
            with self._minding_the_log():
                self._log.write(record, now)
            self._log_has_gap |= not self._log_works

    def _recap_if_due(self, now: float) -> None:
        if self._log and self._log.full:
            with self._minding_the_log():
                self._log.start_afresh(self._story, now)
                self._log_has_gap = False
        elif self._log and self._log_has_gap and self._log_works:
            with self._minding_the_log():
                self._log.write(Recap(self._story), now)
                self._log_has_gap = False

    @contextlib.contextmanager
    def _minding_the_log(self) -> Iterator[None]:
        assert self._log is not None
        worked, self._log_works = self._log_works, True
        try:
            yield
        except OSError as error:
            self._log_works = False
            if worked:
                self._complain(f"cannot write {self._log.path}: {error.strerror}")

    def _catch_up(self) -> None:
        while self._backlog:
            try:
                self._story.add(*self._backlog.popleft())
            except Exception as error:
                if self._story_works:
                    self._complain(f"the dashboard and the report miss a record: {error!r}")
                self._story_works = False

    def _replay(self, earlier: LogReader) -> None:
        try:
            self._story = earlier.story()
            for text in earlier.complaints:
                self._complain(text)
        except Exception as error:
            self._complain(f"the report leaves out what the log had before: {error}")
        finally:
            self._lock.release()

    def _report(self) -> None:
        if self._folder is None:
            return
        self._report_is_stale = False
        try:
            exports.save(self._folder / exports.REPORT, exports.page(self._update(Viewer())))
            self._report_works = True
        except Exception as error:
            if self._report_works:
                self._complain(str(error))
            self._report_works = False

    def _complain(self, text: str) -> None:
        self._troubles.append(r.Alert("log", text))


def _start(target: Any, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="paceline-recorder", daemon=True)
    thread.start()
    return thread
