"""The text of a cluster file, read within limits of size and time."""

import json
import os
import select
import time

from paceline._protocol.errors import UsageError

MAX_SIZE_BYTES = 1_000_000
READ_TIMEOUT_S = 10.0


def read_text(path: str, name: str) -> str:
    """`name` is what messages call the file."""
    try:
        data = _read_bytes(path, name)
    except FileNotFoundError:
        raise UsageError(f"{name}: there is no such cluster file; check the path") from None
    except IsADirectoryError:
        raise UsageError(f"{name} is a folder; name the cluster file in it") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"{name}: the cluster file cannot be read: {reason}") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def _read_bytes(path: str, name: str) -> bytes:
    """A pipe or a device has no size to ask for, and may never end or never start."""
    deadline = time.monotonic() + READ_TIMEOUT_S
    data = bytearray()
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        while len(data) <= MAX_SIZE_BYTES:
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not readable.poll(left_s * 1000):
                raise UsageError(
                    f"{name} did not end within {READ_TIMEOUT_S:g} s; if a program writes it, "
                    "save its output to a file first"
                )
            if not (chunk := os.read(descriptor, MAX_SIZE_BYTES + 1 - len(data))):
                return bytes(data)
            data += chunk
    finally:
        os.close(descriptor)
    raise UsageError(f"{name} is larger than 1 MB, the limit for a cluster file; check the path")
