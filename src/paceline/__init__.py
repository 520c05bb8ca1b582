"""Train one PyTorch model on devices of mixed speed that come and go.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from typing import TYPE_CHECKING

from paceline._protocol.errors import Interrupted, PacelineError, RunFailed, UsageError

if TYPE_CHECKING:
    from paceline._training.run import Epoch, Run

__all__ = ["Epoch", "Interrupted", "PacelineError", "Run", "RunFailed", "UsageError"]


def __getattr__(name: str) -> object:
    # The launcher and the coordinator import this package too, and must not load torch.
    if name in ("Epoch", "Run"):
        from importlib import import_module

        return getattr(import_module("paceline._training.run"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
