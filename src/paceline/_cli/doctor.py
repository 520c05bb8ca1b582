"""The `paceline doctor` command."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from paceline._doctor import probe, report
from paceline._doctor.checks import HostResults, run_checks
from paceline._doctor.diagnosis import diagnose
from paceline._launch.cluster.spec import Cluster
from paceline._monitor.sinks.screen import screen
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.errors import FAILED_STATUS, signal_name, signal_status
from paceline._protocol.records import jsonable

_NAMED_HOSTS = 5


def doctor(
    file: Annotated[
        Path | None,
        typer.Option("--cluster", metavar="FILE", help="Check these hosts, not this machine."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check versions, devices and the network, and say how to fix what would hinder a run."""
    cluster = Cluster(["localhost"]) if file is None else Cluster.load(file)

    def waiting(hosts: Sequence[HostResults]) -> None:
        names = [f"{cluster.hosts[each.index].host} ({each.pending})" for each in hosts]
        if len(names) > _NAMED_HOSTS:
            names[_NAMED_HOSTS:] = [f"and {len(names) - _NAMED_HOSTS:,} more"]
        if names:
            Terminal().warn(f"waiting for {', '.join(names)}; Ctrl-C shows what is known so far")

    results = run_checks(cluster, waiting)
    found = report.report_of(diagnose(cluster, results, probe.own_release()))
    text = json.dumps(jsonable(found)) if as_json else "\n".join(report.lines(found))
    screen.write(sys.stdout, text)
    if results.signum:
        Terminal().warn(f"interrupted by {signal_name(results.signum)}")
        raise typer.Exit(signal_status(results.signum))
    raise typer.Exit(FAILED_STATUS if found.status == "error" else 0)
