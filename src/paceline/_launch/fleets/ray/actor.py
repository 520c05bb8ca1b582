"""What runs in a Ray actor: a relay, and one worker as a process of its own."""

import contextlib
import os
import queue
import socket
import threading
from pathlib import Path

import msgspec
from msgspec import Struct

from paceline._launch import outpost
from paceline._launch.children import Children
from paceline._launch.devices import Device
from paceline._launch.echoes import Channel
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.fleets.local import Workers
from paceline._launch.fleets.ssh import orders as o
from paceline._launch.request import Launch
from paceline._launch.script import lookup
from paceline._protocol.errors import RunFailed

Report = o.Unfit | o.Spawned | o.Output | WorkerExit

_POLL_S = 0.5
_MAX_UNSENT = 64  # Pieces of output. Beyond it the worker waits, as it would on a full pipe.


class Assignment(Struct, frozen=True, kw_only=True):
    approach: o.Approach
    rank: int
    joiner: bool
    gpu: bool
    home: bytes  # These three as the system has them: they need not be text.
    script: bytes
    arguments: tuple[bytes, ...]
    flags: dict[str, str]
    dir: str | None
    resume: bool
    env: dict[str, str]


class PacelineWorker:
    """Ray shows this name. Its methods take and return encoded messages, which Ray only carries."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MAX_UNSENT)
        self._workers: Workers | None = None

    def host(self) -> str:
        return socket.gethostname()

    def start(self, encoded: bytes) -> None:
        assignment = msgspec.msgpack.decode(encoded, type=Assignment)
        home, script = Path(os.fsdecode(assignment.home)), os.fsdecode(assignment.script)
        # Failing that, the actor is already in its copy of the Ray job's working_dir.
        if home.is_dir() and not lookup.obstacle(script, home):
            os.chdir(home)
        if lookup.obstacle(script, Path.cwd()):
            text = (
                f"has no {lookup.title(script)} in {home}; put the project there on every node, "
                "or send it along with `ray job submit --working-dir`"
            )
            self._reports.put(o.Unfit("script", text))
            return
        try:
            self._start(assignment, script)
        except RunFailed as error:
            text = f"{error}; give --listen an address and a port that it can reach"
            self._reports.put(o.Unfit("listen", text))

    def reports(self, kill: bool) -> bytes:
        """What has happened since the last call, which may be nothing."""
        if self._workers:
            for rank in self._workers.running if kill else ():
                self._workers.kill(rank)
            self._workers.tend()
        reports: list[Report] = []
        with contextlib.suppress(queue.Empty):
            while len(reports) < _MAX_UNSENT:
                reports.append(report := self._reports.get(not reports, _POLL_S))
                if isinstance(report, o.Output):
                    self._room.release()
                elif isinstance(report, WorkerExit):
                    self._stack.close()
        return msgspec.msgpack.encode(reports)

    def _start(self, assignment: Assignment, script: str) -> None:
        os.environ.update(assignment.env)
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES") if assignment.gpu else None
        device = Device(f"cuda:{gpu if gpu.isdecimal() else 0}", gpu) if gpu else Device("cpu")
        arguments = tuple(map(os.fsdecode, assignment.arguments))
        launch = Launch(
            script, arguments, (device,), assignment.flags, assignment.dir, assignment.resume
        )
        addresses, secret = outpost.candidates(assignment.approach), assignment.approach.secret
        relayed = outpost.relayed(addresses, secret, self.host(), assignment.flags)
        endpoint, post = self._stack.enter_context(relayed)
        self._workers = workers = Workers(
            launch,
            endpoint,
            self._stack.enter_context(Children()),
            self._reports.put,
            first_rank=assignment.rank,
            outpost=post,
            write=self._write,
        )
        workers.start(assignment.rank, joiner=assignment.joiner)
        self._reports.put(o.Spawned(assignment.rank, workers.running[assignment.rank]))

    def _write(self, channel: Channel, data: bytes) -> None:
        self._room.acquire()
        self._reports.put(o.Output(channel, data))
