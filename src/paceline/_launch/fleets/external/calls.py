"""What a worker that an engine started and its launcher, the head, say to each other."""

from msgspec import Struct

from paceline._launch.fleets.external.placement import Placement
from paceline._launch.script.bootstrap import Failure
from paceline._protocol.configs import Endpoint


class Charter(Struct, frozen=True, kw_only=True):
    """For the head's process, from rank 0."""

    placement: Placement
    listener_fd: int
    script: str
    folder: str | None  # Of an earlier attempt, to go on with.
    note: str | None  # A file in which to name the folder, for the next attempt.
    posting: str | None  # The file that invites the workers, to remove at the end.


class _Call(Struct, frozen=True, tag=True):
    pass


class Knock(_Call, frozen=True):
    placement: Placement
    pid: int


class Bye(_Call, frozen=True):
    """The worker's part in the run is over. It waits for `Go` or `Over`."""

    code: int
    how: str
    failure: Failure | None = None


class Admit(_Call, frozen=True, kw_only=True):
    endpoint: Endpoint
    public_port: int | None  # For a worker on another node, which needs a relay.
    folder: str | None
    joiner: bool


class Wait(_Call, frozen=True):
    """This head has no place for the worker. The next one may."""

    why: str


class Begun(_Call, frozen=True):
    folder: str


class Beat(_Call, frozen=True):
    """For a worker that is kept waiting after its `Bye`."""


class Go(_Call, frozen=True):
    """The script may go on. Its process should last until the head hangs up."""


class Over(_Call, frozen=True):
    status: int
    reason: str
    evicted: bool  # A launcher that had started this worker would have killed it.


FromHead = Admit | Wait | Begun | Beat | Go | Over
