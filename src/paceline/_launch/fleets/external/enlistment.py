"""A worker that an engine started: how it gets a ticket, and how it leaves."""

import atexit
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from types import TracebackType

import torch

from paceline._launch import admission, outpost
from paceline._launch.admission import TOKEN_VARIABLE
from paceline._launch.fleets.external import calls as c
from paceline._launch.fleets.external.placement import ALONE_VARIABLE, Placement
from paceline._launch.fleets.external.tether import NoAnswer, Tether
from paceline._launch.fleets.external.venue import LOOPBACK, Venue
from paceline._launch.script.bootstrap import Failure
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.configs import Address, WorkerConfig
from paceline._protocol.errors import (
    FAILED_STATUS,
    USAGE_STATUS,
    Interrupted,
    PacelineError,
    RunFailed,
    UsageError,
    signal_status,
)
from paceline._run_folder.folder import script_name
from paceline._transport import pipe
from paceline._transport.frames import Refused

_RETRY_S = 0.2


class Enlistment:
    """It lasts as long as the process."""

    def __init__(self, placement: Placement) -> None:
        self.engine = placement.engine
        self._placement = placement
        self._pid = os.getpid()
        self._tether = Tether(self._on_begun, self._on_lost)
        self._head: subprocess.Popen[bytes] | None = None
        self._relay = contextlib.ExitStack()
        self._ticket: WorkerConfig | None = None
        self._report_as_before, sys.excepthook = sys.excepthook, self._report
        atexit.register(self._at_exit)

    def ticket(self, timeout_s: float) -> WorkerConfig:
        if self._ticket is None:
            self._venue = Venue(self._placement, timeout_s)
            self._ticket = self._ticket_from(self._enrol(timeout_s))
        return self._ticket

    def on_signal(self, signum: int) -> None:
        """Until training begins there is nothing to save, and the others may never come."""
        if not self._tether.begun:
            raise Interrupted(signal_status(signum))

    def leave(self, error: BaseException | None) -> None:
        if os.getpid() == self._pid:
            self._tether.leave(_bye(error))

    def _enrol(self, timeout_s: float) -> c.Admit:
        """A head that outlived the last attempt takes rank 0 back. Otherwise rank 0 starts one."""
        placement, deadline = self._placement, time.monotonic() + timeout_s
        knock, who = (
            c.Knock(placement, self._pid),
            f"rank {placement.rank} on {placement.node_name}",
        )
        while True:
            try:
                found = self._venue.find()
                answer = self._tether.knock(*found, knock) if found else None
                why = answer.why if isinstance(answer, c.Wait) else "rank 0 has left no word"
            except NoAnswer as error:
                answer, why = None, f"nothing is at {error}"
            except Refused as error:
                if placement.rank != 0:
                    raise UsageError(f"{who} was refused by rank 0's launcher: {error}") from None
                answer = None
            if isinstance(answer, c.Admit):
                return answer
            if answer is None and placement.rank == 0:
                return self._start_head(knock)
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"{who} found no run to enter in {timeout_s:g} s (formation_timeout): {why}; "
                    f"{self._venue.advice()}, and if each process is to train by itself, set "
                    f"{ALONE_VARIABLE}=1"
                )
            time.sleep(_RETRY_S)

    def _start_head(self, knock: c.Knock) -> c.Admit:
        venue, secret = self._venue, admission.run_secret()
        folder = venue.memory.read() if venue.memory else None
        note, posting = (each and each.path for each in (venue.memory, venue.board))
        with venue.listen() as listener:
            port = listener.getsockname()[1]
            charter = c.Charter(
                placement=self._placement,
                listener_fd=listener.fileno(),
                script=script_name(),
                folder=os.fsdecode(folder) if folder else None,
                note=str(note) if note else None,
                posting=str(posting) if posting else None,
            )
            self._head = head = subprocess.Popen(
                [sys.executable, "-P", "-m", "paceline._launch.fleets.external.head"],
                env={**os.environ, TOKEN_VARIABLE: secret.decode()},
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # torchrun signals a worker's whole process group.
            )
        assert head.stdin is not None
        with contextlib.suppress(OSError, NoAnswer):
            with head.stdin:
                pipe.write(head.stdin, charter)
            answer = self._tether.knock([Address(LOOPBACK, port)], secret, knock)
            if isinstance(answer, c.Admit):
                return answer
        head.kill()
        raise RunFailed(f"the launcher that rank 0 started with {sys.executable} did not answer")

    def _ticket_from(self, admit: c.Admit) -> WorkerConfig:
        placement, endpoint, post, head = (
            self._placement,
            admit.endpoint,
            None,
            self._tether.address,
        )
        assert head is not None
        self._tether.follow()
        if self._head:
            self._venue.invite(head.port, endpoint.secret)
        if admit.public_port:
            coordinator = Address(head.host, admit.public_port)
            relayed = outpost.relayed(
                [coordinator], endpoint.secret, placement.node_name, endpoint.flags
            )
            endpoint, post = self._relay.enter_context(relayed)
        device = device_for(placement.local_rank, torch.cuda.device_count())
        if device != "cpu":
            torch.cuda.set_device(device)
        return WorkerConfig(
            endpoint=endpoint,
            rank=placement.rank,
            device=device,
            label=device,
            home=str(Path.cwd()),
            dir=admit.folder,
            resume=admit.folder is not None,
            joiner=admit.joiner,
            remote_host=post,
        )

    def _on_begun(self, folder: str) -> None:
        if self._venue.memory:
            with contextlib.suppress(PacelineError):
                self._venue.memory.write(os.fsencode(folder))

    def _on_lost(self) -> None:
        if self._placement.local_rank == 0:
            where = self._placement.node_name
            Terminal().warn(f"warning: {where} has lost the launcher that rank 0 started")

    def _report(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Our own errors end the process as they end `paceline run`: one line, and a status."""
        if not isinstance(error, UsageError | RunFailed) or os.getpid() != self._pid:
            self._report_as_before(kind, error, trace)
            self.leave(error)
            return
        self.leave(error)
        if self._tether.over is None or str(error) not in self._tether.over.reason:
            Terminal().warn(f"error: {error}")
        sys.exit(_bye(error).code)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self.leave(None)
        self._tether.linger()
        self._relay.close()
        if self._head:
            self._head.poll()


def device_for(local_rank: int, gpus: int) -> str:
    """A task that is shown only its own GPU has it as cuda:0. Ranks beyond the GPUs share them."""
    return f"cuda:{local_rank % gpus}" if gpus else "cpu"


def _bye(error: BaseException | None) -> c.Bye:
    if error is None:
        return c.Bye(0, "left")
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        return c.Bye(code, f"exited with status {code}")
    text = str(error).encode(errors="backslashreplace").decode()[:10_000]
    if isinstance(error, UsageError):
        return c.Bye(USAGE_STATUS, "failed", Failure("usage", text, text))
    if isinstance(error, RunFailed):
        return c.Bye(FAILED_STATUS, "failed", Failure("run", text, text))
    return c.Bye(FAILED_STATUS, f"raised {type(error).__name__}")
