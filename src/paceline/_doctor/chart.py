"""All that the doctor has learnt of the hosts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from paceline._doctor import questions as q
from paceline._launch.fleets.ssh.shell import HostError

Check = Literal[
    "ssh", "path", "versions", "devices", "temp", "interface", "coordinator", "peers", "bandwidth"
]


@dataclass
class Chart:
    """None stands for a question that was not asked, or never answered."""

    index: int
    refusal: HostError | None = None  # The probe did not start.
    greeted: bool = False
    facts: q.Facts | q.Failed | None = None
    torch: q.Torch | q.Failed | None = None
    link: q.Connected | q.Failed | None = None
    beacon: q.Listening | q.Failed | None = None
    dials: dict[int, str | None] | q.Failed | None = None  # By each peer's index: why it failed.
    speed: q.Speed | q.Failed | None = None
    lost: tuple[Check, str] | None = None  # During which check the probe fell silent, and how.
    pending: Check | None = "ssh"  # The check that is under way.


@dataclass(frozen=True)
class Results:
    charts: Sequence[Chart]
    port_trouble: str | None = None  # Why the coordinator could not listen.
    signum: int | None = None  # If one cut the examination short.
