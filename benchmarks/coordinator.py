"""The coordinator's CPU time for a round, with simulated workers that span 8:1 in speed.

    python benchmarks/coordinator.py

"Decisions" is the coordinator proper, on a round's messages and ticks. "With the wire" adds
decoding, encoding and authenticating them, and recording the round, but no system call. Heartbeats
and telemetry go by the clock and not by the round, so they are given for each second.
"""

import statistics
import time
from collections import Counter, deque

from paceline._coordinator import events as e
from paceline._coordinator.core import Coordinator
from paceline._monitor.recorder import Recorder
from paceline._protocol import messages as m
from paceline._protocol import records, spans
from paceline._protocol.configs import ExpectedWorkers
from paceline._protocol.job import DataSpec, Job, TrainingSpec
from paceline._protocol.progress import START, Progress, opening, training
from paceline._protocol.sums import Sum
from paceline._protocol.telemetry import Resources
from paceline._transport.wire.frames import Channel

SIZES = (125, 250, 500, 1000)
BATCH_SIZE = 32
WARM_UP, ROUNDS = 4, 15
JOB = Job(spec=TrainingSpec(data=DataSpec(samples=10**10, batch_size=BATCH_SIZE)), epochs=1)


class Cohort:
    def __init__(self, size):
        self.spent_s = Counter()
        self.rounds = 0
        self._size, self._now = size, 0.0
        self._coordinator = Coordinator(ExpectedWorkers(launched=size, starting=tuple(range(size))))
        self._recorder = Recorder(None)
        self._ours, self._theirs = (Channel(b"k", b"k", m.ToCoordinator) for _ in range(2))
        self._replies, self._windows, self._awaits = deque(), {}, {}
        self._handle(e.FolderClaimed("simulated"))
        session = m.SessionState(
            progress=Progress(
                seed=0, effective_batch=JOB.spec.effective_batch, size=JOB.spec.data.size
            ),
            arrival=m.Arrival(awaits=START),
        )
        for rank in range(size):
            self._replies.append((rank, m.Hello(m.Worker(rank, f"h{rank // 8}", 1), JOB, session)))
        self._answer()

    def do_a_round(self):
        windows, self._windows = self._windows, {}
        for rank, window in windows.items():
            step_s = 0.01 * (1 + rank % 8)
            steps = min(window.steps, round((window.deadline_s or 1) / step_s))
            trained, _ = spans.cut(window.lease, steps * BATCH_SIZE)
            sums = {"loss": Sum(1.0, steps * BATCH_SIZE)}
            report = m.WindowReport(
                trained=trained, steps=steps, busy_s=steps * step_s, step_s=step_s, sums=sums
            )
            self._replies.append((rank, m.Arrival(awaits=training(0), report=report)))
        for _ in range(10):
            self._now += max(reply.report.busy_s for _, reply in self._replies) / 10
            self._handle(e.Tick())
        self._answer()

    def let_a_second_pass(self):
        telemetry = m.Telemetry(
            ({"training": 0.98}, {"exchange": 0.02}), Resources(process_ram=1e9)
        )
        self._replies += [
            (rank, each) for rank in range(self._size) for each in (m.Heartbeat(), telemetry)
        ]
        self._answer()

    def _answer(self):
        while self._replies:
            rank, reply = self._replies.popleft()
            frame = self._theirs.pack(reply)
            began = time.process_time()
            (message,) = self._ours.unpack(frame)
            self.spent_s["wire"] += time.process_time() - began
            self._handle(e.Received(rank, message))

    def _handle(self, event):
        began = time.process_time()
        effects = self._coordinator.handle(event, self._now)
        decided = time.process_time()
        for effect in effects:
            if isinstance(effect, e.Send):
                self._ours.pack(effect.message)
            else:
                self._recorder.add(effect)
        self.spent_s["wire"] += time.process_time() - decided
        self.spent_s["decisions"] += decided - began
        for effect in effects:
            self.rounds += isinstance(effect, records.Round)
            if isinstance(effect, e.Send):
                self._obey(effect.link, effect.message)

    def _obey(self, rank, message):
        match message:
            case m.Reduce() | m.Transfer():
                self._replies.append((rank, m.Prepared(message.exchange)))
            case m.Window():
                self._windows[rank] = message
            case m.Proceed():
                awaits = self._awaits[rank] = training(0) if rank in self._awaits else opening(0)
                self._replies.append((rank, m.Arrival(awaits=awaits, changes=m.ScriptChanges())))


def costs(size):
    """Medians, in ms: a round's decisions, the round with the wire, and a second of the clock."""
    cohort, rounds, seconds = Cohort(size), [], []
    for count in range(1, WARM_UP + ROUNDS + 1):
        cohort.spent_s.clear()
        cohort.do_a_round()
        assert cohort.rounds == count
        rounds.append((cohort.spent_s["decisions"], cohort.spent_s.total()))
        cohort.spent_s.clear()
        cohort.let_a_second_pass()
        seconds.append(cohort.spent_s.total())
    columns = (*zip(*rounds, strict=True), seconds)
    return [1000 * statistics.median(column[WARM_UP:]) for column in columns]


def measure():
    return {size: costs(size)[0] for size in SIZES}


if __name__ == "__main__":
    print(
        "| Simulated workers | Decisions, ms a round | With the wire | By the clock, ms a second |"
    )
    print("|---|---|---|---|")
    for size in SIZES:
        print(f"| {size:,} | " + " | ".join(f"{cost:.1f}" for cost in costs(size)) + " |")
