"""What a launcher and a host's agent say to each other, over ssh's standard input and output."""

from typing import Literal

from msgspec import Struct

from paceline._launch.echoes import Channel
from paceline._launch.fleets.interface import WorkerExit


class _Word(Struct, frozen=True, tag=True):
    pass


class Approach(Struct, frozen=True, kw_only=True):
    """How a host is to reach the coordinator."""

    secret: bytes
    port: int
    names: tuple[str, ...]  # To try in turn,
    after_ssh_client: bool = False  # after the address from which ssh came.
    tunnel: str | None = None  # Or else the socket that ssh forwards.


class Identity(Struct, frozen=True):
    """Of a process. Its id alone may have passed to another."""

    pid: int
    created_at: float


class Assignment(_Word, frozen=True, kw_only=True):
    """One host's slice of the launch. Its path and environment are in place already."""

    host: str
    approach: Approach
    devices: Literal["all"] | tuple[str, ...]
    interface: str | None
    script: bytes  # These two as the system has them: they need not be text.
    arguments: tuple[bytes, ...]
    flags: dict[str, str]
    dir: str | None
    resume: bool
    replaces: Identity | None  # An earlier agent, which may not know that its ssh is gone.


class Start(_Word, frozen=True):
    rank: int
    first_rank: int  # Of this host.
    joiner: bool


class Kill(_Word, frozen=True):
    rank: int


class Ping(_Word, frozen=True):
    patience_s: float  # An agent that hears nothing for so long takes its launcher for gone.


Order = Start | Kill | Ping


class Ready(_Word, frozen=True):
    devices: tuple[str, ...]
    agent: Identity


class Unfit(_Word, frozen=True):
    """The agent cannot do what it was assigned. `text` goes on from the name of that key."""

    key: str
    text: str


class Spawned(_Word, frozen=True):
    rank: int
    pid: int


class Output(_Word, frozen=True):
    channel: Channel
    data: bytes


class Alive(_Word, frozen=True):
    pass


Report = Ready | Unfit | Spawned | Output | WorkerExit | Alive
