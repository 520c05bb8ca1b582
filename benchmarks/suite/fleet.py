"""Runs forked workers under Paceline's real launcher and coordinator."""

import functools
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from paceline._launch import launcher
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.network import CoordinatorAddress
from paceline._launch.processes.children import describe_exit
from paceline._launch.processes.coordinator import CoordinatorProcess
from paceline._launch.request import Launch
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.configs import CONFIG_VARIABLE, Address, WorkerConfig
from paceline._protocol.records import Record

from suite import network
from suite.processes import CONTEXT, Failed, Fork, results
from suite.trial import Result, Trial


def launch(trial: Trial, script: Callable[[int], Result]) -> tuple[list[Result], list[Record]]:
    """What `script(rank)` returned on each worker, and the run's records."""
    fleet, collector = _ForkedFleet(trial, script), _RecordCollector()
    with tempfile.TemporaryDirectory() as folder:
        request = Launch(
            script="benchmark",
            arguments=(),
            flags=trial.settings,
            dir=f"{folder}/run",
            listen=Address(network.ADDRESSES[0], 0) if trial.link_mbit else None,
        )
        ended = launcher.run(request, collector, fleet.recruit).ended
    if ended.status:
        raise Failed(ended.reason)
    return results(fleet.forks), collector.records


class _RecordCollector(Terminal):
    """A quiet terminal that keeps the run's records."""

    def __init__(self) -> None:
        super().__init__("quiet")
        self.records: list[Record] = []

    def show(self, record: Record) -> None:
        self.records.append(record)
        super().show(record)


class _ForkedFleet:
    """A `Fleet` of workers that are forked before the launcher has threads, and await a config."""

    def __init__(self, trial: Trial, script: Callable[[int], Result]) -> None:
        self.running: dict[int, int] = {}
        self.forks: list[Fork] = []
        self._configs: list[Connection] = []
        self._hosts = network.Hosts(trial.link_mbit)
        for rank in range(len(trial.devices)):
            receiver, sender = CONTEXT.Pipe(duplex=False)
            self.forks.append(Fork(functools.partial(self._work, rank, receiver, script)))
            self._configs.append(sender)
        if trial.link_mbit:
            receiver, sender = CONTEXT.Pipe(duplex=False)
            Fork(functools.partial(self._relay, receiver, self._configs[1]))
            self._configs[1] = sender

    def recruit(
        self,
        request: Launch,
        coordinator: CoordinatorProcess,
        _: Any,
        post: Callable[[WorkerExit], None],
    ) -> "_ForkedFleet":
        self._request, self._coordinator, self._post = request, coordinator, post
        return self

    def size(self) -> int:
        return len(self.forks)

    def start(self, rank: int, *, joiner: bool) -> None:
        endpoint, folder = self._coordinator.endpoint, self._request.dir
        if rank and self._request.listen:
            host, port = self._request.listen.host, self._coordinator.public_port
            endpoint = msgspec.structs.replace(endpoint, host=host, port=port)
        config = WorkerConfig(
            endpoint=endpoint, rank=rank, device="cpu", label="cpu", home=folder, dir=folder
        )
        self._configs[rank].send_bytes(msgspec.json.encode(config))
        self.running[rank] = self.forks[rank].process.pid
        threading.Thread(target=self._watch, args=(rank,), daemon=True).start()

    def forget(self, ended: WorkerExit) -> None:
        del self.running[ended.rank]

    def kill(self, rank: int) -> None:
        self.forks[rank].process.kill()

    def poll(self, members: Collection[int], partition_s: float) -> None:
        pass

    def close(self) -> None:
        pass

    def _watch(self, rank: int) -> None:
        process = self.forks[rank].process
        process.join()
        self._post(WorkerExit(rank, process.pid, process.exitcode, describe_exit(process.exitcode)))

    def _work(self, rank: int, configs: Connection, script: Callable[[int], Result]) -> Result:
        self._hosts.enter(rank)
        os.environ[CONFIG_VARIABLE] = configs.recv_bytes().decode()
        return script(rank)

    def _relay(self, configs: Connection, worker: Connection) -> None:
        """The second host's agent: it keeps the relay, and points its worker's config at that."""
        self._hosts.enter(1)
        config = msgspec.json.decode(configs.recv_bytes(), type=WorkerConfig)
        remote = config.endpoint
        at = CoordinatorAddress(remote.secret, remote.port, (remote.host,))
        with at.relay("second", remote.flags) as (endpoint, host):
            config = msgspec.structs.replace(config, endpoint=endpoint, remote_host=host)
            worker.send_bytes(msgspec.json.encode(config))
            signal.pause()
