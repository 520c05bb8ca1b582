"""Copies a worker's output to the launcher's, with its name before each line."""

import contextlib
import math
import os
import re
import selectors
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Literal, NamedTuple

from paceline._monitor.sinks.screen import screen

Channel = Literal["stdout", "stderr"]

_HOLD_S = 10.0  # A worker that lives so long after a line was not on its way out.
_MAX_COMPARED_LINES = 2000
_MAX_LINE_BYTES = 2**16
_UNFINISHED_S = 1.0  # How long the start of a line waits for its end.
_PREFIX = re.compile(rb"\[(?:.*?:)??(\d+)\] ")


def copy_lines(source: IO[bytes], write: Callable[[bytes], None], prefix: bytes) -> None:
    """Copy until the source ends. A line that is slow or long goes in parts, each prefixed."""
    rest, due_at, is_open = b"", 0.0, False
    with source, selectors.DefaultSelector() as selector:
        selector.register(source, selectors.EVENT_READ)
        while True:
            if rest:
                wait_s = due_at - time.monotonic()
                if len(rest) >= _MAX_LINE_BYTES or wait_s <= 0 or not selector.select(wait_s):
                    write(prefix + rest)
                    rest, is_open = b"", True
            if not (data := os.read(source.fileno(), _MAX_LINE_BYTES)):
                break
            lines, had_begun = (rest + data).splitlines(keepends=True), bool(rest)
            rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if lines:
                write(b"".join(prefix + line for line in lines))
                is_open = False
            if lines or not had_begun:
                due_at = time.monotonic() + _UNFINISHED_S
    if rest or is_open:
        write(prefix + rest + b"\n")


class Line(NamedTuple):
    """A line of one worker's output, or a part of one."""

    channel: Channel
    rank: int
    prefix: bytes
    text: bytes  # With its end, unless more of it is to come.


class RepeatFilter:
    """Holds back lines that repeat another worker's, and drops them if their worker exits.

    So fifty workers that refuse one command line, or print its help, say so once. That needs no
    knowledge of the script's parser, and the first to print is never delayed.
    """

    def __init__(self) -> None:
        self._shown: dict[tuple[Channel, int], bytes] = {}  # The first line to have each number.
        self._counts: Counter[tuple[int, Channel]] = Counter()
        self._held: defaultdict[int, list[tuple[int, Line]]] = defaultdict(list)
        self._held_since: dict[int, float] = {}
        self._released = False

    def add(self, line: Line) -> list[Line]:
        """Take a line, and return those to show now."""
        number = self._counts[line.rank, line.channel]
        if self._released or number >= _MAX_COMPARED_LINES:
            return [*self.release(), line]
        self._counts[line.rank, line.channel] += 1
        self._held[line.rank].append((number, line))
        shown = self._shown.get((line.channel, number))
        # One that was repeating may only have overtaken the other for a moment.
        if shown == line.text or (shown is None and line.rank in self._held_since):
            self._held_since.setdefault(line.rank, time.monotonic())
            return []
        return self._show(self._take(line.rank))

    def on_exit(self, rank: int) -> list[Line]:
        """Return the held lines of a worker that has exited, if no other has printed them."""
        held = self._take(rank)
        return self._show(
            [(n, line) for n, line in held if self._shown.get((line.channel, n)) != line.text]
        )

    def overdue(self) -> list[Line]:
        since = min(self._held_since.values(), default=math.inf)
        return self.release() if time.monotonic() > since + _HOLD_S else []

    def release(self) -> list[Line]:
        """Return all held lines, and hold no more."""
        self._released = True
        return [line for rank in list(self._held) for _, line in self._take(rank)]

    def _take(self, rank: int) -> list[tuple[int, Line]]:
        self._held_since.pop(rank, None)
        return self._held.pop(rank, [])

    def _show(self, numbered: list[tuple[int, Line]]) -> list[Line]:
        for number, line in numbered:
            self._shown.setdefault((line.channel, number), line.text)
        return [line for _, line in numbered]


class _WorkerOutput:
    """Shows all workers' output, from whichever threads bring it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._repeats: RepeatFilter | None = None

    @contextlib.contextmanager
    def holding_repeats(self) -> Iterator[None]:
        self._repeats = RepeatFilter()
        try:
            yield
        finally:
            self.stop_holding()

    def write(self, channel: Channel, data: bytes) -> None:
        """Show what `copy_lines` wrote, here or on another host."""
        first = _PREFIX.match(data)
        prefix, rank = (first[0], int(first[1])) if first else (b"", -1)
        with self._lock:
            if self._repeats is None:
                _show([Line(channel, rank, prefix, data.removeprefix(prefix))])
                return
            for text in data.splitlines(keepends=True):
                _show(self._repeats.add(Line(channel, rank, prefix, text.removeprefix(prefix))))

    def drop_repeats(self, rank: int) -> None:
        """Drop the held repeats of a worker that has exited without training."""
        if repeats := self._repeats:
            with self._lock:
                _show(repeats.on_exit(rank))

    def show_overdue(self) -> None:
        if repeats := self._repeats:
            with self._lock:
                _show(repeats.overdue())

    def stop_holding(self) -> None:
        if repeats := self._repeats:
            with self._lock:
                self._repeats = None
                _show(repeats.release())


def _show(lines: Iterable[Line]) -> None:
    for line in lines:
        screen.relay(getattr(sys, line.channel), line.prefix, line.text)


worker_output = _WorkerOutput()
