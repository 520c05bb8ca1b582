"""Tells `paceline join` which workers a run has left behind at its end."""

import contextlib
import threading
import time

from paceline._monitor.summary.status import Status, read_status
from paceline._protocol.configs import Endpoint
from paceline._protocol.errors import PeerError
from paceline._protocol.messages import StatusReply, StatusRequest
from paceline._transport.dial import Connection
from paceline._transport.frames import Refused

_CONNECT_S = 30.0
_POLL_S = 0.5
_REDIAL_S = 1.0


class Lookout:
    """It keeps an `StatusRequest` open, which a coordinator answers again when the run ends."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._end: tuple[float, Status] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="paceline-lookout", daemon=True).start()

    def left_behind(self, grace_s: float) -> set[int]:
        """The ranks that neither finished nor took their leave, once the end is so long ago."""
        if self._end is None or time.monotonic() < self._end[0] + grace_s:
            return set()
        status = self._end[1]
        spared = ("left", "present") if status.phase == "completed" else ("left",)
        return {member.rank for member in status.members if member.state not in spared}

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._await_the_end()
            except (ConnectionRefusedError, Refused):
                return  # A launcher keeps its port from one coordinator to the next, so it is gone.
            except (OSError, PeerError):
                self._closed.wait(_REDIAL_S)

    def _await_the_end(self) -> None:
        with contextlib.closing(Connection(self._endpoint, _CONNECT_S)) as connection:
            connection.send(StatusRequest())
            while not self._closed.is_set():
                for message in connection.receive(_POLL_S):
                    if isinstance(message, StatusReply):
                        self._take(read_status(message.status_json))

    def _take(self, status: Status) -> None:
        if status.phase not in ("starting", "training"):
            self._end = time.monotonic(), status
            self._closed.set()
