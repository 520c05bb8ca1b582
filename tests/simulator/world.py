"""The fake clock, network and launcher that surround the real coordinator."""

import heapq
import itertools
import random
from collections import Counter

from paceline._coordinator import events as e
from paceline._coordinator.core import Coordinator
from paceline._protocol import messages as m
from paceline._protocol import records
from paceline._protocol.configs import ExpectedWorkers

from simulator.collectives import Collectives
from simulator.oracle import Oracle
from simulator.scenario import Script
from simulator.worker import SimWorker

TICK_S = 0.1


class Link:
    def __init__(self, number, worker, term):
        self.number, self.worker, self.term = number, worker, term
        self.cut = False  # What is in flight is lost.
        self.inbox = []
        self.free_at = {"up": 0.0, "down": 0.0}


class World:
    def __init__(self, job, workers, script=None, *, seed=0, exchange_s=0.002, jobs=None):
        self.job, self.script, self.exchange_s = job, script or Script(), exchange_s
        self.rng = random.Random(seed)
        self.now = 0.0
        self.oracle = Oracle(job, self.script.shards)
        self.collectives = Collectives(self)
        self.records = []  # (time, record)
        self.ended = None
        self.faults = Counter()
        self.workers = []
        self.watchers = []  # Called with each worker and message that passes the coordinator.
        self.launched = workers
        self._queue, self._order = [], itertools.count()
        self._links, self._members = {}, set()
        self._term, self._coordinator, self._paused_until = -1, None, 0.0
        self._start_coordinator(starting=tuple(range(workers)))
        for rank in range(workers):
            self.spawn(rank, joiner=False, job=(jobs or {}).get(rank))
        self.later(TICK_S, self._tick)

    # Running, and reading the results

    def run(self, limit_s=3600.0):
        """Run until every worker has ended. If training completed, check the promises."""
        while any(worker.alive for worker in self.workers) or not self.ended:
            self.now, _, owner, action, arguments = heapq.heappop(self._queue)
            assert self.now < limit_s, f"no end in {limit_s} simulated seconds"
            if owner and owner.frozen_until > self.now:
                entry = (owner.frozen_until, next(self._order), owner, action, arguments)
                heapq.heappush(self._queue, entry)
            elif owner is None or owner.alive:
                action(*arguments)
        for worker in self.workers:
            worker.unwind()
        if self.ended.status == 0:
            self.oracle.finished(self.finishers)
        return self

    @property
    def finishers(self):
        return [worker for worker in self.workers if isinstance(worker.outcome, m.Finish)]

    def of(self, kind):
        return [record for _, record in self.records if isinstance(record, kind)]

    def alerts(self, kind=None):
        return [alert for alert in self.of(records.Alert) if kind in (None, alert.kind)]

    def samples_by_rank(self):
        samples = Counter()
        for round_ in self.of(records.Round):
            samples.update({share.rank: share.samples for share in round_.shares})
        return samples

    def later(self, delay_s, action, *arguments, owner=None):
        """What belongs to an `owner` waits while that worker is frozen, and dies with it."""
        heapq.heappush(
            self._queue, (self.now + delay_s, next(self._order), owner, action, arguments)
        )

    def on(self, kind, action, *, nth=1):
        """Call `action(worker)` just after the nth such message has passed the coordinator."""
        seen = itertools.count(1)

        def watch(worker, message):
            if isinstance(message, kind) and next(seen) == nth:
                action(worker)

        self.watchers.append(watch)

    # Workers

    def spawn(self, rank, *, joiner=True, job=None):
        worker = SimWorker(self, rank, len(self.workers) + 1, job or self.job, joiner=joiner)
        self.workers.append(worker)
        return worker

    def kill(self, worker):
        worker.alive = False
        if link := worker.link:
            self._carry(link, "up", self._hang_up, link)
        self.later(0.05, self.handle, e.Exited(worker.rank, worker.identity.pid, "was killed"))

    def crash(self, worker):
        """Its script raises."""
        self.later(0, worker.crash, owner=worker)

    def freeze(self, worker, duration_s):
        worker.frozen_until = max(worker.frozen_until, self.now + duration_s)

    def preempt(self, worker):
        worker.inbox.put(m.Leave(15))
        self.later(0, worker.wake, owner=worker)

    # The network

    def connect(self, worker):
        if self._coordinator is None:
            self.later(0.1, self.connect, worker, owner=worker)
            return
        link = worker.link = Link(len(self._links), worker, self._term)
        self._links[link.number] = link
        self.upload(worker, worker.hello())
        self.later(0.5, self._beat, link, owner=worker)

    def upload(self, worker, message):
        if link := worker.link:
            self._carry(link, "up", self._at_coordinator, link, message)

    def cut(self, link):
        """The connection is reset. Each end finds out in its own time."""
        link.cut = True
        self.later(self.rng.uniform(0, 0.3), self._hang_up, link)
        self.later(self.rng.uniform(0, 0.3), self._redial, link, owner=link.worker)

    def delay(self, link, duration_s):
        link.free_at = {way: max(at, self.now + duration_s) for way, at in link.free_at.items()}

    def _carry(self, link, way, action, *arguments):
        at = link.free_at[way] = max(link.free_at[way], self.now) + self.rng.uniform(1e-5, 2e-4)
        self.later(at - self.now, action, *arguments)

    def _beat(self, link):
        if link.worker.link is link:
            self.upload(link.worker, m.Heartbeat())
            interval_s = self.job.settings.heartbeat_interval_s
            self.later(interval_s, self._beat, link, owner=link.worker)

    def _at_worker(self, link, message):
        """None stands for the end of the connection. A frozen worker's socket keeps the order."""
        if not link.cut:
            link.inbox.append(message)
            self.later(0, self._read, link, owner=link.worker)

    def _read(self, link):
        worker = link.worker
        while link.inbox and worker.link is link:
            message = link.inbox.pop(0)
            if message is None:
                self._redial(link)
                break
            worker.receive(message)
            if isinstance(message, m.Finish | m.Dismiss):
                worker.link = None
                self._carry(link, "up", self._hang_up, link)
        worker.wake()

    def _redial(self, link):
        if link.worker.link is link:
            link.worker.link = None
            self.connect(link.worker)

    # The coordinator

    def handle(self, event):
        coordinator = self._coordinator
        if self.now < self._paused_until:
            heapq.heappush(
                self._queue, (self._paused_until, next(self._order), None, self.handle, (event,))
            )
            return
        for effect in coordinator.handle(event, self.now) if coordinator else ():
            if self._coordinator is not coordinator:
                return  # It died with the rest unsent.
            match effect:
                case e.Send(number, message):
                    link = self._links[number]
                    self._carry(link, "down", self._at_worker, link, message)
                    self._observe(link.worker, message)
                case e.Hangup(number):
                    link = self._links[number]
                    link.term = None
                    self._carry(link, "down", self._at_worker, link, None)
                case _:
                    self._record(effect)

    def kill_coordinator(self, outage_s=0.5):
        if self._coordinator is None:
            return
        self._coordinator = None
        for link in self._links.values():
            if link.worker.link is link:
                self._carry(link, "down", self._at_worker, link, None)
        self.later(outage_s, self._restart_coordinator)

    def pause_coordinator(self, duration_s):
        """When it wakes, its timer fires before it reads what has piled up."""
        self._paused_until = self.now + duration_s
        self.later(duration_s, self.handle, e.Tick())

    def _restart_coordinator(self):
        alive = {worker.identity for worker in self.workers if worker.alive}
        if not self.of(records.Started):
            self._start_coordinator(
                starting=tuple({w.rank for w in alive if w.rank < self.launched})
            )
            return
        former = sorted(self._members, key=lambda worker: worker.pid)
        self._start_coordinator(former=tuple(former))
        for worker in former:
            if worker not in alive:
                self.handle(e.Exited(worker.rank, worker.pid, "was killed"))

    def _start_coordinator(self, **expected):
        self._term += 1
        expected_workers = ExpectedWorkers(
            launched=self.launched, term=self._term, ended=self.ended, **expected
        )
        self._coordinator = Coordinator(expected_workers)
        self.handle(e.FolderClaimed("folder"))

    def _at_coordinator(self, link, message):
        if link.term == self._term and not link.cut:
            self.handle(e.Received(link.number, message))
            self._observe(link.worker, message)

    def _hang_up(self, link):
        if link.term == self._term:
            link.term = None
            self.handle(e.Closed(link.number))

    def _observe(self, worker, message):
        for watch in self.watchers:
            watch(worker, message)

    def _record(self, record):
        self.records.append((self.now, record))
        if isinstance(record, records.Entered):
            self._members.add(record.worker)
        elif isinstance(record, records.Departed):
            self._members.discard(record.worker)
        elif isinstance(record, records.Ended):
            self.ended = self.ended or record

    def _tick(self):
        self.handle(e.Tick())
        self.later(TICK_S, self._tick)
