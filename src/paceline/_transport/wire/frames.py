"""The handshake that begins every connection, and the control link's frames. It does no I/O.

    server -> client   magic, version, nonce
    client -> server   magic, version, nonce, proof
    server -> client   outcome, proof

A proof is an HMAC-SHA256 of both greetings under the run's secret. The handshake has a fixed
size, so nothing that an unknown peer sends is parsed or sizes a buffer. After it, each frame is

    length (4 bytes), counter (8), MAC (32), payload

with a key for each direction of each connection. Frames are authenticated, not encrypted.
Between hosts they travel within TLS, which begins with the same handshake: there, the proofs also
cover a binding to the certificate.
"""

import hmac
import secrets
import struct
from collections.abc import Generator, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from paceline._protocol.errors import PeerError
from paceline._protocol.messages import VERSION, ToCoordinator, ToWorker

MAX_FRAME_BYTES = 16 * 2**20

_MAGIC = b"PACELINE"
_GREETING = struct.Struct("!8sH32s")
_HEADER = struct.Struct("!IQ")
_MAC_BYTES = 32
_ACCEPTED, _WRONG_SECRET, _WRONG_VERSION = b"+", b"s", b"v"

CHALLENGE_BYTES = _GREETING.size
RESPONSE_BYTES = _GREETING.size + _MAC_BYTES

_In = TypeVar("_In")


class Refused(PeerError):
    """The handshake failed, and trying again will not help."""


class Channel(Generic[_In]):
    """Signs and checks one connection's frames. After a `PeerError` it must be dropped."""

    def __init__(self, send_key: bytes, receive_key: bytes, incoming: Any) -> None:
        self._send_key = send_key
        self._receive_key = receive_key
        self._decoder: msgspec.msgpack.Decoder[_In] = msgspec.msgpack.Decoder(incoming)
        self._sent = self._received = 0
        self._buffer = bytearray()

    def pack(self, message: ToCoordinator | ToWorker) -> bytes:
        """Raises `ValueError` if the message is too large to send."""
        payload = msgspec.msgpack.encode(message)
        if len(payload) > MAX_FRAME_BYTES:
            raise ValueError(_too_large(len(payload)))
        header = _HEADER.pack(len(payload), self._sent)
        self._sent += 1
        return header + _mac(self._send_key, header, payload) + payload

    def unpack(self, data: bytes) -> Iterator[_In]:
        """Take in bytes, and yield the messages that they complete."""
        self._buffer += data
        start = _HEADER.size + _MAC_BYTES
        while len(self._buffer) >= _HEADER.size:
            length, counter = _HEADER.unpack_from(self._buffer)
            if length > MAX_FRAME_BYTES:
                raise PeerError(_too_large(length))
            if counter != self._received:
                raise PeerError(f"got frame {counter} where frame {self._received} was due")
            if len(self._buffer) < start + length:
                return
            frame = bytes(self._buffer[: start + length])
            del self._buffer[: start + length]
            header, mac, payload = frame[: _HEADER.size], frame[_HEADER.size : start], frame[start:]
            if not hmac.compare_digest(mac, _mac(self._receive_key, header, payload)):
                raise PeerError(f"frame {counter} failed its integrity check")
            self._received += 1
            try:
                yield self._decoder.decode(payload)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise PeerError(f"frame {counter} holds no valid message: {error}") from None


# One side of the handshake. It yields the bytes to send and the number to read, and is sent what
# was read. It returns the channel, or raises `Refused`.
Handshake = Generator[tuple[bytes, int], bytes, Channel[_In]]


def server_handshake(secret: bytes, binding: bytes = b"") -> Handshake[ToCoordinator]:
    challenge = _greeting()
    response = yield challenge, RESPONSE_BYTES
    greeting, proof = response[: _GREETING.size], response[_GREETING.size :]
    client_proof, server_proof, up_key, down_key = _derive(secret, challenge + greeting + binding)
    if not hmac.compare_digest(proof, client_proof):
        yield _WRONG_SECRET + bytes(_MAC_BYTES), 0
        raise Refused("it does not have this run's secret")
    _, version, _ = _GREETING.unpack(greeting)
    if version != VERSION:
        yield _WRONG_VERSION + bytes(_MAC_BYTES), 0
        raise Refused(_other_version(version))
    yield _ACCEPTED + server_proof, 0
    return Channel(down_key, up_key, ToCoordinator)


def client_handshake(secret: bytes, binding: bytes = b"") -> Handshake[ToWorker]:
    challenge = yield b"", CHALLENGE_BYTES
    magic, version, _ = _GREETING.unpack(challenge)
    if magic != _MAGIC:
        raise Refused("it is not a Paceline coordinator")
    greeting = _greeting()
    client_proof, server_proof, up_key, down_key = _derive(secret, challenge + greeting + binding)
    outcome = yield greeting + client_proof, 1 + _MAC_BYTES
    if outcome[:1] == _WRONG_VERSION:
        raise Refused(_other_version(version))
    if not hmac.compare_digest(outcome, _ACCEPTED + server_proof):
        raise Refused("wrong secret: this token belongs to another run")
    return Channel(up_key, down_key, ToWorker)


def _derive(secret: bytes, transcript: bytes) -> list[bytes]:
    """The client's proof, the server's, and the keys for frames to the server and from it."""
    return [_mac(secret, label, transcript) for label in (b"1", b"2", b"3", b"4")]


def _greeting() -> bytes:
    return _GREETING.pack(_MAGIC, VERSION, secrets.token_bytes(32))


def _mac(key: bytes, prefix: bytes, body: bytes) -> bytes:
    # Not `hmac.digest`: it lets go of the GIL while it holds OpenSSL's locks, and a loader
    # process forked at that moment would inherit them locked.
    return hmac.new(key, prefix + body, "sha256").digest()


def _too_large(size_bytes: int) -> str:
    return f"a control message of {size_bytes:,} bytes is over the limit of {MAX_FRAME_BYTES:,}"


def _other_version(theirs: int) -> str:
    return (
        f"it speaks protocol version {theirs}, and this Paceline speaks {VERSION}; install the "
        "same release for both"
    )
