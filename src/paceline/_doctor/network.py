"""Findings on a host's links: to the coordinator, and to the other hosts."""

from collections.abc import Iterator, Sequence

from paceline._doctor import questions as q
from paceline._doctor.chart import Chart
from paceline._doctor.report import Finding, error, ok, warning
from paceline._launch.cluster.spec import Cluster
from paceline._launch.fleets.ssh.shell import is_local
from paceline._monitor import words

_SLOW_BYTES_PER_S = 100e6 / 8
_EXAMPLE_MB = 100
_NAMED_PEERS = 3


def findings(cluster: Cluster, chart: Chart, charts: Sequence[Chart]) -> Iterator[Finding]:
    host = cluster.hosts[chart.index]
    if isinstance(link := chart.link, q.Failed):
        fix = (
            "set coordinator.host to an address that it can reach and open coordinator.port to "
            "it, or set tunnel: true"
        )
        if is_local(host):
            fix = "see that loopback is up, and that no firewall blocks it"
        elif host.tunnel:
            fix = "see that its sshd has AllowTcpForwarding and AllowStreamLocalForwarding"
        yield error("coordinator", link.why, fix)
    elif link and link.route.tunnel:
        yield ok("coordinator", "reached through the ssh tunnel")
        if len(charts) > 1:
            yield ok("peers", "none dialled: with a tunnel, all weights go through the hub")
    elif link:
        yield ok("coordinator", f"reached at {link.to}")
    yield from _peers(cluster, chart, charts)
    if isinstance(chart.speed, q.Failed):
        fix = "the link is very slow or stalls; check its MTU, and whether it loses packets"
        yield error("bandwidth", f"could not be measured: {chart.speed.why}", fix)
    elif chart.speed:
        yield _bandwidth(chart.speed)


def _peers(cluster: Cluster, chart: Chart, charts: Sequence[Chart]) -> Iterator[Finding]:
    for answer, what in ((chart.beacon, "listen for"), (chart.dials, "dial")):
        if isinstance(answer, q.Failed):
            fix = "set its interface, or use backend hub"
            yield error("peers", f"cannot {what} other hosts: {answer.why}", fix)
    if not isinstance(chart.dials, dict) or not chart.dials:
        return
    failures = [
        f"{cluster.hosts[index].host} ({_address(charts[index])}): {why}"
        for index, why in chart.dials.items()
        if why
    ]
    if not failures:
        yield ok(
            "peers", f"from {_address(chart)}, {words.count(len(chart.dials), 'host')} reached"
        )
        return
    if (more := len(failures) - _NAMED_PEERS) > 0:
        failures[_NAMED_PEERS:] = [f"nor {more:,} more"]
    yield warning(
        "peers",
        f"from {_address(chart)}, cannot reach {'; '.join(failures)}"
        ", so backend auto will use the hub",
        "for Gloo or NCCL, let the hosts dial each other on any port, or set their interface",
    )


def _address(chart: Chart) -> str:
    assert isinstance(chart.beacon, q.Listening)
    return chart.beacon.beacon.host


def _bandwidth(speed: q.Speed) -> Finding:
    up, down = speed.up_bytes_per_s, speed.down_bytes_per_s
    values = {"up_bytes_per_s": up, "down_bytes_per_s": down}
    text = f"{_megabits(up)} Mbit/s up, {_megabits(down)} down"
    if (slower := min(up, down)) >= _SLOW_BYTES_PER_S:
        return ok("bandwidth", text, **values)
    taken = words.duration(_EXAMPLE_MB * 1e6 / max(slower, 1))
    return warning(
        "bandwidth",
        f"{text}: a round would take {taken} or more for each {_EXAMPLE_MB} MB of weights",
        "use a faster link, or expect long windows, and every host to wait for each exchange",
        **values,
    )


def _megabits(bytes_per_s: int) -> str:
    rate = bytes_per_s * 8 / 1e6
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
