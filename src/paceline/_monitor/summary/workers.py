"""Who has worked on a run, how much, and how fast."""

from msgspec import Struct

from paceline._protocol import records as r
from paceline._protocol.messages import Worker
from paceline._protocol.telemetry import Hardware, Resources, Slice

MAX_GONE = 256  # Workers that have left and are still listed.
_HALF_LIFE_S = 10.0  # Of what counts as recent.


class Tally(Struct):
    worker: Worker
    hardware: Hardware = Hardware()
    resources: Resources = Resources()  # The latest.
    gone: r.Cause | None = None
    samples: int = 0
    busy_s: float = 0.0
    present_s: float = 0.0  # The length of the rounds for which it was a member.
    recent_samples: float = 0.0
    recent_busy_s: float = 0.0
    spent: Slice = {}
    recently_spent: Slice = {}

    @property
    def idle_s(self) -> float:
        """The time in rounds that it did not spend on batches."""
        return max(0.0, self.present_s - self.busy_s)

    @property
    def speed(self) -> float | None:
        """Samples a second, while it is busy."""
        return self.recent_samples / self.recent_busy_s if self.recent_busy_s else None


class WorkerTotals(Struct):
    tallies: dict[int, Tally] = {}
    samples: int = 0  # Of all workers, listed or not.

    def add(self, record: r.Record) -> None:
        match record:
            case r.Opened(term=0):
                for tally in self.tallies.values():
                    tally.gone = tally.gone or "left"
            case r.Entered(worker, hardware):
                tally = self.tallies.setdefault(worker.rank, Tally(worker))
                tally.worker, tally.hardware, tally.gone = worker, hardware, None
            case r.Departed(worker, cause):
                self.tallies.setdefault(worker.rank, Tally(worker)).gone = cause
                gone = [rank for rank, tally in self.tallies.items() if tally.gone]
                for rank in gone[:-MAX_GONE]:
                    del self.tallies[rank]
            case r.Round():
                self._round(record)
            case r.Telemetry(rank) if rank in self.tallies:
                self._vitals(self.tallies[rank], record)

    def present(self) -> list[Tally]:
        return [tally for tally in self.tallies.values() if not tally.gone]

    def _round(self, record: r.Round) -> None:
        for member in self.present():
            member.present_s += record.duration_s
        for share in record.shares:
            self.samples += share.samples
            if tally := self.tallies.get(share.rank):
                kept = 0.5 ** (share.busy_s / _HALF_LIFE_S)
                tally.samples += share.samples
                tally.busy_s += share.busy_s
                tally.recent_samples = kept * tally.recent_samples + share.samples
                tally.recent_busy_s = kept * tally.recent_busy_s + share.busy_s

    @staticmethod
    def _vitals(tally: Tally, record: r.Telemetry) -> None:
        kept = 0.5 ** (sum(sum(each.values()) for each in record.slices) / _HALF_LIFE_S)
        recent = {activity: kept * s for activity, s in tally.recently_spent.items()}
        for each in record.slices:
            for activity, seconds in each.items():
                tally.spent[activity] = tally.spent.get(activity, 0.0) + seconds
                recent[activity] = recent.get(activity, 0.0) + seconds
        tally.resources, tally.recently_spent = record.resources, recent
