"""Who has worked on a run, how much, and how fast."""

from msgspec import Struct, field

from paceline._protocol import records as r
from paceline._protocol.messages import Worker
from paceline._protocol.telemetry import Hardware, Resources, Slice, add_slice

_MAX_GONE = 256  # Workers that have left and are still listed.
_HALF_LIFE_S = 10.0  # Of what counts as recent.


class WorkerStats(Struct):
    """One worker's hardware, latest readings and running totals."""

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
    """The statistics of each worker that is in the run or has left it of late."""

    by_rank: dict[int, WorkerStats] = field(default_factory=dict, name="tallies")
    samples: int = 0  # Of all workers, listed or not.

    def add(self, record: r.Record) -> None:
        match record:
            case r.Opened(term=0):
                for stats in self.by_rank.values():
                    stats.gone = stats.gone or "left"
            case r.Entered(worker, hardware):
                stats = self.by_rank.setdefault(worker.rank, WorkerStats(worker))
                stats.worker, stats.hardware, stats.gone = worker, hardware, None
            case r.Departed(worker, cause):
                self.by_rank.setdefault(worker.rank, WorkerStats(worker)).gone = cause
                gone = [rank for rank, stats in self.by_rank.items() if stats.gone]
                for rank in gone[:-_MAX_GONE]:
                    del self.by_rank[rank]
            case r.Round():
                self._add_round(record)
            case r.Telemetry(rank) if rank in self.by_rank:
                self._add_telemetry(self.by_rank[rank], record)

    def present(self) -> list[WorkerStats]:
        return [stats for stats in self.by_rank.values() if not stats.gone]

    def _add_round(self, record: r.Round) -> None:
        for member in self.present():
            member.present_s += record.duration_s
        for share in record.shares:
            self.samples += share.samples
            if stats := self.by_rank.get(share.rank):
                kept = 0.5 ** (share.busy_s / _HALF_LIFE_S)
                stats.samples += share.samples
                stats.busy_s += share.busy_s
                stats.recent_samples = kept * stats.recent_samples + share.samples
                stats.recent_busy_s = kept * stats.recent_busy_s + share.busy_s

    @staticmethod
    def _add_telemetry(stats: WorkerStats, record: r.Telemetry) -> None:
        kept = 0.5 ** (sum(sum(each.values()) for each in record.slices) / _HALF_LIFE_S)
        recent = {activity: kept * s for activity, s in stats.recently_spent.items()}
        for each in record.slices:
            add_slice(stats.spent, each)
            add_slice(recent, each)
        stats.resources, stats.recently_spent = record.resources, recent
