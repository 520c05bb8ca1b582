"""The hosts of a cluster, as the launcher sees them: one agent on each, at the end of an ssh."""

import contextlib
import itertools
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping

import msgspec

from paceline._launch import output, reaper
from paceline._launch.children import Children
from paceline._launch.cluster.spec import Cluster
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.fleets.ssh import orders as o
from paceline._launch.fleets.ssh.logins import Logins
from paceline._launch.fleets.ssh.shell import Shell, is_local
from paceline._launch.request import Launch
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.configs import Address
from paceline._protocol.errors import RunFailed, UsageError

_PING_S = 1.0
_REDIAL_S = 3.0
_ANSWER_S = 10.0  # To an order to kill.
_SUSPENDED_S = 3.0
_TIDY_S = 3.0  # For agents to exit, before their ssh is killed.


def listen_address(cluster: Cluster) -> Address:
    """Where all hosts come through ssh, the coordinator need not be open to the network."""
    named = cluster.coordinator.host or cluster.coordinator.port
    direct = any(not host.tunnel and not is_local(host) for host in cluster.hosts)
    return Address("" if named or direct else "127.0.0.1", cluster.coordinator.port or 0)


def approach(cluster: Cluster, shell: Shell, secret: bytes, port: int) -> o.Approach:
    named = "127.0.0.1" if is_local(shell.host) else cluster.coordinator.host
    return o.Approach(
        secret=secret,
        port=port,
        names=(named or socket.gethostname(),),
        after_ssh_client=not named,
        tunnel=shell.tunnel,
    )


class Hosts:
    """A `Fleet`. Ranks follow the order of the cluster's hosts."""

    def __init__(
        self,
        launch: Launch,
        secret: bytes,
        port: int,
        children: Children,
        post: Callable[[WorkerExit], None],
    ) -> None:
        cluster = launch.cluster
        assert cluster is not None
        self._logins = Logins(
            launch, port, children, lambda shell: approach(cluster, shell, secret, port)
        )
        self._hosts = [_Host(index, self._logins, post) for index in range(len(cluster.hosts))]
        self._homes: dict[int, _Host] = {}  # By rank.
        self._tended_at = time.monotonic()

    @property
    def running(self) -> Mapping[int, int]:
        return {rank: pid for host in self._hosts for rank, pid in host.running.copy().items()}

    def size(self) -> int | None:
        if any(host.ready is None and host.failure is None for host in self._hosts):
            return None
        if failures := [host.failure for host in self._hosts if host.failure]:
            kind = UsageError if all(isinstance(f, UsageError) for f in failures) else RunFailed
            raise kind("\n".join(map(str, failures)))
        ranks = itertools.count()
        for host in self._hosts:
            assert host.ready is not None
            own = list(itertools.islice(ranks, len(host.ready.devices)))
            host.first_rank = own[0]
            self._homes |= dict.fromkeys(own, host)
        return len(self._homes)

    def start(self, rank: int, *, joiner: bool) -> None:
        self._homes[rank].start(rank, joiner=joiner)

    def forget(self, ended: WorkerExit) -> None:
        self._homes[ended.rank].running.pop(ended.rank, None)

    def kill(self, rank: int) -> None:
        self._homes[rank].kill(rank)

    def tend(self, members: Collection[int], partition_s: float) -> None:
        now = time.monotonic()
        suspended, self._tended_at = now > self._tended_at + _SUSPENDED_S, now
        for host in self._hosts:
            host.tend(members, partition_s, excused=suspended)

    def close(self) -> None:
        self._logins.close()
        connected = [host for host in self._hosts if host.hang_up()]
        deadline = time.monotonic() + _TIDY_S
        for host in connected:
            host.thread.join(max(0.0, deadline - time.monotonic()))


class _Host:
    """Its thread logs in, reads the agent's reports, and logs in again if a worker is wanted."""

    def __init__(self, index: int, logins: Logins, post: Callable[[WorkerExit], None]) -> None:
        self.ready: o.Ready | None = None  # From its latest agent.
        self.failure: Exception | None = None  # Of the first login.
        self.first_rank = 0
        self.running: dict[int, int] = {}
        self._index = index
        self._logins = logins
        self._post = post
        self._changed = threading.Condition()  # Guards all that follows.
        self._shell: Shell | None = None  # While an agent is ready.
        self._wanted: dict[int, o.Start] = {}  # For the next agent.
        self._out: set[int] = set()  # Started by the present agent.
        self._stranded: dict[int, tuple[float, str]] = {}  # By a lost one: since when, and why.
        self._killing: set[int] = set()
        self._heard_at = self._pinged_at = 0.0
        self._closed = False
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def start(self, rank: int, *, joiner: bool) -> None:
        with self._changed:
            self.running[rank] = 0
            self._wanted[rank] = o.Start(rank, self.first_rank, joiner)
            if self._shell is None and not joiner:
                self._report_gone(rank, "lost its host")
            self._send_starts()
            self._changed.notify()

    def kill(self, rank: int) -> None:
        with self._changed:
            if rank in self._wanted or rank in self._stranded:
                self._report_gone(rank, "lost its host")
            elif self._shell and rank in self._out - self._killing:
                self._killing.add(rank)
                self._shell.write(o.Kill(rank))

    def tend(self, members: Collection[int], partition_s: float, *, excused: bool) -> None:
        now = time.monotonic()
        with self._changed:
            for rank, (since, how) in list(self._stranded.items()):
                # Without ssh its agent still lets it commit and leave, which takes a moment.
                if rank not in members or now > since + reaper.GRACE_S + 1:
                    self._report_gone(rank, how)
            if self._shell is None:
                return
            self._heard_at = now if excused else self._heard_at
            if now > self._heard_at + (_ANSWER_S if self._killing else partition_s):
                self._shell.kill()
            elif now > self._pinged_at + _PING_S:
                self._pinged_at = now
                self._shell.write(o.Ping(partition_s))

    def hang_up(self) -> bool:
        """Returns whether there was an agent to tell."""
        with self._changed:
            self._closed = True
            if self._shell:
                self._shell.hang_up()
            self._changed.notify()
            return self._shell is not None

    def _run(self) -> None:
        complaint = None
        while True:
            try:
                self._follow(*self._logins.open(self._index, self.ready))
                complaint = None
            except (UsageError, RunFailed) as error:
                if self.ready is None:
                    self.failure = error
                    return
                if self._wanted and not self._closed and str(error) != complaint:
                    complaint = str(error)
                    Terminal().warn(f"warning: {complaint} (trying again every {_REDIAL_S:g} s)")
            with self._changed:
                self._changed.wait_for(lambda: self._closed, _REDIAL_S)
                self._changed.wait_for(lambda: self._closed or self._wanted)
                if self._closed:
                    return

    def _follow(self, shell: Shell, ready: o.Ready) -> None:
        with self._changed:
            self._shell, self.ready, self._heard_at = shell, ready, time.monotonic()
            self._send_starts()
            if self._closed:
                shell.hang_up()
        with contextlib.suppress(EOFError, msgspec.DecodeError):
            while True:
                report = shell.read(o.Report)
                self._heard_at = time.monotonic()
                if isinstance(report, o.Output):
                    output.write(report.channel, report.data)
                else:
                    self._take(report)
        how = f"lost its ssh to {shell.host.host} ({shell.last_words(shell.wait())})"
        with self._changed:
            self._stranded |= dict.fromkeys(self._out, (time.monotonic(), how))
            self._shell, self._out, self._killing = None, set(), set()

    def _take(self, report: o.Report) -> None:
        with self._changed:
            match report:
                case o.Spawned(rank, pid):
                    self.running[rank] = pid
                case WorkerExit(rank, pid) if rank in self._out and self.running[rank] == pid:
                    self._out.remove(rank)
                    self._killing.discard(rank)
                    self._post(report)

    def _send_starts(self) -> None:
        while self._shell and self._wanted:
            rank = min(self._wanted)
            self._out.add(rank)
            self._shell.write(self._wanted.pop(rank))

    def _report_gone(self, rank: int, how: str) -> None:
        self._wanted.pop(rank, None)
        self._stranded.pop(rank, None)
        self._post(WorkerExit(rank, self.running[rank], -signal.SIGHUP, how))
