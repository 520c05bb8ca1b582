"""The record stream as a person reads it."""

import contextlib
import statistics
import sys
from collections import deque
from dataclasses import dataclass
from typing import Literal, TextIO

from paceline._protocol import records as r
from paceline._protocol.progress import Metrics

Verbosity = Literal["quiet", "normal", "verbose"]


@dataclass
class _Tally:
    where: str = ""
    samples: int = 0
    busy_s: float = 0.0
    present_s: float = 0.0
    present: bool = True


class Terminal:
    """Progress goes to standard output. Warnings and errors go to standard error."""

    def __init__(self, verbosity: Verbosity = "normal") -> None:
        self._verbosity = verbosity
        self._folder = ""
        self._epochs = 0
        self._recent_s: deque[float] = deque(maxlen=5)
        self._elapsed_s = 0.0
        self._tallies: dict[int, _Tally] = {}

    def show(self, record: r.Record) -> None:
        match record:
            case r.Opened():
                self._folder = record.folder
            case r.Entered(worker):
                tally = self._tallies.setdefault(worker.rank, _Tally())
                tally.where, tally.present = worker.device, True
            case r.Departed(worker):
                self._tallies.setdefault(worker.rank, _Tally()).present = False
            case r.Started():
                self._epochs = record.epochs
                self.say(
                    f"paceline: {_count(len(record.workers), 'worker')}, "
                    f"{_count(record.epochs, 'epoch')} of {_count(record.samples, 'sample')}, "
                    f"in {self._folder}"
                )
            case r.Round():
                self._round(record)
            case r.Epoch():
                self._epoch(record)
            case r.Checkpoint():
                self._detail(f"rank {record.rank} saved {record.path}")
            case r.Note(text, detail=True):
                self._detail(text)
            case r.Note(text):
                self.say(f"paceline: {text}")
            case r.Alert(kind="joined", count=1):
                self.say(f"paceline: {record.text}")
            case r.Alert():
                again = f" ({_count(record.count, 'more time')})" if record.count > 1 else ""
                self.warn(f"warning: {record.text}{again}")
            case r.Ended(status=0):
                self._summary()

    def say(self, text: str) -> None:
        if self._verbosity != "quiet":
            _write(sys.stdout, text)

    def warn(self, text: str) -> None:
        _write(sys.stderr, f"paceline: {text}")

    def _detail(self, text: str) -> None:
        if self._verbosity == "verbose":
            self.say(f"  {text}")

    def _round(self, record: r.Round) -> None:
        for tally in self._tallies.values():
            tally.present_s += record.duration_s * tally.present
        for share in record.shares:
            tally = self._tallies.setdefault(share.rank, _Tally())
            tally.samples += share.samples
            tally.busy_s += share.busy_s
        split = " + ".join(str(share.samples) for share in record.shares)
        line = f"round {record.round}: {split} samples in {format_duration(record.duration_s)}"
        if record.window_s is not None and record.reason:
            line += f"; window of {format_duration(record.window_s)} {record.reason}"
        self._detail(line)

    def _epoch(self, record: r.Epoch) -> None:
        self._recent_s.append(record.duration_s)
        self._elapsed_s += record.duration_s
        timing = format_duration(record.duration_s)
        if epochs_left := self._epochs - record.epoch - 1:
            timing += f"  ETA {format_duration(epochs_left * statistics.mean(self._recent_s))}"
        parts = [
            f"epoch {record.epoch + 1:>{len(str(self._epochs))}}/{self._epochs}",
            *_format_metrics(record.metrics),
            f"[{timing}]",
        ]
        if record.skipped:
            parts.append(f"ended early: {_count(record.skipped, 'sample')} skipped")
        self.say("  ".join(parts))

    def _summary(self) -> None:
        total = sum(tally.samples for tally in self._tallies.values())
        self.say(f"trained on {_count(total, 'sample')} in {format_duration(self._elapsed_s)}")
        if not total:
            return
        self.say(f"  rank  {'device':<8}{'samples':>14}{'share':>8}{'idle':>16}")
        for rank, tally in sorted(self._tallies.items()):
            idle_s = max(0.0, tally.present_s - tally.busy_s)
            idle = f"{format_duration(idle_s)} ({idle_s / (tally.present_s or 1):.0%})"
            self.say(
                f"  {rank:>4}  {tally.where:<8}{tally.samples:>14,}{tally.samples / total:>8.1%}"
                f"{idle:>16}{'' if tally.present else '  gone'}"
            )


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def _format_metrics(metrics: Metrics) -> list[str]:
    def number(value: float) -> str:
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"

    return [f"{_printable(name)}={number(value)}" for name, value in metrics.items()]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _printable(text: str) -> str:
    """Users' text must not move the cursor or restyle the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    lines = "\n".join(map(_printable, text.split("\n")))
    # A closed terminal or a full disk must not end a run.
    with contextlib.suppress(OSError, ValueError):
        stream.write(lines.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
