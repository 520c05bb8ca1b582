"""Connects to a live run, for `paceline join` and for `paceline status` with an address."""

import contextlib
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from paceline._launch import network
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.fleets.local import LocalFleet
from paceline._launch.processes.output import worker_output
from paceline._launch.request import Launch
from paceline._launch.supervisor import EXIT_GRACE_S, EventQueue, Supervisor, supervising
from paceline._monitor.sinks.terminal import Terminal
from paceline._monitor.summary.status import Status, read_status
from paceline._protocol import messages as m
from paceline._protocol.configs import Address, Endpoint, RemoteHost
from paceline._protocol.errors import (
    FAILED_STATUS,
    USAGE_STATUS,
    PeerError,
    RunFailed,
    UsageError,
    signal_status,
)
from paceline._run_folder.folder import find_endpoint
from paceline._transport.wire.dial import Connection
from paceline._transport.wire.frames import Refused

_ANSWER_S = 30.0
_POLL_S = 0.5
_RETRY_S = 1.0

_T = TypeVar("_T")


@dataclass(frozen=True)
class RunClient:
    """Sends requests to a live run's coordinator."""

    target: str
    endpoint: Endpoint
    remote_host: RemoteHost | None = None

    def ask(self, request: m.Reserve | m.StatusRequest, kind: type[_T]) -> _T:
        try:
            deadline = time.monotonic() + _ANSWER_S
            for reply in self._replies(request, lambda: time.monotonic() > deadline):
                if isinstance(reply, kind):
                    return reply
                if isinstance(reply, m.Dismiss):
                    raise PeerError(reply.reason)
            raise TimeoutError(f"no answer in {_ANSWER_S:g} s; its workers may still be starting")
        except (OSError, PeerError) as error:
            why, endpoint = getattr(error, "strerror", None) or error, self.endpoint
            where = f"in {self.target}, at {endpoint.host}:{endpoint.port}"
            where = f"at {endpoint.beyond}" if endpoint.beyond else where
            verb = "join" if isinstance(request, m.Reserve) else "ask"
            raise RunFailed(f"cannot {verb} the run {where}: {why}") from None

    def watch_for_end(self, post: Callable[[Status], None], stop: threading.Event) -> None:
        """Post the run's last status. A coordinator sends it to each request that is kept open."""
        while not stop.is_set():
            try:
                for reply in self._replies(m.StatusRequest(), stop.is_set):
                    if isinstance(reply, m.StatusReply):
                        status = read_status(reply.status_json)
                        if status.phase not in ("starting", "training"):
                            post(status)
                            return
            except (ConnectionRefusedError, Refused):
                return  # A launcher keeps its port from one coordinator to the next, so it is gone.
            except (OSError, PeerError):
                stop.wait(_RETRY_S)

    def _replies(self, request: m.ToCoordinator, done: Callable[[], bool]) -> Iterator[m.ToWorker]:
        with contextlib.closing(Connection(self.endpoint, _ANSWER_S)) as connection:
            connection.send(request)
            while not done():
                yield from connection.receive(_POLL_S)


def address_in(target: str) -> Address | None:
    """The HOST:PORT that `target` is, or None if it is a run's folder."""
    address = None if Path(target).is_dir() else network.parse_address(target)
    return address if address and address.host else None


@contextlib.contextmanager
def connect(target: str, token_file: Path | None, interface: str = "") -> Iterator[RunClient]:
    host = socket.gethostname()
    if (address := address_in(target)) is None:
        if token_file or interface:
            raise UsageError(
                f"--token-file and --interface go with HOST:PORT, and {target} is not of that form"
            )
        yield RunClient(target, find_endpoint(Path(target)))
        return
    try:
        own = network.address_of(host, interface)
    except UsageError as error:
        raise UsageError(f"--interface {error}") from None
    at = network.CoordinatorAddress(network.given_secret(token_file), address.port, (address.host,))
    with at.relay(host, {}, own) as relayed:
        yield RunClient(target, *relayed)


def join(client: RunClient, launch: Launch, terminal: Terminal) -> int:
    """Add workers to a run, and return the exit status: 0 if any saw training complete."""
    reserved = client.ask(m.Reserve(len(launch.devices)), m.Reserved)
    endpoint, ranks = replace(client.endpoint, flags=reserved.flags), reserved.ranks
    terminal.say(f"paceline: joining {client.target} as rank {', '.join(map(str, ranks))}")
    with supervising() as (events, children), contextlib.ExitStack() as stack:
        stack.callback((stop := threading.Event()).set)
        threading.Thread(target=client.watch_for_end, args=(events.put, stop), daemon=True).start()
        fleet = LocalFleet(launch, endpoint, children, events.put, ranks[0], client.remote_host)
        for rank in ranks:
            fleet.start(rank, joiner=True)
        (supervisor := _JoinSupervisor(fleet, events, terminal)).supervise()
    return supervisor.explain()


class _JoinSupervisor(Supervisor):
    """Supervises workers that have joined another launcher's run."""

    _fleet: LocalFleet

    def __init__(self, fleet: LocalFleet, events: EventQueue, terminal: Terminal) -> None:
        super().__init__(fleet, events, terminal)
        self._signum: int | None = None
        self._left_behind: set[int] = set()  # Ranks that neither finished the run nor left it.

    def explain(self) -> int:
        """Say why no worker saw training complete, if none did. Returns the exit status."""
        if self._signum:
            return signal_status(self._signum)
        if any(ended.code == 0 for ended in self._exits):
            return 0
        last = self._exits[-1]
        if last.failure and last.failure.kind != "script":
            self._terminal.warn(f"error: {last.failure.text}")
        else:
            self._terminal.warn(f"error: rank {last.rank} {last.how}")
        return last.code if last.code == USAGE_STATUS or last.code > 128 else FAILED_STATUS

    def _on_event(self, event: object) -> None:
        match event:
            case WorkerExit():
                if event.code == USAGE_STATUS:  # With any other, it may have trained.
                    worker_output.drop_repeats(event.rank)
                self._record_exit(event)
            case signal.Signals() if self._signum is None:
                self._signum = event
                self._terminal.warn("committing and leaving; press Ctrl-C again to stop at once")
                self._fleet.signal(signal.SIGTERM)
            case signal.SIGINT:
                self._kill_all()
            case Status():
                spared = ("left", "present") if event.phase == "completed" else ("left",)
                self._left_behind = {w.rank for w in event.members if w.state not in spared}
                self._kill_at = time.monotonic() + EXIT_GRACE_S

    def _kill_left_behind(self) -> None:
        for rank in self._left_behind & self._fleet.running.keys():
            self._terminal.warn(f"warning: the run has ended without rank {rank}, so it is killed")
            self._fleet.kill(rank)
        self._left_behind.clear()
