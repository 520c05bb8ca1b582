"""The worker processes on this host."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec

from paceline._launch.bootstrap import Failure
from paceline._launch.children import Children, Process
from paceline._launch.devices import Device
from paceline._launch.output import copy_lines
from paceline._monitor.terminal import Terminal
from paceline._protocol.ticket import TICKET_VARIABLE, Door, Ticket

_OUTPUT_GRACE_S = 2.0
_KILL_GRACE_S = 10.0


@dataclass(frozen=True)
class Launch:
    """What the command line asked for."""

    script: str
    arguments: tuple[str, ...]
    devices: tuple[Device, ...]
    flags: Mapping[str, str] = field(default_factory=dict)
    dir: str | None = None
    resume: bool = False
    max_restarts: int = 0


@dataclass(frozen=True)
class WorkerExit:
    rank: int
    pid: int
    code: int
    failure: Failure | None


class Workers:
    def __init__(
        self,
        launch: Launch,
        door: Door,
        children: Children,
        terminal: Terminal,
        post: Callable[[WorkerExit], None],
    ) -> None:
        self.running: dict[int, Process] = {}  # By rank, until `forget` is called.
        self._launch = launch
        self._door = door
        self._children = children
        self._terminal = terminal
        self._post = post
        self._devices: dict[int, Device] = {}
        self._killed_at: dict[int, float] = {}
        self._shown: set[str] = set()

    def start(self, rank: int, device: Device, *, joiner: bool) -> None:
        launch = self._launch
        ticket = Ticket(
            door=self._door,
            rank=rank,
            device=device.in_worker,
            label=device.label,
            home=str(Path.cwd()),
            dir=launch.dir,
            resume=launch.resume,
            joiner=joiner,
        )
        environment = device.environment(os.environ, len(launch.devices))
        environment[TICKET_VARIABLE] = msgspec.json.encode(ticket).decode()
        environment.setdefault("PYTHONUNBUFFERED", "1")
        report = tempfile.TemporaryFile()  # noqa: SIM115 (the watching thread closes it)
        process = self._children.start(
            "paceline._launch.bootstrap",
            [str(report.fileno()), launch.script, *launch.arguments],
            env=environment,
            pass_fds=[report.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.running[rank], self._devices[rank] = process, device
        threading.Thread(target=self._watch, args=(rank, process, report), daemon=True).start()

    def restart(self, rank: int) -> None:
        self.start(rank, self._devices[rank], joiner=True)

    def forget(self, ended: WorkerExit) -> None:
        """Take note of an exit, and show the script's traceback unless it has been seen."""
        self.running.pop(ended.rank, None)
        self._killed_at.pop(ended.rank, None)
        failure = ended.failure
        if failure and failure.kind == "script" and failure.origin not in self._shown:
            self._shown.add(failure.origin)
            self._terminal.warn(f"the script failed on rank {ended.rank}:\n{failure.text}")

    def signal(self, signum: int) -> None:
        """Signal each worker, but not the loader processes that it still needs."""
        for process in self.running.values():
            process.send_signal(signum)

    def kill(self, rank: int) -> None:
        self._children.signal(self.running[rank], signal.SIGKILL)
        self._killed_at.setdefault(rank, time.monotonic())

    def give_up_on_the_unkillable(self) -> None:
        """A process that is stuck in a driver or on a dead mount outlasts even SIGKILL."""
        for rank, killed_at in list(self._killed_at.items()):
            process = self.running[rank]
            if time.monotonic() > killed_at + _KILL_GRACE_S and process.returncode is None:
                del self._killed_at[rank], self.running[rank]
                self._terminal.warn(
                    f"warning: rank {rank} (process {process.pid}) cannot be killed"
                )

    def kill_all(self) -> None:
        for rank in self.running:
            self.kill(rank)

    def _watch(self, rank: int, process: Process, report: IO[bytes]) -> None:
        prefix = f"[{rank}] ".encode()
        copiers = [
            threading.Thread(target=copy_lines, args=(source, target, prefix), daemon=True)
            for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        ]
        for copier in copiers:
            copier.start()
        code = self._children.wait(process)
        for copier in copiers:
            copier.join(_OUTPUT_GRACE_S)
        with report:
            report.seek(0)
            try:
                failure = msgspec.json.decode(report.read(), type=Failure)
            except msgspec.DecodeError:
                failure = None
        self._post(WorkerExit(rank, process.pid, code, failure))
