"""Where the coordinator's effects are collected."""

import itertools
from dataclasses import dataclass

from msgspec.structs import replace

from paceline._coordinator.events import Effect, Hangup, Send
from paceline._protocol.messages import ToWorker
from paceline._protocol.records import Alert, AlertKind, Record

_COLLAPSE_S = 10.0
MAX_OPEN_ALERTS = 50


@dataclass
class _OpenAlert:
    """An alert whose repeats are being counted."""

    until: float
    latest: Alert
    repeats: int = 0


class Outbox:
    """Holds the time of the present event, and the effects that it has had so far."""

    def __init__(self, term: int) -> None:
        self.now = 0.0
        self._effects: list[Effect] = []
        self._alerts: dict[tuple[str, int | None], _OpenAlert] = {}
        self._ids = itertools.count((term << 40) + 1)

    def set_time(self, now: float) -> float:
        """Returns the time since the last event."""
        gap_s, self.now = now - self.now, now
        return gap_s

    def new_id(self) -> int:
        """A number above all that this coordinator or an earlier one has used."""
        return next(self._ids)

    def send(self, link: int, message: ToWorker) -> None:
        self._effects.append(Send(link, message))

    def hang_up(self, link: int) -> None:
        self._effects.append(Hangup(link))

    def emit(self, record: Record) -> None:
        self._effects.append(record)

    def alert(self, kind: AlertKind, text: str, rank: int | None = None) -> None:
        """Emit the first alert of a kind and rank at once. Its repeats follow as one, counted."""
        self.flush_alerts()
        alert = Alert(kind, text, rank)
        if (kind, rank) not in self._alerts and len(self._alerts) >= MAX_OPEN_ALERTS:
            text = f"more than {MAX_OPEN_ALERTS} alerts at once; others are left out"
            alert = Alert("overflow", text)
        if entry := self._alerts.get((alert.kind, alert.rank)):
            entry.latest = alert
            entry.repeats += 1
        else:
            self._alerts[alert.kind, alert.rank] = _OpenAlert(self.now + _COLLAPSE_S, alert)
            self.emit(alert)

    def flush_alerts(self, *, everything: bool = False) -> None:
        for key, entry in list(self._alerts.items()):
            if (everything or entry.until <= self.now) and self._alerts.pop(key).repeats:
                self.emit(replace(entry.latest, count=entry.repeats))

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
