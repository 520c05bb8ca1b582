"""Puts the questions to all hosts, in an order in which no check disturbs another."""

import contextlib
import copy
import functools
import ipaddress
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from paceline._doctor import meter
from paceline._doctor import questions as q
from paceline._doctor.chart import Chart, Results
from paceline._doctor.visit import Visit
from paceline._launch import admission
from paceline._launch.children import Children
from paceline._launch.cluster.spec import Cluster
from paceline._launch.fleets.ssh import hosts, logins
from paceline._launch.fleets.ssh.shell import GREETING_S, is_local
from paceline._launch.mailbox import Mailbox, Signal
from paceline._protocol.configs import Address
from paceline._protocol.errors import UsageError

_ANSWER_S = 30.0  # Beyond any deadline that the probe has itself.
_CONNECT_S = 60.0  # A relay may try two addresses.
_HOST_S = GREETING_S + _CONNECT_S + q.TORCH_S + meter.MEASURE_S + 5 * _ANSWER_S
_FAREWELL_S = 3.0
_NOTICE_S = 15.0


def examine(cluster: Cluster, waiting: Callable[[Sequence[Chart]], None]) -> Results:
    """`waiting` hears now and then which hosts are taking long. No process outlives this."""
    mailbox, secret = Mailbox(), secrets.token_hex(32).encode()
    with mailbox.receiving_signals(), contextlib.ExitStack() as stack:
        try:
            public, trouble = admission.listen_on(hosts.listen_address(cluster)), None
        except UsageError as error:
            # A tunnel has to lead somewhere, for the checks that need no network.
            public, trouble = admission.listen_on(Address("127.0.0.1", 0)), str(error)
        stack.enter_context(public)
        try:
            stack.enter_context(meter.standing_in(public, secret))
        except OSError as error:
            trouble = f"cannot stand in for the coordinator: {error.strerror}"
        children = stack.enter_context(Children())
        visits = [Visit(cluster, index, children) for index in range(len(cluster.hosts))]
        stack.callback(_leave, visits)
        tour = _Tour(cluster, visits, secret, public.getsockname()[1], networked=not trouble)
        done, signum, noticed_at = _in_background(tour.make), None, time.monotonic()
        while not done.done() and signum is None:
            if isinstance(news := mailbox.next(), Signal):
                signum = news.signum
            elif time.monotonic() > noticed_at + _NOTICE_S:
                noticed_at = time.monotonic()
                waiting([visit.chart for visit in visits if visit.chart.pending])
        if signum is None:
            done.result()
        return Results([copy.copy(visit.chart) for visit in visits], trouble, signum)


class _Tour:
    def __init__(
        self, cluster: Cluster, visits: list[Visit], secret: bytes, port: int, *, networked: bool
    ) -> None:
        self._cluster, self._visits, self._networked = cluster, visits, networked
        self._secret, self._port = secret, port
        self._logins = threading.Semaphore(logins.AT_ONCE)

    def make(self) -> None:
        _at_once(self._meet, self._visits)
        routes = {
            v: v.chart.link.route for v in self._visits if isinstance(v.chart.link, q.Connected)
        }
        direct = [visit for visit, route in routes.items() if not route.tunnel]
        reached = (routes[visit].reached for visit in direct)
        head = next((each for each in reached if not ipaddress.ip_address(each).is_loopback), None)
        if len(direct) > 1:
            _introduce(direct, head)
        for visit in routes:
            if not is_local(self._cluster.hosts[visit.chart.index]):
                patience_s = meter.MEASURE_S + _ANSWER_S
                visit.chart.speed = visit.ask("bandwidth", q.Measure(), q.Speed, patience_s)

    def _meet(self, visit: Visit) -> None:
        with self._logins:
            shell = visit.log_in(self._port)
        if shell is None:
            return
        survey = q.Survey(
            approach=hosts.approach(self._cluster, shell, self._secret, self._port),
            devices=shell.host.devices,
            interface=shell.host.interface,
            patience_s=_HOST_S * len(self._visits),
        )
        chart = visit.chart
        chart.facts = facts = visit.ask("devices", survey, q.Facts, _ANSWER_S)
        if not isinstance(facts, q.Facts):
            return
        # A relay cannot do without a temporary folder.
        if self._networked and isinstance(facts.temp, q.Temp):
            chart.link = visit.ask("coordinator", q.Connect(), q.Connected, _CONNECT_S)
        chart.torch = visit.ask("versions", q.TryTorch(), q.Torch, q.TORCH_S + _ANSWER_S)


def _introduce(visits: list[Visit], head: str | None) -> None:
    """Each host dials each other, as workers do before they form a group."""

    def listen(visit: Visit) -> None:
        visit.chart.beacon = visit.ask("peers", q.Listen(head), q.Listening, _ANSWER_S)

    def dial(visit: Visit) -> None:
        others = {peer.chart.index: at for peer, at in beacons.items() if peer is not visit}
        answer = visit.ask("peers", q.Dial(tuple(others.values())), q.Dialled, _ANSWER_S)
        if isinstance(answer, q.Dialled):
            visit.chart.dials = dict(zip(others, answer.failures, strict=True))
        else:
            visit.chart.dials = answer

    _at_once(listen, visits)
    beacons = {v: v.chart.beacon.beacon for v in visits if isinstance(v.chart.beacon, q.Listening)}
    _at_once(dial, beacons)


def _leave(visits: list[Visit]) -> None:
    for visit in visits:
        visit.hang_up()
    deadline = time.monotonic() + _FAREWELL_S
    for visit in visits:
        visit.await_end(max(0.0, deadline - time.monotonic()))


def _at_once(job: Callable[[Visit], None], visits: Iterable[Visit]) -> None:
    for done in [_in_background(functools.partial(job, visit)) for visit in visits]:
        done.result()


def _in_background(job: Callable[[], None]) -> Future[None]:
    """Not on an executor, whose threads would hold up the exit after an interrupt."""
    done: Future[None] = Future()

    def work() -> None:
        try:
            job()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=work, daemon=True).start()
    return done
