"""The compressed formats in which weight changes travel, for workers and the hub alike.

Packed bytes are a row of units that each stand alone, so they can be cut between any two.
Unpacking is exact, and gives the same bits on every processor.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Bytes = npt.NDArray[np.uint8]

CHUNK_VALUES = 2**16  # So many stay in the cache through all their passes.

_BLOCK = 256
_SCALED = np.dtype([("scale", "<f4"), ("levels", "i1", _BLOCK)])
_MOST = 127


@dataclass(frozen=True)
class Codec:
    name: str
    unit_values: int
    unit_bytes: int
    # The flag asks for rounding at random, which has no bias where no error can be fed back.
    pack: Callable[[Floats, bool], Bytes]
    unpack: Callable[[Bytes], Floats]

    def add(self, parts: Iterable[Bytes]) -> Bytes:
        """Sum in fp32, and pack again."""
        return self.pack(functools.reduce(np.add, map(self.unpack, parts)), True)


def _pack_bf16(values: Floats, at_random: bool) -> Bytes:
    bits = values.view("<u4")
    # To nearest, and ties to even. That has next to no bias.
    packed: Bytes = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2").view(np.uint8)
    return packed


def _unpack_bf16(packed: Bytes) -> Floats:
    values: Floats = (packed.view("<u2").astype("<u4") << 16).view(np.float32)
    return values


def _pack_int8(values: Floats, at_random: bool) -> Bytes:
    blocks = values.reshape(-1, _BLOCK)
    packed = np.empty(len(blocks), _SCALED)
    scale = packed["scale"] = np.abs(blocks).max(axis=1) / _MOST
    levels = blocks / np.maximum(scale, np.finfo(np.float32).tiny)[:, None]
    levels += _dice.random(levels.shape, np.float32) if at_random else 0.5
    packed["levels"] = np.floor(levels, out=levels).clip(-_MOST, _MOST, out=levels)
    return packed.view(np.uint8)


def _unpack_int8(packed: Bytes) -> Floats:
    blocks = packed.view(_SCALED)
    values: Floats = (blocks["levels"] * blocks["scale"][:, None]).reshape(-1)
    return values


_dice = np.random.default_rng(0)

CODECS = {
    "bf16": Codec("bf16", 1, 2, _pack_bf16, _unpack_bf16),
    "int8": Codec("int8", _BLOCK, _SCALED.itemsize, _pack_int8, _unpack_int8),
}
