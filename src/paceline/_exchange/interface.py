"""What training needs from whatever carries its tensors."""

from typing import Protocol

from torch import Tensor

from paceline._protocol.messages import Group, Publish


class Abandoned(Exception):
    """The coordinator has moved on, so this exchange no longer matters."""


class ExchangeError(Exception):
    """The exchange failed, most often because a peer died."""


class Exchange(Protocol):
    """After either exception the group is gone, and the tensor must never be used again: it may
    be half summed, and the back end may still write to it."""

    def enter(self, group: Group) -> None:
        """Connect to the group, unless it is the one in use."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum in place. Every member ends with the same bits."""

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Fill `tensor` in place from the member with index `source`."""

    def on_publish(self, entry: Publish) -> None:
        """Take a peer's rendezvous entry. It is called from the link's thread."""

    def close(self) -> None: ...
