"""Where this process sits: under a launcher, under torchrun or srun, or alone."""

import contextlib
import functools
import hashlib
import os
import shlex
import socket
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import torch
from torch import nn

from paceline._checkpoint.storage import Distant, Nearby, Store
from paceline._exchange.groups import nccl_identity
from paceline._launch.fleets.external import placement
from paceline._launch.fleets.external.enlistment import Enlistment
from paceline._monitor.sinks.notebook import NotebookView, page_from_log
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.configs import CONFIG_VARIABLE, WorkerConfig
from paceline._protocol.errors import UsageError
from paceline._protocol.messages import Hello, Route, Worker
from paceline._protocol.records import Opened, Record, Started
from paceline._protocol.requests import JoinHub
from paceline._protocol.settings import Settings, parse_settings
from paceline._run_folder.folder import checkpoints_in, notebook_shell, script_name
from paceline._transport import dial
from paceline._transport.checkpoint_client import CheckpointClient
from paceline._transport.link import Link, Listener, LocalLink, SocketLink

_ATTACH_S = 30.0
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@functools.cache
def _ticket() -> WorkerConfig | None:
    """Taken out of the environment, so that the script's own children do not get the secret."""
    text = os.environ.pop(CONFIG_VARIABLE, None)
    return msgspec.json.decode(text, type=WorkerConfig) if text else None


@functools.cache
def _enlistment() -> Enlistment | None:
    """For a process that an engine has started as one of several."""
    if _ticket():
        with contextlib.suppress(UsageError):
            placement.claim()  # Under `srun paceline run`, the script's children must not.
        return None
    place = None if _is_set(placement.ALONE_VARIABLE) else placement.claim()
    return Enlistment(place) if place else None


def is_launched() -> bool:
    """Under an engine this is known only once there is a `Run`, since plain loops run there too."""
    return _ticket() is not None or Environment.enlisted


class Environment:
    enlisted = False
    _taken = False

    def __init__(self, model: nn.Module, settings: Mapping[str, object]) -> None:
        ticket, self._enlistment = _ticket(), _enlistment()
        if self._enlistment:
            self._refuse_a_second_run()  # The first one's coordinator has gone by now.
            ticket = self._enlistment.ticket(parse_settings(settings).formation_timeout)
            Environment.enlisted = True
        self._ticket = ticket
        self._script = script_name()
        self._terminal = Terminal()
        self._opened: Opened | None = None  # These two are known only to a Run that is alone.
        self._started = False
        self.inline = NotebookView(self._page)
        self.rank = ticket.rank if ticket else 0
        self.flags = ticket.endpoint.flags if ticket else {}
        self.joiner = ticket is not None and ticket.joiner
        self.alone = ticket is None
        self._outpost = ticket.remote_host if ticket else None
        self.route = self._outpost.route if self._outpost else Route()
        self.script_digest = _script_digest() if ticket else None
        self.device = _check(torch.device(ticket.device)) if ticket else _best_device(model)

    def folder(
        self, dir_: str | os.PathLike[str] | None, resume: bool | None, settings: Settings
    ) -> tuple[str | None, bool]:
        """The run folder, if any is named, and whether to resume. A flag wins over a keyword, and
        that over the environment."""
        ticket = self._ticket
        if not isinstance(dir_, str | os.PathLike | None) or not isinstance(resume, bool | None):
            raise UsageError(
                f"dir must be a path and resume True or False: got {dir_!r}, {resume!r}"
            )
        asked = (ticket and ticket.dir) or dir_ or os.environ.get("PACELINE_DIR")
        if ticket and ticket.resume:
            resume = True
        elif resume is None:
            resume = _is_set("PACELINE_RESUME")
        return self.store(settings).locate(
            os.fspath(asked) if asked else None, resume=resume
        ), resume

    def store(self, settings: Settings) -> Store:
        ticket = self._ticket
        home = Path(ticket.home) if ticket else Path.cwd()
        if ticket and ticket.remote_host:
            return Distant(
                CheckpointClient(ticket.endpoint, settings.stall_timeout),
                home,
                ticket.remote_host.spool,
            )
        # The stored folder of a module or a notebook may also be named after its file.
        return Nearby(
            home, self._script, *(Path(first).name for first in sys.argv[:1] if not ticket)
        )

    def attach(self, attach: JoinHub) -> socket.socket:
        """Take a place in the hub."""
        assert self._ticket is not None
        return dial.Request(self._ticket.endpoint, attach, _ATTACH_S).socket

    def take(self) -> Worker:
        if self._ticket:
            self._refuse_a_second_run()
        Environment._taken = True
        gpu = nccl_identity(self.device)
        label = self._ticket.label if self._ticket else str(self.device)
        host = self._outpost.host if self._outpost else socket.gethostname()
        return Worker(self.rank, host, os.getpid(), label, gpu)

    def connector(self, hello: Hello) -> Callable[[Listener], Link]:
        ticket = self._ticket
        if ticket:
            return lambda listener: SocketLink(hello, listener, ticket.endpoint)
        return lambda listener: LocalLink(hello, listener, self._script, self._show)

    def on_first_signal(self, signum: int) -> None:
        if self._enlistment:
            self._enlistment.on_signal(signum)
        elif self.alone:
            how = "interrupt" if notebook_shell() else "press Ctrl-C"
            text = f"\npaceline: committing and saving; {how} again to stop at once\n"
            os.write(2, text.encode())

    def leave(self, error: BaseException | None) -> None:
        """The last that a `Run` does."""
        if self._enlistment:
            self._enlistment.leave(error)
        elif self._opened and (self._opened.settings or Settings()).summary:
            self.inline.show()

    def sign_off(self, folder: Path | None) -> None:
        """Say how to go on after a run that did not complete. A launcher does that itself."""
        self._terminal.close()
        if not (self.alone and folder and checkpoints_in(folder)):
            return
        if notebook_shell():
            # `Interrupted` is a `SystemExit`, which IPython takes for an attempt to quit.
            warnings.filterwarnings("ignore", "To exit: use", module="IPython")
            self._terminal.warn(f"to resume: make the Run with dir={str(folder)!r}, resume=True")
        else:
            command = shlex.join([Path(sys.executable).name, *sys.orig_argv[1:]])
            settings = f"PACELINE_DIR={shlex.quote(str(folder))} PACELINE_RESUME=1"
            self._terminal.warn(f"to resume: {settings} {command}")

    def _show(self, record: Record) -> None:
        self._terminal.show(record)
        self._opened = record if isinstance(record, Opened) else self._opened
        self._started |= isinstance(record, Started)

    def _page(self) -> str | None:
        return page_from_log(Path(self._opened.folder)) if self._opened and self._started else None

    def _refuse_a_second_run(self) -> None:
        if Environment._taken:
            launcher = self._enlistment.engine if self._enlistment else "`paceline run`"
            raise UsageError(
                f"under {launcher} a script has one Run, and this is a second; launch it once "
                "for each, or run it with python alone"
            )


def _script_digest() -> str | None:
    try:
        # Unlike sys.argv[0], this still leads to the script after a change of directory.
        path = Path(getattr(sys.modules["__main__"], "__file__", None) or sys.argv[0])
        # A checkout on another system may have other line ends, and is the same script.
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except (OSError, IndexError):
        return None


def _is_set(variable: str) -> bool:
    text = os.environ.get(variable, "")
    if text.strip().lower() not in _YES + _NO:
        raise UsageError(f"{variable} is {text!r}, but must be 1 or 0")
    return text.strip().lower() in _YES


def _best_device(model: nn.Module) -> torch.device:
    if on_gpu := next((p.device for p in model.parameters() if p.is_cuda), None):
        return on_gpu
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _check(device: torch.device) -> torch.device:
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(
            f"this worker was given a GPU, but torch {torch.__version__} cannot use CUDA here; "
            "install a CUDA build of torch, or pass --devices cpu"
        )
    return device
