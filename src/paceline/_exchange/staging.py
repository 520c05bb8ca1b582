"""Host memory for a GPU's tensors, on their way to a back end that cannot read a GPU."""

import torch
from torch import Tensor


class Staging:
    def __init__(self) -> None:
        self._pinned = torch.empty(0, dtype=torch.uint8, device="cpu")

    def on_host(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or a copy that the next call overwrites."""
        if tensor.is_cpu:
            return tensor
        if len(self._pinned) < tensor.nbytes:
            self._pinned = torch.empty(
                tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True
            )
        return self._pinned[: tensor.nbytes].view(tensor.dtype).copy_(tensor)
