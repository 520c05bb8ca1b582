"""Workers that are gone: whether they may be back, and whether too many have gone."""

from dataclasses import dataclass

from paceline._coordinator.cohort.roster import Member
from paceline._coordinator.run_state import RunState

REDIAL_S = 2.0  # Time enough for a live worker whose link broke to be back.


@dataclass
class _Absence:
    """A lost member that is not known to be dead."""

    member: Member
    since: float
    counted: bool
    silent: bool  # On another host, that may be the network, and it keeps trying for longer.


class LostWorkers:
    """Counts failures. A broken link counts only if its worker has died, or is slow to redial."""

    def __init__(self, run: RunState, launched: int) -> None:
        self.latest = "a worker is missing"  # What became of the last to go.
        self._out, self._roster, self._settings = run.out, run.roster, run.job.settings
        self._launched = launched
        self._absent: dict[tuple[int, int], _Absence] = {}  # By rank and process id.

    def may_return(self, *, soon: bool = False) -> list[Member]:
        """Lost members that hold a model and are not known to be dead."""
        return [
            absence.member
            for absence in self._absent.values()
            if absence.member.progress and (not soon or self._out.now < absence.since + REDIAL_S)
        ]

    def left(self, what: str) -> None:
        self.latest = what

    def dead(self, what: str) -> None:
        self.latest = what
        self._roster.add_failures(1)

    def absent(self, member: Member, what: str, *, evicted: bool) -> None:
        self.latest = what
        self._roster.add_failures(evicted)
        self._absent[member.rank, member.worker.pid] = _Absence(
            member, self._out.now, evicted, evicted
        )

    def returned(self, rank: int, pid: int) -> None:
        self._absent.pop((rank, pid), None)

    def exited(self, rank: int, pid: int) -> None:
        if absence := self._absent.pop((rank, pid), None):
            self._roster.add_failures(not absence.counted)

    def tick(self) -> None:
        now, patience_s = self._out.now, max(REDIAL_S, self._settings.heartbeat_timeout)
        for key, absence in list(self._absent.items()):
            if not absence.counted and now >= absence.since + REDIAL_S:
                absence.counted = True
                self._roster.add_failures(1)
            cut_off = absence.silent and absence.member.route.relay
            if now >= absence.since + (self._settings.partition_s if cut_off else patience_s):
                del self._absent[key]

    def limit_crossed(self, still_to_come: int) -> str | None:
        least, most = self._settings.min_workers, self._settings.max_failures
        redialling = sum(not absence.counted for absence in self._absent.values())
        if least > 1 and len(self._roster) + still_to_come + redialling < least:
            return f"{self.latest}, which leaves fewer than min_workers ({least})"
        allowed = most * self._launched if isinstance(most, float) else most
        if allowed is not None and self._roster.failures > allowed:
            return f"{self.latest}, which is more failures than max_failures ({most})"
        return None
