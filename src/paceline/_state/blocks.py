"""Cuts a lane into blocks that stay in a CPU's cache.

Merging makes a dozen passes over four model-sized arrays. Done block by block, only the first pass
over each goes to memory. The arithmetic is elementwise, so the cut changes no bit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

_BLOCK_VALUES = 2**19


@dataclass
class Block:
    start: int
    end: int
    local: list[Tensor] = field(default_factory=list)  # The module's values in that stretch.

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.end]

    def parts_of(self, flat: Tensor) -> list[Tensor]:
        """Views that line up with `local`."""
        parts = self.of(flat).split([tensor.numel() for tensor in self.local])
        return [part.view(tensor.shape) for part, tensor in zip(parts, self.local, strict=True)]


def blocks(local: Sequence[Tensor]) -> Iterator[Block]:
    """On a GPU there is one block, because there it is launches that cost."""
    block = Block(0, 0)
    for tensor in local:
        cuttable = tensor.is_cpu and tensor.numel() > _BLOCK_VALUES and tensor.is_contiguous()
        for piece in tensor.view(-1).split(_BLOCK_VALUES) if cuttable else (tensor,):
            if piece.is_cpu and block.end - block.start >= _BLOCK_VALUES:
                yield block
                block = Block(block.end, block.end)
            block.local.append(piece)
            block.end += piece.numel()
    if block.local:
        yield block
