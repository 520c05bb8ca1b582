"""How far a run has come: everything but the tensors that a commit settles.

A script passes through the same places on every worker, and each has a number, so that "has the
cohort reached what this worker waits for?" is one comparison:

    with Run(...) as run:            # returns at START
        for epoch in run.epochs():   # yields at opening(e); ends at DONE
            for batch in epoch:      # runs at training(e); ends at closing(e)
                ...
    ...                              # goes on at OVER
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from paceline._protocol.spans import Spans
from paceline._protocol.sums import Sums

Place = int
Stage = Literal["opening", "training", "closing", "done"]


def opening(epoch: int) -> Place:
    return 3 * epoch


def training(epoch: int) -> Place:
    return 3 * epoch + 1


def closing(epoch: int) -> Place:
    return 3 * epoch + 2


START: Place = closing(-1)
DONE: Place = 2**62
OVER: Place = DONE + 1

_PLACES = {"opening": opening, "training": training, "closing": closing}


class Progress(Struct, frozen=True, kw_only=True):
    """Every worker keeps the newest one that it took part in, so any of them can write a
    checkpoint or re-seed a coordinator."""

    seed: int
    commit: int = 0  # Names one model. Never reused within a launch; 0 before the first commit.
    round: int = 0  # Counts commits. It only grows, across resumes too.
    epoch: int = -1
    stage: Stage = "closing"
    trained: Spans = ()  # The committed part of this epoch, sorted.
    step: int = 0  # Optimizer steps of all workers in all epochs.
    sums: Sums = {}  # What was logged for `trained`.
    epoch_s: float = 0.0
    window_s: float | None = None
    stopped: bool = False  # The script asked to end the run.
    cut: bool = False  # That request left this epoch unfinished, so a resume finishes it.
    primary: int = 0
    ranks: int = 0  # Ranks below this have been given out.
    failures: int = 0

    @property
    def place(self) -> Place:
        return DONE if self.stage == "done" else _PLACES[self.stage](self.epoch)

    @property
    def epochs_behind(self) -> int:
        """Epochs that are over, with the script's code that follows them."""
        return max(0, self.epoch + (self.stage == "done" and not self.cut))

    def next_epoch(self) -> "Progress":
        return replace(self, epoch=self.epoch + 1, stage="opening", trained=(), sums={})
