"""Workers as Ray actors, as the launcher sees them."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from paceline._launch import output
from paceline._launch.fleets.interface import WorkerExit, never_started
from paceline._launch.fleets.ray.actor import Assignment, PacelineWorker, Report
from paceline._launch.fleets.ssh import orders as o
from paceline._launch.request import Launch, handed_on
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.errors import RunFailed
from paceline._protocol.settings import parse_settings

_POLL_S = 0.2
_ANSWER_S = 10.0  # To an order to kill.
_PATIENT_S = 15.0  # After this the user is told why nothing happens.


class Actors:
    """A `Fleet`. Each start takes a new actor, on whichever node Ray finds room."""

    def __init__(
        self,
        launch: Launch,
        approach: o.Approach,
        post: Callable[[WorkerExit], None],
        terminal: Terminal,
        *,
        count: int,
        gpu: bool,
    ) -> None:
        self._assignment = Assignment(
            approach=approach,
            rank=0,
            joiner=False,
            gpu=gpu,
            home=os.fsencode(Path.cwd()),
            script=os.fsencode(launch.script),
            arguments=tuple(map(os.fsencode, launch.arguments)),
            flags=dict(launch.flags),
            dir=launch.dir,
            resume=launch.resume,
            env=handed_on(),
        )
        self._post = post
        self._terminal = terminal
        self._timeout_s = parse_settings(launch.flags).formation_timeout
        self._since, self._has_told = time.monotonic(), False
        self._spare = [_Actor(gpu, post) for _ in range(count)]
        self._actors: dict[int, _Actor] = {}

    @property
    def running(self) -> Mapping[int, int]:
        return {rank: actor.pid for rank, actor in self._actors.items()}

    def size(self) -> int | None:
        """Known once Ray has placed them all."""
        if why := next((actor.death for actor in self._spare if actor.death), None):
            raise RunFailed(
                f"Ray could not start an actor ({why}); every node needs this version of Paceline"
            )
        placed, count = sum(actor.host is not None for actor in self._spare), len(self._spare)
        if placed == count:
            return count
        needs = "a GPU and a CPU" if self._assignment.gpu else "a CPU"
        state = f"Ray has placed {placed} of {count} workers, each of which needs {needs}"
        waited_s = time.monotonic() - self._since
        if waited_s > self._timeout_s:
            raise RunFailed(
                f"{state}, in {self._timeout_s:g} s; ask for fewer with --workers, or raise "
                "--formation-timeout"
            )
        if waited_s > _PATIENT_S and not self._has_told:
            self._has_told = True
            self._terminal.say(f"paceline: waiting; {state}")
        return None

    def start(self, rank: int, *, joiner: bool) -> None:
        actor = self._spare.pop(0) if self._spare else _Actor(self._assignment.gpu, self._post)
        self._actors[rank] = actor
        actor.assign(replace(self._assignment, rank=rank, joiner=joiner))

    def forget(self, ended: WorkerExit) -> None:
        self._actors.pop(ended.rank, None)

    def kill(self, rank: int) -> None:
        if actor := self._actors.get(rank):
            actor.kill()

    def tend(self, members: Collection[int], partition_s: float) -> None:
        """Ray itself gives up on a node that it cannot reach."""

    def close(self) -> None:
        actors = [*self._spare, *self._actors.values()]
        for actor in actors:
            actor.kill()
        deadline = time.monotonic() + _ANSWER_S + 2
        for actor in actors:
            actor.thread.join(max(0.0, deadline - time.monotonic()))


class _Abandoned(Exception):
    pass


class _Actor:
    """Its thread waits for a place and an assignment, and then follows the worker to its exit."""

    def __init__(self, gpu: bool, post: Callable[[WorkerExit], None]) -> None:
        self.host: str | None = None
        self.pid = 0
        self.death: str | None = None
        self._post = post
        self._assignment: Assignment | None = None
        self._assigned = threading.Event()
        self._killed_at: float | None = None
        remote: Any = ray.remote(PacelineWorker)
        self._handle = remote.options(num_cpus=1, num_gpus=int(gpu)).remote()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._assigned.set()

    def kill(self) -> None:
        self._killed_at = self._killed_at or time.monotonic()
        self._assigned.set()

    def _run(self) -> None:
        ended, how = None, "was given up"
        try:
            self.host = self._get(self._handle.host.remote(), patience_s=0.0)
            self._assigned.wait()
            if self._assignment:
                ended = self._follow(self._assignment)
        except RayError as error:
            self.death = str(error).strip().rpartition("\n")[2][:300]
            how = f"lost its Ray actor on {self.host}" if self.host else "got no Ray actor"
        except _Abandoned:
            pass
        with contextlib.suppress(RayError):
            ray.kill(self._handle)  # Its place may be the only one for its successor.
        self._assigned.wait()
        if self._assignment:
            self._post(ended or WorkerExit(self._assignment.rank, self.pid, -signal.SIGHUP, how))

    def _follow(self, assignment: Assignment) -> WorkerExit:
        self._get(self._handle.start.remote(msgspec.msgpack.encode(assignment)))
        while True:
            encoded = self._get(self._handle.reports.remote(self._killed_at is not None))
            for report in msgspec.msgpack.decode(encoded, type=list[Report]):
                match report:
                    case o.Spawned():
                        self.pid = report.pid
                    case o.Output(channel, data):
                        output.write(channel, data)
                    case o.Unfit():
                        text = f"the Ray node {self.host} {report.text}"
                        return never_started(assignment.rank, text, joiner=assignment.joiner)
                    case WorkerExit():
                        return report

    def _get(self, future: Any, patience_s: float = _ANSWER_S) -> Any:
        """It waits as long as Ray does, until the actor is to be killed."""
        while not ray.wait([future], timeout=_POLL_S)[0]:
            if self._killed_at is not None and time.monotonic() > self._killed_at + patience_s:
                raise _Abandoned
        return ray.get(future)
