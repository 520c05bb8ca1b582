"""Values on a pipe between a launcher and its own children, which need no authentication."""

import struct
from typing import IO, Any

import msgspec

_LENGTH = struct.Struct("!I")


def write(pipe: IO[bytes], value: object) -> None:
    payload = msgspec.msgpack.encode(value)
    pipe.write(_LENGTH.pack(len(payload)) + payload)
    pipe.flush()


def read(pipe: IO[bytes], kind: Any) -> Any:
    """The next value. Raises `EOFError` when the writer is gone."""
    (length,) = _LENGTH.unpack(_exactly(pipe, _LENGTH.size))
    return msgspec.msgpack.decode(_exactly(pipe, length), type=kind)


def _exactly(pipe: IO[bytes], count: int) -> bytes:
    data = pipe.read(count)
    if len(data) < count:
        raise EOFError
    return data
