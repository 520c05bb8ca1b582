"""Logs in to a host of a cluster, and sees its agent ready."""

import contextlib
import os
import threading
from collections.abc import Callable

import msgspec

from paceline._launch.children import Children
from paceline._launch.cluster.spec import where
from paceline._launch.fleets.ssh import orders as o
from paceline._launch.fleets.ssh.shell import HostError, Shell, blame
from paceline._launch.request import Launch
from paceline._protocol.errors import RunFailed, UsageError

AT_ONCE = 8  # A jump host's sshd turns away more than ten.
_READY_S = 60.0  # An agent may hang on a driver or a mount, and its link may be cut.


class Logins:
    """Each host's thread may use it at any time."""

    def __init__(
        self,
        launch: Launch,
        port: int,
        children: Children,
        approach: Callable[[Shell], o.Approach],
    ) -> None:
        assert launch.cluster is not None
        self._launch = launch
        self._cluster = launch.cluster
        self._port = port
        self._children = children
        self._approach = approach
        self._turns = threading.Semaphore(AT_ONCE)
        self._closed = False

    def open(self, index: int, former: o.Ready | None) -> tuple[Shell, o.Ready]:
        """`former` is from the host's last agent. Raises `UsageError` or `RunFailed`."""
        shell, answer = self._greeted(index), None
        shell.write(self._assignment(shell, former))
        with shell.deadline(_READY_S), contextlib.suppress(EOFError, msgspec.DecodeError):
            while isinstance(answer := shell.read(o.Report), o.Alive):
                pass
        if isinstance(answer, o.Ready) and (former is None or former.devices == answer.devices):
            return shell, answer
        name, said = shell.host.host, shell.last_words(shell.wait())
        if isinstance(answer, o.Unfit):
            field = f"hosts[{index}].{answer.key}"
            raise UsageError(f"{where(self._cluster, field)} {answer.text}")
        if isinstance(answer, o.Ready):
            devices = ", ".join(answer.devices)
            raise RunFailed(f"{name} now has other devices ({devices}), so its ranks do not fit it")
        raise RunFailed(f"the agent on {name} did not get ready: {said}")

    def close(self) -> None:
        """Hosts that still wait for their turn are left alone."""
        self._closed = True

    def _greeted(self, index: int) -> Shell:
        cluster = self._cluster
        with self._turns:
            if self._closed:
                raise RunFailed("the run has ended")
            try:
                shell = Shell(
                    cluster, index, "paceline._launch.fleets.ssh.agent", self._children, self._port
                )
                shell.await_greeting()
            except HostError as error:
                kind = UsageError if error.key else RunFailed
                raise kind(blame(cluster, index, error)) from None
        return shell

    def _assignment(self, shell: Shell, former: o.Ready | None) -> o.Assignment:
        launch, host = self._launch, shell.host
        return o.Assignment(
            host=host.host,
            approach=self._approach(shell),
            devices=host.devices,
            interface=host.interface,
            script=os.fsencode(launch.script),
            arguments=tuple(map(os.fsencode, launch.arguments)),
            flags=dict(launch.flags),
            dir=launch.dir,
            resume=launch.resume,
            replaces=former.agent if former else None,
        )
