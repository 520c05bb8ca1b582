"""Under `async`: what a worker trains while its last window is being exchanged.

The module goes on from a snapshot. Before the worker obeys another command, the lead is lifted off
and the module is the snapshot again, so every path of the protocol finds what it would without
`async`. Only if the next window begins with the very same samples is the lead put back on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


class Lead:
    def __init__(self, blend: float) -> None:
        self._blend = blend
        self._live: list[Tensor] = []
        self._kept: list[Tensor] = []  # The snapshot, and after `lift_off` the lead.
        self._trained = 0

    def begin(self, trained: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        self._live, self._trained = [*trained, *others], len(trained)
        # The last round's memory is used again if it fits.
        if [(t.shape, t.dtype) for t in self._kept] != [(t.shape, t.dtype) for t in self._live]:
            self._kept = []
            self._kept = [torch.empty_like(tensor) for tensor in self._live]
        for kept, live in zip(self._kept, self._live, strict=True):
            kept.copy_(live)

    def lift_off(self) -> None:
        for at, (kept, live) in enumerate(zip(self._kept, self._live, strict=True)):
            if at < self._trained:
                ahead = torch.sub(live, kept, alpha=self._blend)
            elif live.is_floating_point():
                ahead = torch.where(live == kept, 0, live - kept)  # Infinity less itself is NaN.
            else:
                ahead = live.clone() if live.dtype == torch.bool else live - kept
            live.copy_(kept)
            kept.copy_(ahead)

    def put_back(self) -> None:
        """The module holds the new commit."""
        for at, (ahead, live) in enumerate(zip(self._kept, self._live, strict=True)):
            if at < self._trained:
                torch.add(ahead, live, alpha=self._blend, out=live)
            elif live.dtype == torch.bool:
                live.copy_(ahead)
            else:
                live.add_(ahead)
