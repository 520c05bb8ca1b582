"""Turns a command line into a `Launch`."""

import functools
import inspect
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from paceline._cli import look
from paceline._launch import devices as devices_
from paceline._launch import launcher
from paceline._launch.join import join as join_run
from paceline._launch.workers import Launch
from paceline._monitor.terminal import Terminal
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS, RunFailed, UsageError
from paceline._protocol.settings import SETTINGS, parse_settings

app = typer.Typer(
    help="Train one PyTorch model on devices of mixed speed that come and go.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# All that follows SCRIPT is the script's, even where it looks like one of our flags.
_STOP_AT_SCRIPT = {"allow_interspersed_args": False}

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script.")]
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="ARGS", help="Passed on to the script.")
]
WorkerCount = Annotated[
    int | None,
    typer.Option(metavar="N", help="The first N GPUs, or N CPU workers where there is no GPU."),
]
DeviceList = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="One worker for each, as in cuda:0,cpu. Default: every GPU."),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print only warnings and errors.")]


def _with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command a flag for each setting, in place of its `**settings`."""
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    for setting in SETTINGS.values():
        default = "" if setting.default is None else f" Default: {str(setting.default).lower()}."
        option = typer.Option(
            None,
            metavar="VALUE",
            help=f"{setting.purpose}: {setting.accepts}.{default}",
            rich_help_panel="Settings (also keywords of Run; a flag wins)",
        )
        parameters.append(
            inspect.Parameter(
                setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=str | None
            )
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


@app.command(context_settings=_STOP_AT_SCRIPT)
@_with_setting_flags
def run(
    script: Script,
    arguments: Arguments = None,
    workers: WorkerCount = None,
    devices: DeviceList = None,
    folder: Annotated[
        str | None,
        typer.Option("--dir", metavar="RUN_DIR", help="Default: runs/<script>-<time>."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest checkpoint.")
    ] = False,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", min=0, help="Start dead workers again, N times in all.")
    ] = 0,
    quiet: Quiet = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Also print every round.")] = False,
    **settings: Any,
) -> None:
    """Train with one worker for each device. Our flags go before SCRIPT."""
    if quiet and verbose:
        raise UsageError("give --quiet or --verbose, not both")
    flags = {name: text for name, text in settings.items() if text is not None}
    chosen = _choose(workers, devices)
    parse_settings(flags).check_cohort(len(chosen))
    launch = Launch(
        script=_readable(script),
        arguments=tuple(arguments or ()),
        devices=chosen,
        flags=flags,
        dir=str(Path(folder).expanduser().resolve()) if folder else None,
        resume=resume,
        max_restarts=max_restarts,
    )
    terminal = Terminal("quiet" if quiet else "verbose" if verbose else "normal")
    raise typer.Exit(launcher.run(launch, terminal, functools.partial(_resume_command, launch)))


@app.command(context_settings=_STOP_AT_SCRIPT)
def join(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The live run's folder.")],
    script: Script,
    arguments: Arguments = None,
    workers: WorkerCount = None,
    devices: DeviceList = None,
    quiet: Quiet = False,
) -> None:
    """Add workers to a run that is live on this machine."""
    launch = Launch(_readable(script), tuple(arguments or ()), _choose(workers, devices))
    raise typer.Exit(join_run(folder, launch, Terminal("quiet" if quiet else "normal")))


app.command()(look.status)
app.command()(look.report)


@app.command()
def demo(
    dashboard: Annotated[
        str | None, typer.Option(metavar="PORT", help="Serve the live dashboard. 0 takes any port.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="RUN_DIR", help="Keep its files. Default: it leaves none."),
    ] = None,
) -> None:
    """Train a small transformer on two CPU workers, one slowed on purpose. No download."""
    script = Path(__file__).parent.parent / "_demo.py"
    flags = {} if dashboard is None else {"dashboard": dashboard}
    parse_settings(flags)
    with tempfile.TemporaryDirectory(prefix="paceline-demo-") as scratch:
        kept = str(folder.expanduser().resolve()) if folder else None
        launch = Launch(str(script), (), (devices_.Device("cpu"),) * 2, flags, kept or scratch)
        status = launcher.run(launch, Terminal(), resume_command=None)
    raise typer.Exit(status)


def main() -> None:
    try:
        app(prog_name="paceline")
    except UsageError as error:
        _fail(error, USAGE_STATUS)
    except RunFailed as error:
        _fail(error, FAILED_STATUS)


def _fail(error: Exception, status: int) -> NoReturn:
    Terminal().warn(f"error: {error}")
    sys.exit(status)


def _choose(workers: int | None, devices: str | None) -> tuple[devices_.Device, ...]:
    gpus = devices_.visible_gpus(os.environ, devices_.installed_gpus())
    return tuple(devices_.choose(workers, devices, gpus))


def _readable(script: str) -> str:
    try:
        Path(script).open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot run the script {script}: {error.strerror}") from None
    return script


def _resume_command(launch: Launch, folder: str) -> str:
    words = ["paceline", "run", "--resume", "--dir", folder]
    words += ["--devices", ",".join(device.label for device in launch.devices)]
    if launch.max_restarts:
        words += ["--max-restarts", str(launch.max_restarts)]
    for name, text in launch.flags.items():
        words += [f"--{name.replace('_', '-')}", text]
    return shlex.join([*words, launch.script, *launch.arguments])
