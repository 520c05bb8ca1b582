"""What the doctor asks its probe on a host, one thing at a time, and what the probe answers."""

from typing import Literal

from msgspec import Struct

from paceline._launch.fleets.ssh.orders import Approach
from paceline._protocol.configs import Address
from paceline._protocol.messages import Route

TORCH_S = 90.0  # A first import from a network file system can take a minute.


class _Word(Struct, frozen=True, tag=True):
    pass


class Survey(_Word, frozen=True, kw_only=True):
    """Always the first. The answer is `Facts`."""

    approach: Approach
    devices: Literal["all"] | tuple[str, ...]
    interface: str | None
    patience_s: float  # After so long the probe takes the doctor for gone.


class TryTorch(_Word, frozen=True):
    """The answer is `Torch`."""


class Connect(_Word, frozen=True):
    """To the coordinator. The answer is `Connected`."""


class Listen(_Word, frozen=True):
    """For other hosts. The answer is `Listening`."""

    head: str | None  # As in a `Group`.


class Dial(_Word, frozen=True):
    """The answer is `Dialled`."""

    beacons: tuple[Address, ...]


class Measure(_Word, frozen=True):
    """The answer is `Speed`."""


Question = Survey | TryTorch | Connect | Listen | Dial | Measure


class Failed(_Word, frozen=True):
    """It can stand for any answer, and for some facts."""

    why: str


class Temp(_Word, frozen=True):
    folder: str
    free_bytes: int


class Facts(_Word, frozen=True, kw_only=True):
    python: str
    executable: str
    paceline: str | None  # None where it runs from source, and was never installed.
    folder: str
    temp: Temp | Failed
    devices: tuple[str, ...] | Failed  # A failure of these two goes on from the key's name.
    address: str | Failed | None  # Of the interface, if one is named.
    driver_trouble: str | None = None  # There is an NVIDIA driver, and it does not work.


class Gpu(_Word, frozen=True):
    name: str


class Torch(_Word, frozen=True, kw_only=True):
    version: str
    cuda: str | None  # None for a CPU build.
    gloo: bool
    nccl: bool
    gpus: tuple[Gpu | Failed, ...] = ()  # Those among the host's devices, in their order.


class Connected(_Word, frozen=True):
    to: str
    route: Route


class Listening(_Word, frozen=True):
    beacon: Address


class Dialled(_Word, frozen=True):
    failures: tuple[str | None, ...]  # One for each beacon.


class Speed(_Word, frozen=True):
    up_bytes_per_s: int
    down_bytes_per_s: int


Answer = Failed | Facts | Torch | Connected | Listening | Dialled | Speed
