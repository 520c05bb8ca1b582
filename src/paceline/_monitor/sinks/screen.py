"""The process's one terminal: lines that stay, and below them a progress bar that does not."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from paceline._monitor.formatting import printable

_ERASE = "\r\x1b[K"


class _Screen:
    """Serialises writes by Paceline, the script and workers, and keeps them clear of the bar."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._bar_on: TextIO | None = None
        self._mid_line = False  # Someone else has begun a line,
        self._their_bar = False  # and redraws it, as tqdm does.
        self._unfinished: tuple[TextIO, bytes] | None = None  # A worker's line, by its prefix.
        self._cut_short: set[tuple[TextIO, bytes]] = set()  # Such lines that we had to end.
        self._hooks = contextlib.ExitStack()
        # Hold the lock over each fork, or the child could find a stream locked for good.
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
            after_in_parent=lambda: self._lock.release(),
            after_in_child=lambda: setattr(self, "_lock", threading.RLock()),
        )

    def write(self, stream: TextIO | None, text: str) -> None:
        lines = "\n".join(map(printable, text.split("\n")))
        with self._lock:
            if self._mid_line and self._their_bar and _is_terminal(stream):
                lines = _ERASE + lines
            with self.cleared():
                _put(stream, lines + "\n")

    def relay(self, stream: TextIO, prefix: bytes, data: bytes) -> None:
        """Write a worker's bytes as they are. No one else's get onto a line that it has begun."""
        ended, name = data.endswith((b"\n", b"\r")), prefix
        # If nobody reads our output any more, the worker's must still be drained.
        with self._lock, contextlib.suppress(OSError, ValueError):
            if (stream, name) in self._cut_short:
                self._cut_short.remove((stream, name))
                if data == b"\n":
                    return
            if self._unfinished == (stream, name):
                self._unfinished, prefix = None, b""
            elif self._mid_line and self._their_bar and data.strip() and _is_terminal(stream):
                prefix = _ERASE.encode() + prefix
            with self.cleared(leaves_line_open=not data.endswith(b"\n")):
                if not ended:
                    self._unfinished, self._their_bar = (stream, name), False
                if hasattr(stream, "buffer"):
                    stream.buffer.write(prefix + data)
                else:  # As in a notebook.
                    stream.write((prefix + data).decode(errors="replace"))
                stream.flush()

    def width(self) -> int | None:
        """The terminal's columns, or None where a bar would not be redrawn in place."""
        with contextlib.suppress(AttributeError, OSError, ValueError):
            fd = sys.stdout.fileno()
            if _is_terminal(sys.stdout) and os.environ.get("TERM") != "dumb":
                return os.get_terminal_size(fd).columns or 80
        return None

    def watch(self) -> None:
        """Until `drop_bar`, see what the script writes, so that none of it lands on the bar."""
        self._hooks.close()
        if self.width() is not None:
            for stream in filter(_is_terminal, (sys.stdout, sys.stderr)):
                with contextlib.suppress(AttributeError, TypeError):  # It takes no attributes.
                    self._hooks.enter_context(self._hooked(stream))

    def show_bar(self, text: str) -> None:
        with self._lock:
            if not self._mid_line:
                self._bar_on = None
                _put(sys.stdout, _ERASE + printable(text))
                self._bar_on, self._mid_line = sys.stdout, False

    def drop_bar(self) -> None:
        with self.cleared():
            self._hooks.close()

    @contextlib.contextmanager
    def cleared(self, *, leaves_line_open: bool = False) -> Iterator[None]:
        """Lock the screen and erase the bar, which comes back when it is next drawn."""
        with self._lock:
            bar_on, self._bar_on = self._bar_on, None
            _put(bar_on, _ERASE)
            if unfinished := self._unfinished:
                self._unfinished = None
                self._cut_short.add(unfinished)
                _put(unfinished[0], "\n")
            self._mid_line = self._their_bar = leaves_line_open
            yield

    @contextlib.contextmanager
    def _hooked(self, stream: Any) -> Iterator[None]:
        """Wrap `write` on the stream itself, because a logging handler holds it from before."""
        write = stream.write
        stream.write = hook = functools.partial(self._write_for_script, stream, write, os.getpid())
        try:
            yield
        finally:
            if stream.write is hook:
                stream.write = write

    def _write_for_script(
        self, stream: TextIO, write: Callable[[str], int], pid: int, text: str
    ) -> int:
        if not isinstance(text, str) or not text:
            return write(text)
        with self._lock:
            # A forked loader process cannot know whether the bar is showing.
            if os.getpid() != pid and not self._mid_line and text != _ERASE:
                self._bar_on = stream
            _, newline, rest = text.rpartition("\n")
            their_bar = "\r" in rest or (self._their_bar and self._mid_line and not newline)
            with self.cleared(leaves_line_open=bool(rest)):
                self._their_bar = their_bar
                return write(text)


def _is_terminal(stream: TextIO | None) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        # A notebook's stream gives the descriptor of the terminal in which Jupyter was started.
        return stream is not None and stream.isatty() and os.isatty(stream.fileno())
    return False


def _put(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # A closed terminal or a full disk must not end a run.
    with contextlib.suppress(OSError, ValueError):
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


screen = _Screen()
