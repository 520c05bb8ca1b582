"""The control link's handshake and frames, against honest, broken and hostile peers."""

import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline._protocol import messages as m
from paceline._protocol.errors import PeerError
from paceline._transport.wire import frames

SECRET = bytes(range(32))

payloads = st.lists(st.binary(max_size=200), min_size=1, max_size=5)


def begin(worker_secret=SECRET):
    """Both sides up to the worker's response, which is returned with them."""
    worker, coordinator = frames.client_handshake(worker_secret), frames.server_handshake(SECRET)
    (challenge, _), _ = next(coordinator), next(worker)
    response, _ = worker.send(challenge)
    return worker, coordinator, response


def finish(handshake, last_read=b""):
    try:
        handshake.send(last_read)
    except StopIteration as done:
        return done.value
    pytest.fail("the handshake goes on")


def connect():
    worker, coordinator, response = begin()
    outcome, _ = coordinator.send(response)
    return finish(worker, outcome), finish(coordinator)


def stream_of(channel, values):
    messages = [m.Publish(1, "key", value) for value in values]
    return messages, b"".join(map(channel.pack, messages))


def read_until_refused(channel, data):
    received = []
    try:
        for message in channel.unpack(data):
            received.append(message)
    except PeerError:
        return received, True
    return received, False


@given(payloads, st.integers(1, 300))
def test_messages_arrive_however_the_bytes_are_split(values, size):
    worker, coordinator = connect()
    messages, data = stream_of(worker, values)

    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    assert [message for chunk in chunks for message in coordinator.unpack(chunk)] == messages


@given(payloads, st.data())
def test_no_changed_bit_gets_through(values, data):
    worker, coordinator = connect()
    messages, stream = stream_of(worker, values)
    damaged = bytearray(stream)
    damaged[data.draw(st.integers(0, len(stream) - 1))] ^= 1 << data.draw(st.integers(0, 7))

    received, _ = read_until_refused(coordinator, bytes(damaged))
    assert len(received) < len(messages) and received == messages[: len(received)]


@given(payloads, st.data())
def test_a_truncated_frame_is_never_delivered(values, data):
    worker, coordinator = connect()
    messages, stream = stream_of(worker, values)

    received = list(coordinator.unpack(stream[: data.draw(st.integers(0, len(stream) - 1))]))
    assert len(received) < len(messages) and received == messages[: len(received)]


@given(st.binary(min_size=12, max_size=500))
def test_garbage_is_never_delivered(garbage):
    assert read_until_refused(connect()[1], garbage)[0] == []


@given(st.binary(max_size=100) | st.just(b"\xdd\xff\xff\xff\xff") | st.just(b"\x91" * 100_000))
def test_a_signed_frame_that_holds_no_message_is_refused(payload):
    worker, coordinator = connect()
    header = struct.pack("!IQ", len(payload), 0)
    frame = header + frames._mac(worker._send_key, header, payload) + payload

    with pytest.raises(PeerError, match="holds no valid message"):
        list(coordinator.unpack(frame))


def test_frames_cannot_be_replayed_reordered_reflected_or_moved():
    worker, coordinator = connect()
    first, _, third = (worker.pack(m.Heartbeat()) for _ in range(3))
    renumbered = first[:4] + struct.pack("!Q", 1) + first[12:]

    assert read_until_refused(coordinator, first + first) == ([m.Heartbeat()], True)
    assert read_until_refused(worker, first) == ([], True)
    assert read_until_refused(connect()[1], first) == ([], True)
    for forged in (third, renumbered):
        coordinator._buffer.clear()
        assert read_until_refused(coordinator, forged) == ([], True)


def test_an_oversize_frame_is_refused_from_its_header_alone():
    worker, coordinator = connect()
    tracemalloc.start()
    with pytest.raises(PeerError, match="over the limit"):
        list(coordinator.unpack(struct.pack("!IQ", frames.MAX_FRAME_BYTES + 1, 0)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 2**20
    with pytest.raises(ValueError, match="over the limit"):
        worker.pack(m.Publish(1, "key", bytes(frames.MAX_FRAME_BYTES)))


def test_a_wrong_secret_is_refused_on_both_sides():
    worker, coordinator, response = begin(b"another")
    outcome, _ = coordinator.send(response)

    with pytest.raises(frames.Refused, match="does not have this run's secret"):
        finish(coordinator)
    with pytest.raises(frames.Refused, match="wrong secret"):
        finish(worker, outcome)


def test_a_handshake_cannot_be_replayed_or_echoed():
    (worker, _, response), (_, coordinator, _) = begin(), begin()
    coordinator.send(response)

    with pytest.raises(frames.Refused):
        finish(coordinator)
    with pytest.raises(frames.Refused):
        finish(worker, b"+" + response[-32:])


@given(st.binary(min_size=frames.RESPONSE_BYTES, max_size=frames.RESPONSE_BYTES))
def test_a_garbage_handshake_is_refused(response):
    _, coordinator, _ = begin()
    coordinator.send(response)

    with pytest.raises(frames.Refused):
        finish(coordinator)


def test_another_protocol_version_is_named(monkeypatch):
    worker, coordinator = frames.client_handshake(SECRET), frames.server_handshake(SECRET)
    (challenge, _), _ = next(coordinator), next(worker)
    with monkeypatch.context() as patch:
        patch.setattr(frames, "VERSION", 99)
        response, _ = worker.send(challenge)
    outcome, _ = coordinator.send(response)

    with pytest.raises(frames.Refused, match="it speaks protocol version 99"):
        finish(coordinator)
    with pytest.raises(frames.Refused, match=f"it speaks protocol version {m.VERSION}"):
        finish(worker, outcome)
