"""From what the hosts answered to findings. Nothing here waits, or touches a host."""

from collections.abc import Iterator
from typing import get_args

from msgspec.structs import replace

from paceline._doctor import network, software
from paceline._doctor import questions as q
from paceline._doctor.chart import Chart, Check, Results
from paceline._doctor.report import Finding, error, ok, warning
from paceline._launch.cluster.spec import Cluster, where
from paceline._launch.fleets.ssh.shell import HostError, is_local

_GIB = 2**30
_BLAMED: dict[str | None, Check] = {"path": "path", "python": "versions"}


def diagnose(cluster: Cluster, results: Results, release: str | None) -> Iterator[Finding]:
    """`release` is that of Paceline on this machine."""
    if results.port_trouble:
        fix = "see to that, or set coordinator.port; until then the network goes unchecked"
        yield error("coordinator", results.port_trouble, fix)
    for chart in results.charts:
        found = [
            *_access(cluster, chart),
            *software.versions(cluster, chart, results.charts, release),
            *software.devices(cluster, chart),
            *_surroundings(cluster, chart),
            *network.findings(cluster, chart, results.charts),
        ]
        if results.signum and chart.pending:
            fix = "run the doctor again, and let it finish"
            found.append(error(chart.pending, "interrupted before the host answered", fix))
        for finding in sorted(found, key=lambda finding: get_args(Check).index(finding.check)):
            yield replace(finding, host=cluster.hosts[chart.index].host)


def _access(cluster: Cluster, chart: Chart) -> Iterator[Finding]:
    remote = not is_local(cluster.hosts[chart.index])
    if remote and (chart.greeted or (chart.refusal and chart.refusal.key in _BLAMED)):
        yield ok("ssh", "logged in")
    if chart.refusal:
        yield _refusal(cluster, chart.index, chart.refusal)
    if chart.lost:
        check, how = chart.lost
        fix = "see that the host stays up, and that its disks and GPU driver answer"
        yield error(check, f"lost the host during this check: {how}", fix)


def _refusal(cluster: Cluster, index: int, refusal: HostError) -> Finding:
    place = f"{where(cluster, f'hosts[{index}].{refusal.key}')}: " if refusal.key else ""
    # A host that speaks another protocol has let ssh in, and no key is to blame.
    other: Check = "versions" if "protocol version" in refusal.problem else "ssh"
    return error(_BLAMED.get(refusal.key, other), place + refusal.problem, refusal.fix)


def _surroundings(cluster: Cluster, chart: Chart) -> Iterator[Finding]:
    if not isinstance(facts := chart.facts, q.Facts):
        return
    yield ok("path", facts.folder)
    yield _temp(facts.temp)
    if isinstance(facts.address, q.Failed):
        text = f"{where(cluster, f'hosts[{chart.index}].interface')} {facts.address.why}"
        yield error("interface", text, "name one of those, or leave interface out")
    elif facts.address:
        yield ok("interface", f"{cluster.hosts[chart.index].interface} has {facts.address}")


def _temp(temp: q.Temp | q.Failed) -> Finding:
    fix = "checkpoints pass through it, so make room there, or set TMPDIR to another folder"
    if isinstance(temp, q.Failed):
        return error("temp", f"cannot write to the temporary folder: {temp.why}", fix)
    text = f"{temp.folder} has {temp.free_bytes / _GIB:,.1f} GiB free"
    return ok("temp", text) if temp.free_bytes >= _GIB else warning("temp", text, fix)
