"""Copies a worker's output to the launcher's, with its name before each line."""

import contextlib
import os
import re
import selectors
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from paceline._launch.echoes import Channel, Echoes, Line
from paceline._monitor.sinks.screen import screen

_MAX_LINE_BYTES = 2**16
_UNFINISHED_S = 1.0  # How long the start of a line waits for its end.
_PREFIX = re.compile(rb"\[(?:.*?:)??(\d+)\] ")


def prefix_for(rank: int, host: str | None) -> bytes:
    return (f"[{host}:{rank}] " if host else f"[{rank}] ").encode()


def copy_lines(source: IO[bytes], write: Callable[[bytes], None], prefix: bytes) -> None:
    """A line that is slow or long goes out in parts, each with the prefix. Returns at the end."""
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


class _Chorus:
    """All workers' output, from whichever threads bring it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._echoes: Echoes | None = None

    @contextlib.contextmanager
    def sparing_echoes(self) -> Iterator[None]:
        self._echoes = Echoes()
        try:
            yield
        finally:
            self.release()

    def write(self, channel: Channel, data: bytes) -> None:
        """`data` is what `copy_lines` wrote, here or on another host."""
        first = _PREFIX.match(data)
        prefix, rank = (first[0], int(first[1])) if first else (b"", -1)
        with self._lock:
            if self._echoes is None:
                _show([Line(channel, rank, prefix, data.removeprefix(prefix))])
                return
            texts = (each.removeprefix(prefix) for each in data.splitlines(keepends=True))
            sifted = [self._echoes.sift(Line(channel, rank, prefix, text)) for text in texts]
            _show(line for lines in sifted for line in lines)

    def forget(self, rank: int) -> None:
        """That worker has exited without training, and its echoes add nothing."""
        if echoes := self._echoes:
            with self._lock:
                _show(echoes.last_words(rank))

    def tend(self) -> None:
        if echoes := self._echoes:
            with self._lock:
                _show(echoes.overdue())

    def release(self) -> None:
        if echoes := self._echoes:
            with self._lock:
                self._echoes = None
                _show(echoes.release())


def _show(lines: Iterable[Line]) -> None:
    for line in lines:
        screen.relay(getattr(sys, line.channel), line.prefix, line.text)


chorus = _Chorus()
write = chorus.write
