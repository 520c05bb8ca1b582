"""Who may enter the run, and when it has everyone that it needs to begin."""

import itertools
from collections.abc import Collection

from paceline._coordinator.roster import Roster
from paceline._protocol.errors import UsageError
from paceline._protocol.job import folder_differences, job_differences
from paceline._protocol.messages import Hello


class Formation:
    """The first worker to say hello defines the job, and starts the clock for the others."""

    def __init__(self, first: Hello, expected: Collection[int], launched: int, now: float) -> None:
        self.job = first.job
        self.missing = set(expected)
        self.after_restart = False  # Some worker has trained under an earlier coordinator.
        self._first = first
        self._launched = launched
        self._since = now

    @property
    def _timeout_s(self) -> float:
        settings = self.job.settings
        return settings.heartbeat_timeout if self.after_restart else settings.formation_timeout

    def arrived(self, hello: Hello) -> None:
        self.missing.discard(hello.worker.rank)
        if hello.standing.progress and hello.standing.progress.commit:
            self.after_restart = True

    def is_overdue(self, now: float) -> bool:
        return now > self._since + self._timeout_s

    def complaint(self) -> str:
        ranks = ", ".join(map(str, sorted(self.missing)))
        return (
            f"rank{'s' * (len(self.missing) > 1)} {ranks} did not reach `paceline.Run` within "
            f"{self._timeout_s:g} s of {self._first.worker}; if the script needs longer to start, "
            "raise formation_timeout"
        )

    def check(self, hello: Hello, roster: Roster) -> None:
        """Raise `UsageError` if this worker cannot be a member."""
        worker, settings = hello.worker, self.job.settings
        differences = job_differences(hello.job, self.job)
        if hello.standing.folder is None and hello.standing.progress is not None:
            differences = itertools.chain(differences, folder_differences(hello.job, self.job))
        if difference := next(differences, None):
            raise UsageError(difference.explain(str(worker), str(self._first.worker)))
        settings.check_cohort(self._launched)
        if settings.shares and worker.rank >= len(settings.shares):
            raise UsageError(f"{worker} has no share of the work: the run has fixed shares")
        others = [member.worker for member in roster if member.worker != worker]
        if twin := next((other for other in others if other.rank == worker.rank), None):
            raise UsageError(f"rank {worker.rank} is taken by process {twin.pid} on {twin.host}")
        if settings.backend == "nccl":
            if worker.gpu is None:
                raise UsageError(
                    f"backend nccl needs a CUDA device and a torch with NCCL for every worker, "
                    f"but {worker} runs on {worker.device} without; use backend auto"
                )
            if sharer := next((other for other in others if other.gpu == worker.gpu), None):
                raise UsageError(
                    f"backend nccl needs a GPU for each worker, but {worker} and {sharer} share "
                    "one; use backend auto"
                )
