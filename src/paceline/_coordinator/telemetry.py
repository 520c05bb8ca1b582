"""Passes on what workers say of themselves. No decision depends on any of it."""

from paceline._coordinator.outbox import Outbox
from paceline._coordinator.roster import Member, Roster
from paceline._protocol import records
from paceline._protocol.messages import Describe, Telemetry
from paceline._protocol.model import ModelView


class TelemetryRecorder:
    """All workers run one script and so describe the same things. Each is recorded once."""

    def __init__(self, out: Outbox, roster: Roster) -> None:
        self._out = out
        self._roster = roster
        self._metadata: dict[str, str] = {}
        self._model: ModelView | None = None
        self._model_from: Member | None = None

    def pulse(self, member: Member, pulse: Telemetry) -> None:
        worker = member.worker
        self._roster.usage.add(worker.rank, worker.host, worker.device, pulse.resources)
        self._out.emit(records.Telemetry(worker.rank, pulse.slices, pulse.resources))

    def describe(self, member: Member, told: Describe) -> None:
        if news := {k: v for k, v in told.metadata.items() if self._metadata.get(k) != v}:
            self._metadata |= news
            self._out.emit(records.Metadata(news))
        if told.model is None or told.model == self._model:
            return
        # Profiles differ from device to device, so one worker speaks for all while it lives.
        speaker = self._model_from
        if speaker is None or speaker is member or speaker not in self._roster:
            self._model, self._model_from = told.model, member
            self._out.emit(records.Model(told.model))
