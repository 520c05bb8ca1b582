"""What a launcher needs of whatever starts its workers: this host, ssh, or an engine."""

from collections.abc import Collection, Mapping
from typing import Protocol

from msgspec import Struct

from paceline._launch.script.bootstrap import Failure
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS

EXIT_GRACE_S = 10.0  # From the end of a run, for the workers that did not finish it to exit.


class WorkerExit(Struct, frozen=True, tag=True):
    rank: int
    pid: int
    code: int
    how: str  # As in "rank 3 was killed by SIGKILL".
    failure: Failure | None = None
    undead: bool = False  # Its process is still there, and will never be heard from again.


def never_started(rank: int, why: str, *, joiner: bool) -> WorkerExit:
    """For a worker whose host is not fit to run it."""
    code = FAILED_STATUS if joiner else USAGE_STATUS
    return WorkerExit(rank, 0, code, "could not start", Failure("usage", why, why))


class Fleet(Protocol):
    """It posts one `WorkerExit` for each `start`. Only the launcher's main loop calls it."""

    @property
    def running(self) -> Mapping[int, int]:
        """The process id of each rank from `start` until `forget`, or 0 while it is not known."""

    def size(self) -> int | None:
        """How many workers there are, or None until that is known. Raises if it never will be."""

    def start(self, rank: int, *, joiner: bool) -> None: ...

    def forget(self, ended: WorkerExit) -> None: ...

    def kill(self, rank: int) -> None: ...

    def tend(self, members: Collection[int], partition_s: float) -> None:
        """Called several times a second, with the ranks that the coordinator has."""

    def close(self) -> None: ...


class Obituaries:
    """Fifty workers that hit one bug show its traceback once."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._shown: set[str] = set()

    def show(self, ended: WorkerExit) -> None:
        failure = ended.failure
        if ended.undead:
            self._terminal.warn(f"warning: rank {ended.rank} {ended.how}")
        if failure and failure.kind == "script" and failure.origin not in self._shown:
            self._shown.add(failure.origin)
            self._terminal.warn(f"the script failed on rank {ended.rank}:\n{failure.text}")
