"""Length-prefixed msgpack values, for a pipe or a connection that is already trusted."""

import struct
from typing import IO, Any

import msgspec

LENGTH = struct.Struct("!I")


def pack(value: object) -> bytes:
    payload = msgspec.msgpack.encode(value)
    return LENGTH.pack(len(payload)) + payload


def write(pipe: IO[bytes], value: object) -> None:
    pipe.write(pack(value))
    pipe.flush()


def read(pipe: IO[bytes], kind: Any) -> Any:
    """The next value. Raises `EOFError` when the writer is gone."""
    (length,) = LENGTH.unpack(exactly(pipe, LENGTH.size))
    return msgspec.msgpack.decode(exactly(pipe, length), type=kind)


def exactly(pipe: IO[bytes], count: int) -> bytes:
    data = pipe.read(count)
    if len(data) < count:
        raise EOFError
    return data
