"""What a command line, or a call of `paceline.launch`, has asked for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from paceline._launch.devices import Device
from paceline._protocol.configs import Address
from paceline._protocol.script import as_words

if TYPE_CHECKING:
    from paceline._launch.cluster.spec import Cluster


@dataclass(frozen=True)
class Launch:
    """A script to run, with its arguments, its settings and where its workers go."""

    script: str  # A path, or "-m NAME".
    arguments: tuple[str, ...]
    devices: tuple[Device, ...] = ()  # On this host. A cluster has none but its own.
    flags: Mapping[str, str] = field(default_factory=dict)
    dir: str | None = None
    resume: bool = False
    max_restarts: int = 0
    cluster: "Cluster | None" = None
    listen: Address | None = None  # For other hosts. An empty host is every interface.

    @property
    def command(self) -> list[str]:
        """What would follow `python`."""
        return [*as_words(self.script), *self.arguments]


def forwarded_environment() -> dict[str, str]:
    """The part of the request that is in the environment, for workers on other hosts."""
    names = ("PACELINE_DIR", "PACELINE_RESUME")
    return {name: os.environ[name] for name in names if name in os.environ}
