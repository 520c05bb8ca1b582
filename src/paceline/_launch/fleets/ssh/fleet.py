"""Runs workers on the hosts of a cluster file, with ssh's pipes as the carrier."""

import contextlib
import threading
from collections.abc import Iterator

import msgspec

from paceline._launch.cluster.spec import where
from paceline._launch.fleets import messages as m
from paceline._launch.fleets.interface import Post
from paceline._launch.fleets.remote import AgentFleet, Host
from paceline._launch.fleets.ssh.shell import MAX_LOGINS, HostError, Shell
from paceline._launch.processes import reaper
from paceline._launch.processes.children import Children
from paceline._launch.request import Launch
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.errors import RunFailed, UsageError

_READY_S = 60.0  # An agent may hang on a driver or a mount, and its link may be cut.


class SshFleet(AgentFleet):
    """Logs in to each host. One that is down when a worker is to be restarted is tried again."""

    RETRY_S = 3.0
    LEAVE_S = reaper.GRACE_S + 1

    def __init__(
        self, launch: Launch, secret: bytes, port: int, children: Children, post: Post
    ) -> None:
        assert launch.cluster is not None
        self._launch, self._cluster, self._children = launch, launch.cluster, children
        self._secret, self._port = secret, port
        self._logins = threading.Semaphore(MAX_LOGINS)
        super().__init__(len(launch.cluster.hosts), post)

    def _connect(self, host: Host) -> "_SshConnection":
        shell = Shell(self._cluster, host.index, self._children, self._port)
        assignment = m.Assignment.of(
            self._launch,
            coordinator=shell.coordinator_address(self._secret),
            devices=shell.host.devices,
            host=shell.host.host,
            interface=shell.host.interface,
            max_batch=shell.host.max_batch,
            replaces=host.ready,
        )
        return _SshConnection(shell, assignment, self._logins)

    def _on_restart_failed(self, rank: int, error: Exception) -> None:
        if str(error) != str(self._host_of[rank].error):
            Terminal().warn(f"warning: {error} (trying again every {self.RETRY_S:g} s)")


class _SshConnection:
    """An `AgentConnection` over one ssh."""

    def __init__(self, shell: Shell, assignment: m.Assignment, logins: threading.Semaphore) -> None:
        self._shell, self._assignment, self._logins = shell, assignment, logins
        self.send, self.kill = shell.send, shell.kill
        self._ready = False

    def hang_up(self) -> None:
        if self._ready:
            self._shell.hang_up()
        else:
            self._shell.kill()

    def receive(self) -> Iterator[m.FromAgent]:
        shell = self._shell
        ready, self._ready = self._start_agent(), True
        yield ready
        with contextlib.suppress(EOFError, msgspec.DecodeError):
            while True:
                yield shell.read(m.FromAgent)
        raise RunFailed(f"lost its ssh to {shell.host.host} ({shell.explain_exit()})")

    def _start_agent(self) -> m.Ready:
        shell, former, answer = self._shell, self._assignment.replaces, None
        name, entry = shell.host.host, f"hosts[{shell.index}]"
        try:
            with self._logins:
                shell.start("paceline._launch.fleets.ssh.agent")
        except HostError as error:
            kind, key = (UsageError, f"{entry}.{error.key}") if error.key else (RunFailed, entry)
            raise kind(f"{where(shell.cluster, key)}: {error}") from None
        shell.send(self._assignment)
        with shell.deadline(_READY_S), contextlib.suppress(EOFError, msgspec.DecodeError):
            answer = shell.read(m.Ready | m.Refusal)
        if isinstance(answer, m.Ready) and (former is None or former.devices == answer.devices):
            return answer
        why = shell.explain_exit()
        if isinstance(answer, m.Refusal):
            raise UsageError(f"{where(shell.cluster, f'{entry}.{answer.key}')} {answer.text}")
        if isinstance(answer, m.Ready):
            devices = ", ".join(answer.devices)
            raise RunFailed(f"{name} now has other devices ({devices}), so its ranks do not fit it")
        raise RunFailed(f"the agent on {name} did not get ready: {why}")
