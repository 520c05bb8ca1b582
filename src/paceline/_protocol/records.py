"""The one stream in which the coordinator says what happened. Every display reads only this."""

from typing import Literal

from msgspec import Struct

from paceline._protocol.messages import SaveReason, Worker
from paceline._protocol.progress import Metrics
from paceline._protocol.settings import Settings

Cause = Literal["lost", "silent", "stuck", "left"]
AlertKind = Literal[
    "lost",
    "joined",
    "refused",
    "rejected",
    "undelivered",
    "drift",
    "stall",
    "checkpoint",
    "backend",
    "diverged",
    "coordinator",
    "log",
    "overflow",
]


class _Record(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Opened(_Record, frozen=True):
    """A coordinator has met its first worker, and owns the run folder."""

    folder: str
    settings: Settings


class Started(_Record, frozen=True, kw_only=True):
    workers: tuple[Worker, ...]
    epochs: int
    samples: int  # In one epoch.


class Entered(_Record, frozen=True):
    """A worker became a member: at the start, as a joiner, or by reconnecting."""

    worker: Worker


class Departed(_Record, frozen=True):
    worker: Worker
    cause: Cause


class Share(Struct, frozen=True):
    """One worker's part in a round."""

    rank: int
    samples: int  # Committed: 0 if its window was rejected.
    busy_s: float
    data_s: float


class Round(_Record, frozen=True, kw_only=True):
    round: int
    epoch: int
    step: int
    trained: int  # Samples of the epoch committed so far.
    duration_s: float
    shares: tuple[Share, ...]
    metrics: Metrics
    sync_s: float | None = None
    drift: float | None = None
    window_s: float | None = None  # The tuner's choice for the next window,
    reason: str | None = None  # and why, if this round had a say in it.


class Epoch(_Record, frozen=True, kw_only=True):
    epoch: int
    duration_s: float
    metrics: Metrics
    samples: int
    skipped: int = 0


class Checkpoint(_Record, frozen=True):
    round: int
    reason: SaveReason
    path: str
    rank: int


class Note(_Record, frozen=True):
    """A decision that needs no action from the user. Details show only with --verbose."""

    text: str
    detail: bool = False


class Alert(_Record, frozen=True):
    kind: AlertKind
    text: str
    rank: int | None = None
    count: int = 1  # How often it happened since it was last recorded.


class Ended(_Record, frozen=True):
    status: int
    reason: str
    finishers: tuple[Worker, ...] = ()  # Who holds the final model, if training completed.
    primary: int | None = None
    commit: int | None = None


Record = Opened | Started | Entered | Departed | Round | Epoch | Checkpoint | Note | Alert | Ended
