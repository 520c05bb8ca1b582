"""Keeps a storm of alerts readable without losing count of it."""

from dataclasses import dataclass

from msgspec.structs import replace

from paceline._protocol.records import Alert

COLLAPSE_S = 10.0
MAX_OPEN = 50


@dataclass
class _Open:
    until: float
    latest: Alert
    repeats: int = 0


class Alerts:
    """The first alert of a kind and rank goes out at once. Its repeats follow as one, counted."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int | None], _Open] = {}

    def add(self, alert: Alert, now: float) -> list[Alert]:
        due = self.due(now)
        if (alert.kind, alert.rank) not in self._open and len(self._open) >= MAX_OPEN:
            alert = Alert("overflow", f"more than {MAX_OPEN} alerts at once; others are left out")
        if entry := self._open.get((alert.kind, alert.rank)):
            entry.latest = alert
            entry.repeats += 1
            return due
        self._open[alert.kind, alert.rank] = _Open(now + COLLAPSE_S, alert)
        return [*due, alert]

    def due(self, now: float) -> list[Alert]:
        expired = [key for key, entry in self._open.items() if entry.until <= now]
        entries = [self._open.pop(key) for key in expired]
        return [replace(entry.latest, count=entry.repeats) for entry in entries if entry.repeats]
