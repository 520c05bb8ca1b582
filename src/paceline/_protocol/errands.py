"""Why a connection other than a control link was made. It says so once, and bytes follow."""

import struct
from enum import IntEnum

from msgspec import Struct

from paceline._protocol.messages import SaveReason


class _Errand(Struct, frozen=True, tag=True):
    pass


class Control(_Errand, frozen=True):
    """From a relay: a worker's control link follows, unopened."""


class Attach(_Errand, frozen=True, kw_only=True):
    """Workers take their places in a group of the hub. Then come steps, each with its bytes."""

    group: int
    size: int
    index: int  # The lowest among them. It fixes the order of the sum.
    members: int  # One from a worker, and all of its host's from a relay.
    neighbours: int  # Members that share their relay, with themselves.


class Deposit(_Errand, frozen=True):
    """A checkpoint for the run folder. Its files follow, and an `Outcome` comes back."""

    round: int
    reason: SaveReason
    keep: int
    sizes: dict[str, int]


class Lookup(_Errand, frozen=True):
    """Asks for a `Shelf`: of this folder, or else of the script's newest run."""

    dir: str | None


class Fetch(_Errand, frozen=True):
    """Asks for a checkpoint. An `Outcome` comes back, and then the files that it lists."""

    path: str


Errand = Control | Attach | Deposit | Lookup | Fetch


class Outcome(Struct, frozen=True):
    error: str | None = None
    sizes: dict[str, int] = {}


class Shelf(Struct, frozen=True):
    folder: str | None
    checkpoints: tuple[str, ...] = ()  # Newest first.


class Step(IntEnum):
    """What a link does in the hub's next collective. All links then get the result."""

    SUM_FLOAT32 = 1
    SUM_FLOAT64 = 2
    SUM_BF16 = 3  # These two are packed, and are summed in fp32.
    SUM_INT8 = 4
    GIVE = 5
    TAKE = 6  # The only one that sends no bytes.


STEP = struct.Struct("!BQ")  # With the tensor's size in bytes.
