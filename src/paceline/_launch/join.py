"""Calls on a live run: `paceline join`, and `paceline status` with an address."""

import contextlib
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from paceline._launch import admission, outpost
from paceline._launch.children import Children
from paceline._launch.fleets.interface import EXIT_GRACE_S, Obituaries, WorkerExit
from paceline._launch.fleets.local import Workers
from paceline._launch.lookout import Lookout
from paceline._launch.mailbox import Mailbox, Signal
from paceline._launch.output import chorus
from paceline._launch.request import Launch
from paceline._monitor.sinks.terminal import Terminal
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
from paceline._transport.dial import Connection

_ANSWER_S = 30.0

_T = TypeVar("_T")


@dataclass(frozen=True)
class Call:
    """An open way to a live run."""

    target: str
    endpoint: Endpoint
    outpost: RemoteHost | None = None

    def ask(self, question: m.Reserve | m.StatusRequest, kind: type[_T]) -> _T:
        try:
            with contextlib.closing(Connection(self.endpoint, _ANSWER_S)) as connection:
                connection.send(question)
                deadline = time.monotonic() + _ANSWER_S
                while (left_s := deadline - time.monotonic()) > 0:
                    for answer in connection.receive(left_s):
                        if isinstance(answer, kind):
                            return answer
                        if isinstance(answer, m.Dismiss):
                            raise PeerError(answer.reason)
                raise TimeoutError(
                    f"no answer in {_ANSWER_S:g} s; its workers may still be starting"
                )
        except (OSError, PeerError) as error:
            why, endpoint = getattr(error, "strerror", None) or error, self.endpoint
            where = (
                f"at {endpoint.beyond}"
                if endpoint.beyond
                else f"in {self.target}, at {endpoint.host}:{endpoint.port}"
            )
            verb = "join" if isinstance(question, m.Reserve) else "ask"
            raise RunFailed(f"cannot {verb} the run {where}: {why}") from None


def address_in(target: str) -> Address | None:
    """None if it is a run's folder."""
    address = None if Path(target).is_dir() else admission.parse_address(target)
    return address if address and address.host else None


@contextlib.contextmanager
def calling(target: str, token_file: Path | None, interface: str | None = None) -> Iterator[Call]:
    host = socket.gethostname()
    if (address := address_in(target)) is None:
        if token_file or interface:
            raise UsageError(
                f"--token-file and --interface go with HOST:PORT, and {target} is not of that form"
            )
        yield Call(target, find_endpoint(Path(target)))
        return
    try:
        own = outpost.address_of(host, interface) if interface else None
    except UsageError as error:
        raise UsageError(f"--interface {error}") from None
    with outpost.relayed([address], admission.given_secret(token_file), host, {}, own) as relayed:
        yield Call(target, *relayed)


def join(call: Call, launch: Launch, terminal: Terminal) -> int:
    """Returns the exit status: 0 if any of these workers saw training complete."""
    reserved = call.ask(m.Reserve(len(launch.devices)), m.Reserved)
    endpoint, ranks = replace(call.endpoint, flags=reserved.flags), reserved.ranks
    terminal.say(f"paceline: joining {call.target} as rank {', '.join(map(str, ranks))}")
    mailbox, obituaries = Mailbox(), Obituaries(terminal)
    exits: list[WorkerExit] = []
    killed: set[int] = set()
    interrupt = None
    with (
        mailbox.receiving_signals(),
        chorus.sparing_echoes(),
        Children() as children,
        contextlib.closing(Lookout(endpoint)) as lookout,
    ):
        workers = Workers(
            launch, endpoint, children, mailbox.post, first_rank=ranks[0], outpost=call.outpost
        )
        for rank in ranks:
            workers.start(rank, joiner=True)
        while workers.running:
            workers.tend()
            chorus.tend()
            for rank in (lookout.left_behind(EXIT_GRACE_S) & workers.running.keys()) - killed:
                terminal.warn(f"warning: the run has ended without rank {rank}, so it is killed")
                workers.kill(rank)
                killed.add(rank)
            match mailbox.next():
                case WorkerExit() as ended:
                    workers.forget(ended)
                    if ended.code == USAGE_STATUS:  # With any other, it may have trained.
                        chorus.forget(ended.rank)
                    obituaries.show(ended)
                    exits.append(ended)
                case Signal(signum) if interrupt is None:
                    interrupt = signum
                    terminal.warn("committing and leaving; press Ctrl-C again to stop at once")
                    workers.signal(signal.SIGTERM)
                case Signal(signal.SIGINT):
                    for rank in workers.running:
                        workers.kill(rank)
    if interrupt:
        return signal_status(interrupt)
    if any(ended.code == 0 for ended in exits):
        return 0
    last = exits[-1]
    if last.failure and last.failure.kind != "script":
        terminal.warn(f"error: {last.failure.text}")
    else:
        terminal.warn(f"error: rank {last.rank} {last.how}")
    return last.code if last.code == USAGE_STATUS or last.code > 128 else FAILED_STATUS
