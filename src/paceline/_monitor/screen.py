"""The process's one terminal: lines that stay, and below them a progress bar that does not."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO, cast

from paceline._monitor.words import printable

_ERASE = "\r\x1b[K"


class _Screen:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._bar_on: TextIO | None = None
        self._mid_line = False  # Someone else has begun a line, or has a bar of their own.

    def write(self, stream: TextIO | None, text: str) -> None:
        lines = "\n".join(map(printable, text.split("\n")))
        with self.cleared():
            _put(stream, lines + "\n")

    def width(self) -> int | None:
        """None where a bar would not be redrawn in place."""
        with contextlib.suppress(AttributeError, OSError, ValueError):
            fd = sys.stdout.fileno()
            if os.isatty(fd) and os.environ.get("TERM") != "dumb":
                return os.get_terminal_size(fd).columns or 80
        return None

    def show_bar(self, text: str) -> None:
        with self._lock:
            # The script prints too, and its lines must not land on the bar.
            if not isinstance(sys.stdout, _Watched):
                sys.stdout = cast(TextIO, _Watched(sys.stdout))
            if sys.stderr is not None and not isinstance(sys.stderr, _Watched):
                sys.stderr = cast(TextIO, _Watched(sys.stderr))
            if not self._mid_line:
                self._bar_on = cast(_Watched, sys.stdout).stream
                _put(self._bar_on, _ERASE + printable(text))

    def drop_bar(self) -> None:
        with self.cleared():
            for name in ("stdout", "stderr"):
                if isinstance(stream := getattr(sys, name), _Watched):
                    setattr(sys, name, stream.stream)

    @contextlib.contextmanager
    def cleared(self, *, leaves_line_open: bool = False) -> Iterator[None]:
        """For writing. The bar comes back with the next news."""
        with self._lock:
            if self._bar_on:
                _put(self._bar_on, _ERASE)
            self._bar_on, self._mid_line = None, leaves_line_open
            yield


class _Watched:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        if not text:
            return 0
        with screen.cleared(leaves_line_open=not text.endswith("\n")):
            return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _put(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # A closed terminal or a full disk must not end a run.
    with contextlib.suppress(OSError, ValueError):
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


screen = _Screen()
# A forked loader process must not inherit the lock held.
os.register_at_fork(after_in_child=lambda: _Screen.__init__(screen))
