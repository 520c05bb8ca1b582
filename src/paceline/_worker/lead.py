"""Under `async`: what a worker trains while its last window is being exchanged.

The module goes on from a snapshot. Before the worker obeys another command, the lead is lifted off
and the module is the snapshot again, so every path of the protocol finds what it would without
`async`. Only if the next window begins with the very same samples is the lead put back on.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from paceline._state.slots import Slot


class Lead:
    def __init__(self, blend: float) -> None:
        self._blend = blend
        self._slots: list[Slot] = []
        self._kept: list[Tensor] = []  # The snapshot, and after `lift_off` the lead.
        self._trained = 0

    def begin(self, trained: Sequence[Slot], others: Sequence[Slot]) -> None:
        self._slots, self._trained = [*trained, *others], len(trained)
        live = [slot.values for slot in self._slots]
        # The last round's memory is used again if it fits.
        if [(t.shape, t.dtype) for t in self._kept] != [(t.shape, t.dtype) for t in live]:
            self._kept = []
            self._kept = [torch.empty_like(tensor) for tensor in live]
        for kept, tensor in zip(self._kept, live, strict=True):
            kept.copy_(tensor)

    def lift_off(self) -> None:
        for trains, kept, live in self._pairs():
            if trains:
                ahead = torch.sub(live, kept, alpha=self._blend)
            elif live.is_floating_point():
                ahead = torch.where(live == kept, 0, live - kept)  # Infinity less itself is NaN.
            else:
                ahead = live.clone()  # It may be an index, to which no difference can be added.
            live.copy_(kept)
            kept.copy_(ahead)

    def put_back(self) -> None:
        """The module holds the new commit."""
        for trains, ahead, live in self._pairs():
            if trains:
                torch.add(ahead, live, alpha=self._blend, out=live)
            elif live.is_floating_point():
                live.add_(ahead)
            else:
                live.copy_(ahead)

    def _pairs(self) -> Iterator[tuple[bool, Tensor, Tensor]]:
        """Each tensor is looked up afresh, because a step may bind a new one in its place."""
        for at, (slot, kept) in enumerate(zip(self._slots, self._kept, strict=True)):
            if not slot.cache or slot.intact:
                yield at < self._trained, kept, slot.values
