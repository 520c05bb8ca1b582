"""`paceline join`: add local workers to a live run."""

import contextlib
import signal
import time
from pathlib import Path

from paceline._folder import find_door
from paceline._launch.children import Children, describe_exit
from paceline._launch.mailbox import Mailbox, Signal
from paceline._launch.workers import Launch, WorkerExit, Workers
from paceline._monitor.terminal import Terminal
from paceline._protocol import messages as m
from paceline._protocol.errors import (
    FAILED_STATUS,
    USAGE_STATUS,
    PeerError,
    RunFailed,
    signal_status,
)
from paceline._protocol.ticket import Door
from paceline._transport.dial import Connection

_ANSWER_S = 30.0


def join(folder: Path, launch: Launch, terminal: Terminal) -> int:
    """Returns the exit status: 0 if any of these workers saw training complete."""
    door = find_door(folder)
    ranks = _reserve(door, len(launch.devices), folder)
    terminal.say(f"paceline: joining {folder} as rank {', '.join(map(str, ranks))}")
    mailbox = Mailbox()
    exits: list[WorkerExit] = []
    interrupt = None
    with mailbox.receiving_signals(), Children() as children:
        workers = Workers(launch, door, children, terminal, mailbox.post)
        for rank, device in zip(ranks, launch.devices, strict=True):
            workers.start(rank, device, joiner=True)
        while workers.running:
            workers.give_up_on_the_unkillable()
            match mailbox.next():
                case WorkerExit() as ended:
                    workers.forget(ended)
                    exits.append(ended)
                case Signal(signum) if interrupt is None:
                    interrupt = signum
                    terminal.warn("committing and leaving; press Ctrl-C again to stop at once")
                    workers.signal(signal.SIGTERM)
                case Signal(signal.SIGINT):
                    workers.kill_all()
    if interrupt:
        return signal_status(interrupt)
    if any(ended.code == 0 for ended in exits):
        return 0
    last = exits[-1]
    if last.failure and last.failure.kind != "script":
        terminal.warn(f"error: {last.failure.text}")
    else:
        terminal.warn(f"error: rank {last.rank} {describe_exit(last.code)}")
    return last.code if last.code == USAGE_STATUS or last.code > 128 else FAILED_STATUS


def _reserve(door: Door, count: int, folder: Path) -> tuple[int, ...]:
    try:
        with contextlib.closing(Connection(door, _ANSWER_S)) as connection:
            connection.send(m.Reserve(count))
            deadline = time.monotonic() + _ANSWER_S
            while (left_s := deadline - time.monotonic()) > 0:
                for answer in connection.receive(left_s):
                    if isinstance(answer, m.Reserved):
                        return answer.ranks
                    if isinstance(answer, m.Dismiss):
                        raise PeerError(answer.reason)
            raise TimeoutError(f"no answer in {_ANSWER_S:g} s")
    except (OSError, PeerError) as error:
        why = getattr(error, "strerror", None) or error
        where = f"{door.host}:{door.port}"
        raise RunFailed(f"cannot join the run in {folder}, at {where}: {why}") from None
