"""Packing changes as bf16 or int8, and error feedback."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline._exchange.compression import Compressor
from paceline._exchange.interface import ExchangeError
from paceline._protocol.codec import CODECS


class Alone:
    """A group of one, whose sum is what it sent."""

    fails = False

    def all_reduce_packed(self, packed, codec):
        self.sent_bytes = len(packed)
        if self.fails:
            raise ExchangeError


def through(compressor, values, exchange=None, idle=False):
    change = values.clone()
    compressor.all_reduce(exchange or Alone(), change, 3, idle=idle)
    compressor.committed()
    return change


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=600))
def test_bf16_rounds_as_torch_does_and_int8_to_half_a_level(values):
    values = torch.tensor(values)

    assert torch.equal(through(Compressor(CODECS["bf16"]), values), values.bfloat16().float())
    error = (through(Compressor(CODECS["int8"]), values) - values).abs().max()
    assert error <= values.abs().max() / 127 * 0.501 + 1e-35


@pytest.mark.parametrize(("name", "bytes_a_value"), [("bf16", 2), ("int8", 260 / 256)])
def test_sizes(name, bytes_a_value):
    exchange = Alone()
    through(Compressor(CODECS[name]), torch.ones(200_001), exchange)
    assert exchange.sent_bytes == pytest.approx(200_001 * bytes_a_value, rel=0.005)


def test_error_feedback_delivers_what_is_far_below_a_level():
    compressor, values = Compressor(CODECS["int8"]), torch.tensor([1.0, 1e-4] * 40_000)
    first = through(compressor, values)
    total = first + sum(through(compressor, values) for _ in range(199))

    assert first[1] == 0
    torch.testing.assert_close(total, 200 * values, rtol=1e-5, atol=1 / 127)


def test_no_trace_of_a_failed_round_or_an_idle_worker_reaches_a_sum():
    compressor, broken = Compressor(CODECS["int8"]), Alone()
    broken.fails = True
    through(compressor, torch.rand(999))
    assert not through(compressor, torch.zeros(999), idle=True).any()
    with pytest.raises(ExchangeError):
        through(compressor, torch.rand(999), broken)

    assert not through(compressor, torch.zeros(999)).any()


def test_packing_a_sum_again_has_no_bias():
    codec, block = CODECS["int8"], np.full(256, 1e-3, np.float32)
    large, small = np.tile(np.eye(256, dtype=np.float32)[0], 400), np.tile(block, 400)

    total = codec.unpack(codec.add(codec.pack(part, False) for part in (large, small)))

    assert total.reshape(-1, 256)[:, 1:].mean() == pytest.approx(1e-3, rel=0.05)
