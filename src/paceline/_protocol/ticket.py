"""What a launcher tells the processes that it starts."""

from msgspec import Struct

from paceline._protocol.records import Ended

# The ticket holds the secret, so it travels in the environment and never on a command line.
TICKET_VARIABLE = "PACELINE_TICKET"


class Door(Struct, frozen=True):
    """How to reach a live run, and the flags that it was launched with."""

    host: str
    port: int
    secret: bytes
    flags: dict[str, str]


class Ticket(Struct, frozen=True, kw_only=True):
    door: Door
    rank: int
    device: str  # As the worker sees it: its GPU is the only one visible, and so is cuda:0.
    label: str  # As the user named it.
    home: str  # The launcher's working directory, which holds `runs/`.
    dir: str | None = None
    resume: bool = False
    joiner: bool = False  # It gets its model from the cohort, and brings none of its own.


class Brief(Struct, frozen=True, kw_only=True):
    """For a coordinator process."""

    door: Door
    listener_fd: int
    script: str
    launched: int
    expected: tuple[int, ...]
    term: int = 0
    folder: str | None = None  # Known once an earlier coordinator has claimed it.
    ended: Ended | None = None  # Given if an earlier one reached a verdict.
