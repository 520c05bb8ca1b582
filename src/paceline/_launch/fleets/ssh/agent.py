"""The launcher's agent on one host. It starts that host's workers, and never outlives its ssh.

Its one argument is the host's name. Orders come on standard input, and reports go to standard
output.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from paceline._launch import outpost, reaper
from paceline._launch.children import Children
from paceline._launch.fleets.interface import WorkerExit, never_started
from paceline._launch.fleets.local import Workers
from paceline._launch.fleets.ssh import orders as o
from paceline._launch.fleets.ssh import shell
from paceline._launch.request import Launch
from paceline._launch.script import lookup
from paceline._protocol.errors import RunFailed, UsageError
from paceline._transport import pipe

_BEAT_S = 1.0
_POLL_S = 0.1
_RESCUE_S = 20.0  # For workers without a coordinator to save on this host.
_MAX_UNSENT = 64  # Pieces of output. Beyond it the workers wait, as they would on a full pipe.


class _Unfit(Exception):
    def __init__(self, key: str, text: object) -> None:
        self.report = o.Unfit(key, str(text))


class _Reports:
    """Written on a thread, so that a link which is cut never holds up the main loop."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._unsent: queue.SimpleQueue[o.Report | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MAX_UNSENT)
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def send(self, report: o.Report) -> None:
        if isinstance(report, o.Output):
            self._room.acquire()
        self._unsent.put(report)

    def close(self) -> None:
        self._unsent.put(None)
        self._thread.join(2.0)

    def _write_all(self) -> None:
        while True:
            try:
                report = self._unsent.get(timeout=_BEAT_S)
            except queue.Empty:
                report = o.Alive()
            if report is None:
                return
            with contextlib.suppress(OSError):
                pipe.write(self._stream, report)
            if isinstance(report, o.Output):
                self._room.release()


class _Agent:
    def __init__(self, assignment: o.Assignment, reports: _Reports, stack: contextlib.ExitStack):
        self._assignment = assignment
        self._reports = reports
        self._stack = stack
        self._relay = stack.enter_context(contextlib.ExitStack())
        self._launch, self._address = _prepare(assignment)
        self._workers: Workers | None = None
        self._unreachable: str | None = None
        self._news: queue.SimpleQueue[o.Order | WorkerExit | None] = queue.SimpleQueue()

    def serve(self, orders: IO[bytes]) -> None:
        """Until the launcher hangs up or goes silent, or a signal comes."""
        for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: self._news.put(None))
        threading.Thread(target=self._read, args=(orders,), daemon=True).start()
        labels = tuple(device.label for device in self._launch.devices)
        self._reports.send(o.Ready(labels, o.Identity(os.getpid(), psutil.Process().create_time())))
        patience_s, heard_at = 2 * shell.GREETING_S, time.monotonic()
        while time.monotonic() < heard_at + patience_s:
            with contextlib.suppress(queue.Empty):
                match news := self._news.get(timeout=_POLL_S):
                    case None:
                        break
                    case o.Ping():
                        patience_s, heard_at = news.patience_s, time.monotonic()
                    case _:
                        self._take(news)
                        heard_at = time.monotonic() if isinstance(news, o.Start) else heard_at
            if self._workers:
                self._workers.tend()
        self._wind_down()

    def _take(self, news: o.Start | o.Kill | WorkerExit) -> None:
        match news:
            case o.Start():
                self._start(news)
            case o.Kill(rank) if self._workers:
                self._workers.kill(rank)
            case WorkerExit() if self._workers:
                self._workers.forget(news)
                self._reports.send(news)

    def _start(self, order: o.Start) -> None:
        if self._workers is None and (order.joiner or not self._unreachable):
            self._connect(order.first_rank)
        if self._workers:
            self._workers.start(order.rank, joiner=order.joiner)
            self._reports.send(o.Spawned(order.rank, self._workers.running[order.rank]))
            return
        text = f"{self._assignment.host} {self._unreachable}"
        self._reports.send(never_started(order.rank, text, joiner=order.joiner))

    def _connect(self, first_rank: int) -> None:
        """Not before the first order, because only then is there a coordinator."""
        given = self._assignment
        addresses, secret = outpost.candidates(given.approach), given.approach.secret
        relayed = outpost.relayed(addresses, secret, given.host, given.flags, self._address)
        try:
            endpoint, post = self._relay.enter_context(relayed)
        except RunFailed as error:
            self._unreachable = (
                f"{error}; set coordinator.host to an address that it can reach and open "
                "coordinator.port to it, or set tunnel: true"
            )
            return
        self._workers = Workers(
            self._launch,
            endpoint,
            self._stack.enter_context(Children()),
            self._news.put,
            first_rank=first_rank,
            outpost=post,
            write=lambda channel, data: self._reports.send(o.Output(channel, data)),
        )

    def _wind_down(self) -> None:
        """The workers get a moment to commit and save. `Children` then kills any that is left."""
        if self._workers is None:
            return
        self._workers.signal(signal.SIGTERM)
        self._await_exits(self._workers, reaper.GRACE_S)
        # Any that is left may be waiting for the coordinator. Refused, it stops and saves here.
        self._relay.close()
        self._await_exits(self._workers, _RESCUE_S)

    def _await_exits(self, workers: Workers, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while workers.running and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if isinstance(news := self._news.get(timeout=_POLL_S), WorkerExit):
                    self._take(news)

    def _read(self, orders: IO[bytes]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._news.put(pipe.read(orders, o.Order))
        self._news.put(None)


def _retire(former: o.Identity) -> None:
    """Its workers would hold on to their ranks and their GPUs."""
    with contextlib.suppress(psutil.Error):
        agent = psutil.Process(former.pid)
        # The time is reckoned from that of the boot, which moves a little as the clock is set.
        if abs(agent.create_time() - former.created_at) > 2 or __spec__.name not in agent.cmdline():
            return
        agent.terminate()
        deadline = time.monotonic() + reaper.GRACE_S + _RESCUE_S + 10
        while agent.is_running() and agent.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                agent.kill()
                return
            time.sleep(_POLL_S)


def _prepare(given: o.Assignment) -> tuple[Launch, str | None]:
    host, script = given.host, os.fsdecode(given.script)
    if host != sys.argv[1]:
        raise _Unfit("host", f"is {host}, but its part of the launch came to {sys.argv[1]}")
    if lookup.obstacle(script, Path.cwd()):
        text = f"is {Path.cwd()} on {host}, which has no {lookup.title(script)}"
        raise _Unfit("path", f"{text}; copy the project there")
    try:
        devices = outpost.resolve_devices(host, given.devices)
    except UsageError as error:
        raise _Unfit("devices", error) from None
    try:
        address = outpost.address_of(host, given.interface) if given.interface else None
    except UsageError as error:
        raise _Unfit("interface", error) from None
    if given.interface:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={given.interface}"
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As nvidia-smi numbers them.
    arguments = tuple(map(os.fsdecode, given.arguments))
    return Launch(script, arguments, tuple(devices), given.flags, given.dir, given.resume), address


def main() -> None:
    reports = _Reports(shell.greet())
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError):
        assignment = pipe.read(sys.stdin.buffer, o.Assignment)
        if tunnel := assignment.approach.tunnel:
            stack.callback(Path(tunnel).unlink, missing_ok=True)
        if assignment.replaces:
            _retire(assignment.replaces)
        try:
            _Agent(assignment, reports, stack).serve(sys.stdin.buffer)
        except _Unfit as unfit:
            reports.send(unfit.report)
    reports.close()
    os._exit(0)  # A thread is blocked on standard input, which would trip an orderly exit.


if __name__ == "__main__":
    main()
