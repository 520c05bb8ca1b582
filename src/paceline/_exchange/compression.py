"""Sums a change in packed form, and carries what that rounds off into the next round."""

import numpy as np
import torch
from torch import Tensor

from paceline._exchange.interface import Exchange
from paceline._exchange.staging import Staging
from paceline._protocol.codec import CHUNK_VALUES, Codec, Floats


class Compressor:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._staging = Staging()
        self._packed: Tensor | None = None
        self._owed: Floats | None = None  # What rounding has kept from the committed model.
        self._settled = True
        self._model = 0

    def all_reduce(
        self, exchange: Exchange, change: Tensor, members: int, *, idle: bool, model: int = 0
    ) -> None:
        """In place, on a flat fp32 tensor. An `idle` worker must add nothing to the sum.

        `model` is another number once the weights have been edited or replaced.
        """
        codec, staged = self._codec, self._staging.on_host(change)
        values = staged.numpy()
        if not self._settled or model != self._model:
            self._owed = None  # It is owed for work that was rolled back, or to other weights.
        self._model = model
        if self._owed is None and codec.name == "int8":
            self._owed = np.zeros_like(values)
        self._settled = idle

        # Each member sums an equal part. After a failure the buffer is never used again.
        size_bytes = -(-len(values) // (codec.unit_values * members)) * members * codec.unit_bytes
        packed, self._packed = self._packed, None
        if packed is None or len(packed) != size_bytes:
            packed = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        self._pack(values, packed, None if idle else self._owed)
        exchange.all_reduce_packed(packed, codec)
        self._unpack(packed, values)
        self._packed = packed
        if staged is not change:
            change.copy_(staged)

    def committed(self) -> None:
        self._settled = True

    def _pack(self, values: Floats, packed: Tensor, owed: Floats | None) -> None:
        codec, out, at = self._codec, packed.numpy(), 0
        for start in range(0, len(values), CHUNK_VALUES):
            part = slice(start, start + CHUNK_VALUES)
            chunk = values[part] if owed is None else values[part] + owed[part]
            short = -len(chunk) % codec.unit_values
            piece = codec.pack(np.pad(chunk, (0, short)) if short else chunk, False)
            if owed is not None:
                np.subtract(chunk, codec.unpack(piece)[: len(chunk)], out=owed[part])
            out[at : at + len(piece)] = piece
            at += len(piece)
        out[at:] = 0

    def _unpack(self, packed: Tensor, values: Floats) -> None:
        codec, source = self._codec, packed.numpy()
        chunk_bytes = CHUNK_VALUES // codec.unit_values * codec.unit_bytes
        for count, start in enumerate(range(0, len(values), CHUNK_VALUES)):
            target = values[start : start + CHUNK_VALUES]
            piece = source[count * chunk_bytes : (count + 1) * chunk_bytes]
            target[:] = codec.unpack(piece)[: len(target)]
