"""Copies a worker's output to the launcher's, with its rank before each line."""

import contextlib
import os
from typing import IO, TextIO

from paceline._monitor.screen import screen

_MAX_LINE_BYTES = 2**16


def copy_lines(source: IO[bytes], target: TextIO, prefix: bytes) -> None:
    """Lines go out whole, so two workers never share one. Returns when `source` ends."""
    rest = b""
    with source:
        while data := os.read(source.fileno(), _MAX_LINE_BYTES):
            lines = (rest + data).splitlines(keepends=True)
            rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if len(rest) >= _MAX_LINE_BYTES:
                lines, rest = [*lines, rest + b"\n"], b""
            _write(target, b"".join(prefix + line for line in lines))
    if rest:
        _write(target, prefix + rest + b"\n")


def _write(target: TextIO, data: bytes) -> None:
    # If nobody reads our output any more, the worker's must still be drained.
    line_is_open = data.endswith(b"\r")
    with screen.cleared(leaves_line_open=line_is_open), contextlib.suppress(OSError, ValueError):
        target.buffer.write(data)
        target.buffer.flush()
