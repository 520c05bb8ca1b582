"""Supervises workers that torchrun or srun has started."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from paceline._launch.fleets import messages as m
from paceline._launch.fleets.interface import Post, WorkerExit
from paceline._launch.fleets.remote import Connection, Received, RemoteFleet
from paceline._launch.fleets.torchrun_slurm.placement import Placement
from paceline._protocol.configs import Endpoint
from paceline._protocol.errors import FAILED_STATUS, RunFailed
from paceline._protocol.records import Ended
from paceline._transport.wire import pipe, tls
from paceline._transport.wire.streams import EventLoopThread, Stream, serve

_LATE_S = 30.0  # For a rank to register, once the others have gone.
_LEAVE_S = 30.0  # From the run's end, for each worker to leave its `Run`.
_OUTCOME_S = 0.5  # A worker can hear the outcome a moment before the launcher does.


@dataclass
class _Worker:
    """A registered worker, for as long as its connection is open."""

    rank: int
    is_local: bool  # On the launcher's node.
    evicted: bool = False
    member_at: float | None = None  # When the coordinator last had it.
    release_at: float = math.inf


class ExternalFleet(RemoteFleet):
    """A `Fleet` that starts and kills nothing. A worker exits, to it, when it leaves its `Run`.

    An engine ends the launcher together with the workers of its node, or fails all workers for
    one. So the last to leave are kept waiting until the report is written.
    """

    def __init__(
        self,
        placement: Placement,
        resumed_folder: str | None,
        endpoint: Endpoint,
        public_port: int | None,
        post: Post,
    ) -> None:
        super().__init__(post)
        self._placement, self._resumed_folder = placement, resumed_folder
        self._endpoint, self._public_port = endpoint, public_port
        # torchrun ends the other ranks when one fails. srun lets them start, and wait for a
        # launcher, but ends all that is left on a node with that node's last task.
        self._under_srun = placement.engine == "srun"
        self._expected: dict[int, float] = {}  # Ranks yet to register, and until when they may.
        self._workers: dict[Connection, _Worker] = {}
        self._folder: str | None = None  # Once training has started.
        self._ended_at: float | None = None
        self._deserted_at = time.monotonic() + _LATE_S  # From then on, no worker means none left.

    def size(self) -> int:
        return self._placement.size

    def start(self, rank: int, *, joiner: bool) -> None:
        self.running[rank], self._expected[rank] = 0, math.inf

    def kill(self, rank: int) -> None:
        self._ended_at = self._ended_at or time.monotonic()  # Nothing else has the launcher kill.
        self._stop_expecting(rank)
        if rank in self._connections:
            self._workers[self._connections[rank]].evicted = True
            self._give_up(rank, "was dismissed", signal.SIGKILL)

    def close(self) -> None:
        """Leave the connections open, for `announce_outcome`."""

    def on_training_started(self, folder: str) -> None:
        self._folder = folder
        for connection in self._workers:
            connection.send(m.TrainingStarted(folder))

    def on_run_ended(self) -> None:
        self._ended_at = time.monotonic()

    def announce_outcome(self, ended: Ended) -> None:
        for connection, worker in self._workers.items():
            connection.send(m.RunEnded(ended.status, ended.reason, worker.evicted))

    def _on_message(
        self, connection: Connection, message: Received, members: Collection[int]
    ) -> None:
        match message:
            case m.Register():
                self._on_register(connection, message, members)
            case WorkerExit() if connection in self._workers:
                self._workers[connection].release_at = time.monotonic() + _OUTCOME_S
            case RunFailed() if worker := self._workers.pop(connection, None):
                if self._connections.get(worker.rank) is connection:
                    self._give_up(worker.rank, str(message))

    def _on_register(
        self, connection: Connection, request: m.Register, members: Collection[int]
    ) -> None:
        if why := self._why_refused(request, members):
            connection.send(m.Refusal(why))
            connection.hang_up()
            return
        rank, is_local = request.rank, request.node == self._placement.node
        self._workers[connection], self._deserted_at = _Worker(rank, is_local), 0.0
        self.running[rank], self._connections[rank] = request.pid, connection
        joiner = self._expected.pop(rank, None) is None
        port = None if is_local else self._public_port
        connection.send(m.Admit(self._endpoint, port, self._resumed_folder, joiner))
        if self._folder:
            connection.send(m.TrainingStarted(self._folder))
        if self._ended_at is None:
            self._expected = dict.fromkeys(self._expected, math.inf)  # formation_timeout applies.
        else:
            self.kill(rank)

    def _why_refused(self, request: m.Register, members: Collection[int]) -> str | None:
        rank, ours = request.rank, self._placement
        if (request.job, request.size) != (ours.job, ours.size):
            return f"it leads job {ours.job}, of {ours.size} ranks"
        if rank in self._expected:
            return None
        # A node that loses power closes no connection.
        former = self._connections.get(rank)
        if former and self._workers[former].member_at and rank not in members:
            self._evict(rank, "was replaced")
        if rank in self.running:
            return f"process {self.running[rank]} has that rank"
        if self._under_srun or self._ended_at or not (self._folder and self._connections):
            return "that rank has been in its run already"
        return None

    def _check(self, now: float, members: Collection[int], partition_s: float) -> None:
        for rank, connection in list(self._connections.items()):
            worker = self._workers[connection]
            if rank in members:
                worker.member_at = now
            if self._ended_at is None and now > (worker.member_at or now) + partition_s:
                self._evict(rank, f"was out of touch for {partition_s:g} s")
            elif now > (self._ended_at or now) + _LEAVE_S:
                self._give_up(rank, "stopped answering")
        for connection, worker in self._workers.items():
            if now > worker.release_at and self._ended_at is None and self._connections:
                self._release(connection, worker)
        for rank in list(self._expected):
            if not self._connections and now > self._deserted_at:
                self._stop_expecting(rank)
            if time.monotonic() >= self._expected[rank]:
                del self._expected[rank]
                self._give_up(rank, "did not reach `paceline.Run`")

    def _release(self, connection: Connection, worker: _Worker) -> None:
        worker.release_at = math.inf
        connection.send(m.Release())
        others_local = any(self._workers[each].is_local for each in self._connections.values())
        if not (self._under_srun and worker.is_local and not others_local):
            connection.hang_up()

    def _stop_expecting(self, rank: int) -> None:
        if rank in self._expected:
            deadline = time.monotonic() + (_LATE_S if self._under_srun else 0.0)
            self._expected[rank] = min(self._expected[rank], deadline)

    def _evict(self, rank: int, how: str) -> None:
        del self._workers[connection := self._connections[rank]]
        self._give_up(rank, how)
        connection.send(m.RunEnded(FAILED_STATUS, f"rank {rank} {how}", evicted=True))
        connection.hang_up()


def accept_workers(
    listener: socket.socket, secret: bytes, deliver: Callable[[Connection, Received], None]
) -> EventLoopThread:
    """Deliver the messages of every worker that connects, on the thread that is returned."""

    async def read(stream: Stream) -> None:
        connection = _WorkerConnection(stream)
        try:
            while True:
                deliver(connection, await stream.read_value(m.FromWorker))
        finally:
            deliver(connection, RunFailed("died or was cut off"))

    background = EventLoopThread("paceline-workers")
    background.start(serve(listener, secret, read, tls.server_context()))
    return background


class _WorkerConnection:
    """The launcher's end of a worker's socket. Any thread may use it, and is never held up."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._loop = stream, asyncio.get_running_loop()

    def send(self, message: m.ToWorker) -> None:
        self._if_open(lambda: self._stream.writer.write(pipe.pack(message)))

    def hang_up(self) -> None:
        self._if_open(self._stream.close)

    def _if_open(self, action: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._stream.writer.is_closing() or action())
