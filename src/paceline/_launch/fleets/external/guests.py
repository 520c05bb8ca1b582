"""Workers that an engine has started, as the head sees them."""

import math
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from paceline._launch.fleets.external import calls as c
from paceline._launch.fleets.external.reception import Heard, Line
from paceline._launch.fleets.interface import WorkerExit
from paceline._protocol.configs import Endpoint
from paceline._protocol.errors import FAILED_STATUS
from paceline._protocol.records import Ended

_LATECOMER_S = 30.0
_FAREWELL_S = 30.0  # From the verdict, for each worker to leave its `Run`.
_VERDICT_S = 0.5  # A worker can hear the verdict a moment before the head does.
_BEAT_S = 1.0


@dataclass
class _Guest:
    rank: int
    pid: int
    at_home: bool  # On the head's node.
    active: bool = True  # Until its exit is posted.
    evicted: bool = False
    member_at: float | None = None  # When the coordinator last had it.
    bye_at: float | None = None
    released: bool = False


class Guests:
    """A `Fleet` that starts and kills nothing. A worker exits, to it, when it leaves its `Run`.

    An engine ends the head together with the workers of its node, or fails all workers for one. So
    the last to leave are kept waiting until the report is written.
    """

    def __init__(
        self,
        charter: c.Charter,
        endpoint: Endpoint,
        public_port: int | None,
        heard: Callable[[], Iterable[Heard]],
        post: Callable[[WorkerExit], None],
        clock: Callable[[], float],
    ) -> None:
        self._charter = charter
        self._endpoint = endpoint
        self._public_port = public_port
        self._heard = heard
        self._post = post
        self._clock = clock
        # torchrun ends the other ranks when one fails. srun lets them start, and wait for a head,
        # but ends all that is left on a node with that node's last task.
        self._under_srun = charter.placement.engine == "srun"
        self._running: dict[int, int] = {}
        self._expected: dict[int, float] = {}  # Ranks yet to knock, and until when they may.
        self._guests: dict[Line, _Guest] = {}
        self._folder: str | None = None  # Once training has begun.
        self._ended_at: float | None = None
        self._attended = False
        self._opened_at = self._beat_at = clock()

    @property
    def running(self) -> Mapping[int, int]:
        return dict(self._running)

    def size(self) -> int:
        return self._charter.placement.size

    def start(self, rank: int, *, joiner: bool) -> None:
        self._running[rank], self._expected[rank] = 0, math.inf

    def forget(self, ended: WorkerExit) -> None:
        self._running.pop(ended.rank, None)

    def kill(self, rank: int) -> None:
        self._ended_at = self._ended_at or self._clock()  # No other cause has the launcher kill.
        self._stop_expecting(rank)
        for guest in self._active():
            if guest.rank == rank:
                guest.evicted = True
                self._exit(guest, -signal.SIGKILL, "was dismissed")

    def tend(self, members: Collection[int], partition_s: float) -> None:
        now = self._clock()
        for line, call in self._heard():
            if isinstance(call, c.Knock):
                self._on_knock(line, call, members)
            elif guest := self._guests.get(line):
                self._on_leaving(line, guest, call)
        for line, guest in list(self._guests.items()):
            if guest.active and guest.rank in members:
                guest.member_at = now
            if self._ended_at is not None:
                if now > self._ended_at + _FAREWELL_S:
                    self._exit(guest, -signal.SIGHUP, "stopped answering")
            elif guest.active and now > (guest.member_at or now) + partition_s:
                self._evict(line, f"was out of touch for {partition_s:g} s")
            elif guest.bye_at is not None and now > guest.bye_at + _VERDICT_S:
                self._release(line, guest)
        self._tend_the_expected(now)
        if now >= self._beat_at + _BEAT_S:
            self._beat_at = now
            for line, guest in self._guests.items():
                if guest.bye_at is not None:
                    line.send(c.Beat())

    def close(self) -> None:
        """The lines stay open for `see_off`."""

    def began(self, folder: str) -> None:
        self._folder = folder
        for line in self._guests:
            line.send(c.Begun(folder))

    def ended(self) -> None:
        self._ended_at = self._clock()

    def see_off(self, ended: Ended) -> None:
        for line, guest in self._guests.items():
            line.send(c.Over(ended.status, ended.reason, guest.evicted))

    def _active(self) -> list[_Guest]:
        return [guest for guest in self._guests.values() if guest.active]

    def _on_knock(self, line: Line, knock: c.Knock, members: Collection[int]) -> None:
        rank, ours = knock.placement.rank, self._charter.placement
        if why := self._no_place(knock, members):
            line.send(c.Wait(why))
            line.hang_up()
            return
        joiner = self._expected.pop(rank, None) is None
        guest = self._guests[line] = _Guest(rank, knock.pid, knock.placement.node == ours.node)
        self._running[rank], self._attended = knock.pid, True
        port = None if guest.at_home else self._public_port
        line.send(
            c.Admit(
                endpoint=self._endpoint,
                public_port=port,
                folder=self._charter.folder,
                joiner=joiner,
            )
        )
        if self._folder:
            line.send(c.Begun(self._folder))
        if self._ended_at is None:
            self._expected = dict.fromkeys(self._expected, math.inf)  # formation_timeout applies.
        else:
            self.kill(rank)

    def _no_place(self, knock: c.Knock, members: Collection[int]) -> str | None:
        theirs, ours = knock.placement, self._charter.placement
        if (theirs.job, theirs.size) != (ours.job, ours.size):
            return f"it leads job {ours.job}, of {ours.size} ranks"
        if theirs.rank in self._expected:
            return None
        for line, twin in list(self._guests.items()):
            # A node that loses power closes no connection.
            if twin.active and twin.rank == theirs.rank and twin.member_at:
                if twin.rank not in members:
                    self._evict(line, "was replaced")
                break
        if theirs.rank in self._running:
            return f"process {self._running[theirs.rank]} has that rank"
        if self._under_srun or self._ended_at or not (self._folder and self._active()):
            return "that rank has been in its run already"
        return None

    def _on_leaving(self, line: Line, guest: _Guest, bye: c.Bye | None) -> None:
        if bye is None:
            del self._guests[line]
            self._exit(guest, -signal.SIGHUP, "died or was cut off")
            return
        guest.bye_at = self._clock()
        if guest.active:
            guest.active = False
            self._post(WorkerExit(guest.rank, guest.pid, bye.code, bye.how, bye.failure))

    def _release(self, line: Line, guest: _Guest) -> None:
        active = self._active()
        if guest.released or not active:
            return
        guest.released = True
        line.send(c.Go())
        holds_the_node = guest.at_home and not any(other.at_home for other in active)
        if not (self._under_srun and holds_the_node):
            line.hang_up()

    def _tend_the_expected(self, now: float) -> None:
        if not self._active() and (self._attended or now > self._opened_at + _LATECOMER_S):
            for rank in self._expected:
                self._stop_expecting(rank)
        for rank, deadline in list(self._expected.items()):
            if now >= deadline:
                del self._expected[rank]
                self._post(WorkerExit(rank, 0, -signal.SIGHUP, "did not reach `paceline.Run`"))

    def _stop_expecting(self, rank: int) -> None:
        if rank in self._expected:
            deadline = self._clock() + (_LATECOMER_S if self._under_srun else 0.0)
            self._expected[rank] = min(self._expected[rank], deadline)

    def _evict(self, line: Line, how: str) -> None:
        guest = self._guests.pop(line)
        self._exit(guest, -signal.SIGHUP, how)
        line.send(c.Over(FAILED_STATUS, f"rank {guest.rank} {how}", evicted=True))
        line.hang_up()

    def _exit(self, guest: _Guest, code: int, how: str) -> None:
        if guest.active:
            guest.active = False
            self._post(WorkerExit(guest.rank, guest.pid, code, how))
