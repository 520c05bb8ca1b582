"""Measures where a worker's time goes, and sends that at intervals with its sensors' readings."""

import threading
import time
from collections.abc import Callable

from paceline._monitor.sensors import Sensors
from paceline._protocol.messages import Telemetry
from paceline._protocol.telemetry import Activity, Slice, add_slice

_INTERVAL_S = 1.0
_FIRST_INTERVAL_S = 0.125  # It doubles, so that a short run has readings too.
_FINEST_S = 0.05  # Shorter intervals share a slice, which bounds the size of a message.


class ActivityTimer:
    """Times the training thread's activities. Any thread may take what has been timed."""

    def __init__(self, activity: Activity) -> None:
        # These two are set for each batch, without the lock.
        self.fetching_since: float | None = None
        self.fetched_s = 0.0
        self._activity = activity
        self._since = time.perf_counter()
        self._counted_s = 0.0  # Of the time spent fetching.
        self._slices: list[Slice] = []
        self._lock = threading.RLock()

    def switch_to(self, activity: Activity) -> None:
        with self._lock:
            if activity != self._activity:
                self._close_interval()
                self._activity = activity

    def take(self) -> tuple[Slice, ...]:
        with self._lock:
            self._close_interval()
            slices, self._slices = self._slices, []
        return tuple({name: round(s, 5) for name, s in each.items()} for each in slices)

    def _close_interval(self) -> None:
        # In this order, a fetch that ends meanwhile is counted late, and never twice.
        fetched_s, since = self.fetched_s, self.fetching_since
        now = time.perf_counter()
        length_s, self._since = now - self._since, now
        data_s = 0.0
        if self._activity == "training":
            fetched_s += now - since if since else 0.0
            data_s = min(length_s, max(0.0, fetched_s - self._counted_s))
            self._counted_s += data_s
        last = self._slices[-1] if self._slices else None
        if last is None or max(length_s, sum(last.values())) >= _FINEST_S:
            self._slices.append(last := {})
        if length_s > data_s:
            add_slice(last, {self._activity: length_s - data_s})
        if data_s:
            add_slice(last, {"data": data_s})


class TelemetrySender:
    """Sends telemetry from its own thread, so that a slow GPU driver delays no heartbeat."""

    def __init__(
        self, timer: ActivityTimer, sensors: Sensors, send: Callable[[Telemetry], None]
    ) -> None:
        self._timer = timer
        self._sensors = sensors
        self._send = send
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="paceline-telemetry", daemon=True)

    def start(self) -> None:
        self._timer.take()
        self._thread.start()

    def send_now(self) -> None:
        """Send one now, unless one is on its way."""
        if self._lock.acquire(blocking=False):
            try:
                resources = self._sensors.read()
                self._send(Telemetry(self._timer.take(), resources))
            finally:
                self._lock.release()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_INTERVAL_S)

    def _run(self) -> None:
        interval_s = _FIRST_INTERVAL_S
        while not self._stopped.wait(interval_s):
            self.send_now()
            interval_s = min(_INTERVAL_S, 2 * interval_s)
