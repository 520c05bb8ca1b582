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
from collections.abc import Callable, Iterator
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


class _Line(NamedTuple):
    """A line of one worker's output, or a part of one."""

    position: tuple[Channel, int]  # Its number, among that worker's lines on the channel.
    prefix: bytes
    text: bytes  # With its end, unless more of it is to come.


class _WorkerOutput:
    """Shows all workers' output, from whichever threads bring it.

    At first it holds back lines that repeat another worker's, and drops them if their worker
    exits. So fifty workers that refuse one command line, or print its help, say so once. That needs
    no knowledge of the script's parser, and the first to print is never delayed.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holding = False  # Also read without the lock, which a blocked terminal may hold.
        self._first: dict[tuple[Channel, int], bytes] = {}  # To be shown at each position.
        self._counts: Counter[tuple[int, Channel]] = Counter()
        self._held: defaultdict[int, list[_Line]] = defaultdict(list)
        self._held_since: dict[int, float] = {}

    @contextlib.contextmanager
    def holding_repeats(self) -> Iterator[None]:
        self._first, self._counts, self._holding = {}, Counter(), True
        try:
            yield
        finally:
            self.stop_holding()

    def write(self, channel: Channel, data: bytes) -> None:
        """Show what `copy_lines` wrote, here or on another host."""
        match = _PREFIX.match(data)
        prefix, rank = (match[0], int(match[1])) if match else (b"", -1)
        with self._lock:
            for piece in data.splitlines(keepends=True) if self._holding else [data]:
                number, text = self._counts[rank, channel], piece.removeprefix(prefix)
                if number >= _MAX_COMPARED_LINES:
                    self.stop_holding()
                self._counts[rank, channel] += self._holding
                self._held[rank].append(_Line((channel, number), prefix, text))
                first = self._first.get((channel, number))
                # One that was repeating may only have overtaken the other for a moment.
                repeats = first == text or (first is None and rank in self._held_since)
                if self._holding and repeats:
                    self._held_since.setdefault(rank, time.monotonic())
                else:
                    self._show_held(rank)

    def drop_repeats(self, rank: int) -> None:
        """Of a worker that has exited without training, show only what no other has printed."""
        if self._holding:
            with self._lock:
                held = self._held[rank]
                held[:] = [line for line in held if self._first.get(line.position) != line.text]
                self._show_held(rank)

    def show_overdue(self) -> None:
        if time.monotonic() > min(self._held_since.copy().values(), default=math.inf) + _HOLD_S:
            self.stop_holding()

    def stop_holding(self) -> None:
        if self._holding:
            with self._lock:
                self._holding = False
                for rank in list(self._held):
                    self._show_held(rank)

    def _show_held(self, rank: int) -> None:
        self._held_since.pop(rank, None)
        for line in self._held.pop(rank):
            self._first.setdefault(line.position, line.text)
            screen.relay(getattr(sys, line.position[0]), line.prefix, line.text)


worker_output = _WorkerOutput()
