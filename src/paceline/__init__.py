"""Train one PyTorch model on devices of mixed speed that come and go.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from typing import TYPE_CHECKING

from paceline._protocol.errors import Interrupted, PacelineError, RunFailed, UsageError

if TYPE_CHECKING:
    from paceline._cluster.spec import Cluster, Coordinator, Host, Ssh
    from paceline._launch.api import launch
    from paceline._monitor.trend import Trend
    from paceline._plain.monitor import Monitor
    from paceline._training.epoch import Epoch
    from paceline._training.fit import fit
    from paceline._training.run import Run

del TYPE_CHECKING

__all__ = [
    "Cluster",
    "Coordinator",
    "Epoch",
    "Host",
    "Interrupted",
    "Monitor",
    "PacelineError",
    "Run",
    "RunFailed",
    "Ssh",
    "Trend",
    "UsageError",
    "fit",
    "launch",
]

_HOMES = {
    **dict.fromkeys(("Cluster", "Coordinator", "Host", "Ssh"), "_cluster.spec"),
    "launch": "_launch.api",
    "Epoch": "_training.epoch",
    "fit": "_training.fit",
    "Monitor": "_plain.monitor",
    "Run": "_training.run",
    "Trend": "_monitor.trend",
}


def __getattr__(name: str) -> object:
    # The launcher and the coordinator import this package too, and must not load torch.
    if name in _HOMES:
        from importlib import import_module

        return getattr(import_module(f"paceline.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
