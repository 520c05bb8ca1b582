"""Who may enter the run, and when it has everyone that it needs to begin."""

import itertools
from collections.abc import Set

from paceline._coordinator.membership.lost_workers import REDIAL_S
from paceline._coordinator.roster import Member, Roster
from paceline._protocol.configs import ExpectedWorkers
from paceline._protocol.errors import UsageError
from paceline._protocol.job import folder_differences, job_differences
from paceline._protocol.messages import Hello, Worker


class Admission:
    """The first worker to say hello defines the job, and starts the clock for the others."""

    def __init__(self, first: Hello, muster: ExpectedWorkers, now: float) -> None:
        self.job = first.job
        self.missing: dict[int, Worker | None] = dict.fromkeys(muster.starting)
        self.missing |= {worker.rank: worker for worker in muster.former}
        self.earlier_failures = 0
        self.after_restart = False  # Some worker has trained under an earlier coordinator.
        self._first = first
        self._scripts = {first.script}
        self._launched = muster.launched
        self._term = muster.term
        self._since = now

    @property
    def _timeout_s(self) -> float:
        settings = self.job.settings
        return settings.heartbeat_timeout if self.after_restart else settings.formation_timeout

    def arrived(self, hello: Hello) -> None:
        self.missing.pop(hello.worker.rank, None)
        if hello.session.progress and hello.session.progress.commit:
            self.after_restart = True
            self.earlier_failures = max(self.earlier_failures, hello.session.progress.failures)

    def expects(self, rank: int, pid: int) -> bool:
        former = self.missing.get(rank)
        return rank in self.missing and (former is None or former.pid == pid)

    def awaits_a_model(self, roster: Roster, departing: Set[Member], now: float) -> bool:
        """A worker that was dialling again when the last coordinator died is in no muster, and may
        be the only one who can go on. Those who are `departing` cannot wait long for it."""
        if not self._term or any(each.progress and each not in departing for each in roster):
            return False
        patience_s = REDIAL_S if roster.any_with_a_model() else self.job.settings.heartbeat_timeout
        return now <= self._since + patience_s

    def is_overdue(self, now: float) -> bool:
        return now > self._since + self._timeout_s

    def complaint(self) -> str:
        ranks = ", ".join(map(str, sorted(self.missing)))
        return (
            f"rank{'s' * (len(self.missing) > 1)} {ranks} did not reach `paceline.Run` within "
            f"{self._timeout_s:g} s of {self._first.worker}; if the script needs longer to start, "
            "raise formation_timeout"
        )

    def other_script(self, hello: Hello) -> str | None:
        """A warning, once for each version of the script beyond the first."""
        if hello.script is None or hello.script in self._scripts:
            return None
        self._scripts.add(hello.script)
        return f"the script of {hello.worker} differs from that of {self._first.worker}"

    def check(self, hello: Hello, roster: Roster) -> None:
        """Raise `UsageError` if this worker cannot be a member."""
        worker, settings = hello.worker, self.job.settings
        differences = job_differences(hello.job, self.job)
        if hello.session.folder is None and hello.session.progress is not None:
            differences = itertools.chain(differences, folder_differences(hello.job, self.job))
        if difference := next(differences, None):
            raise UsageError(difference.explain(str(worker), str(self._first.worker)))
        settings.check_cohort(self._launched)
        if settings.shares and worker.rank >= len(settings.shares):
            raise UsageError(f"{worker} has no share of the work: the run has fixed shares")
        others = [member.worker for member in roster if member.worker != worker]
        if twin := next((other for other in others if other.rank == worker.rank), None):
            raise UsageError(f"rank {worker.rank} is taken by process {twin.pid} on {twin.host}")
        if hello.route.tunnel and settings.backend in ("gloo", "nccl"):
            raise UsageError(
                f"{worker} is behind a tunnel, which backend {settings.backend} cannot use; use "
                "backend auto or hub"
            )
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
