"""Copies a worker's output to the launcher's, with its name before each line."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import IO, Literal

from paceline._monitor.screen import screen

Channel = Literal["stdout", "stderr"]

_MAX_LINE_BYTES = 2**16


def copy_lines(source: IO[bytes], write: Callable[[bytes], None], prefix: bytes) -> None:
    """Lines go out whole, so two workers never share one. Returns when `source` ends."""
    rest = b""
    with source:
        while data := os.read(source.fileno(), _MAX_LINE_BYTES):
            lines = (rest + data).splitlines(keepends=True)
            rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if len(rest) >= _MAX_LINE_BYTES:
                lines, rest = [*lines, rest + b"\n"], b""
            if lines:
                write(b"".join(prefix + line for line in lines))
    if rest:
        write(prefix + rest + b"\n")


def write(channel: Channel, data: bytes) -> None:
    target, line_is_open = getattr(sys, channel), data.endswith(b"\r")
    # If nobody reads our output any more, the worker's must still be drained.
    with screen.cleared(leaves_line_open=line_is_open), contextlib.suppress(OSError, ValueError):
        if hasattr(target, "buffer"):
            target.buffer.write(data)
        else:  # As in a notebook.
            target.write(data.decode(errors="replace"))
        target.flush()
