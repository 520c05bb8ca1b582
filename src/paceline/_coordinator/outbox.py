"""Where the coordinator's parts put their effects, and learn the time."""

import itertools
import math

from paceline._coordinator.alerts import Alerts
from paceline._coordinator.events import Effect, Hangup, Send
from paceline._protocol.messages import ToWorker
from paceline._protocol.records import Alert, AlertKind, Record


class Outbox:
    def __init__(self, term: int) -> None:
        self.now = 0.0
        self._effects: list[Effect] = []
        self._alerts = Alerts()
        self._ids = itertools.count((term << 40) + 1)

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
        self._effects += self._alerts.add(Alert(kind, text, rank), self.now)

    def flush_alerts(self, *, everything: bool = False) -> None:
        self._effects += self._alerts.due(math.inf if everything else self.now)

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
