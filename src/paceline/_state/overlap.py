"""Separates the steps that overlap an exchange from the window that is being exchanged.

The module trains on from a snapshot. Before the worker obeys another command, what it gained is
detached and the module is the snapshot again, so every path of the protocol finds what it would
without overlap. The gain is reapplied only if the next window begins with the very same samples.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from paceline._state.tensors import TensorRef


class OverlapSnapshot:
    """A copy of the tensors that change in a window. Its memory is kept between rounds."""

    def __init__(self, blend: float) -> None:
        self._blend = blend
        self._refs: list[TensorRef] = []
        self._kept: list[Tensor] = []  # The snapshot, and after `detach` the gain.
        self._trained = 0

    def begin(self, trained: Sequence[TensorRef], others: Sequence[TensorRef]) -> None:
        self._refs, self._trained = [*trained, *others], len(trained)
        live = [ref.values for ref in self._refs]
        # The last round's memory is used again if it fits.
        if [(t.shape, t.dtype) for t in self._kept] != [(t.shape, t.dtype) for t in live]:
            self._kept = []
            self._kept = [torch.empty_like(tensor) for tensor in live]
        for kept, tensor in zip(self._kept, live, strict=True):
            kept.copy_(tensor)

    def detach(self) -> None:
        for trains, kept, live in self._pairs():
            if trains:
                gain = torch.sub(live, kept, alpha=self._blend)
            elif live.is_floating_point():
                gain = torch.where(live == kept, 0, live - kept)  # Infinity less itself is NaN.
            else:
                gain = live.clone()  # It may be an index, to which no difference can be added.
            live.copy_(kept)
            kept.copy_(gain)

    def reapply(self) -> None:
        """Add the detached gain to the module, which now holds the new commit."""
        for trains, gain, live in self._pairs():
            if trains:
                torch.add(gain, live, alpha=self._blend, out=live)
            elif live.is_floating_point():
                live.add_(gain)
            else:
                live.copy_(gain)

    def _pairs(self) -> Iterator[tuple[bool, Tensor, Tensor]]:
        """Each tensor is looked up afresh, because a step may bind a new one in its place."""
        for at, (ref, kept) in enumerate(zip(self._refs, self._kept, strict=True)):
            if not ref.cache or ref.intact:
                yield at < self._trained, kept, ref.values
