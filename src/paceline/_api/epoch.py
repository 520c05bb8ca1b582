"""`Epoch`: what a script's batch loop iterates."""

from collections.abc import Iterator
from typing import Any

from paceline._protocol.errors import UsageError
from paceline._worker.loop import Loop


class Epoch:
    """One pass over the data, or a part of one. It yields this worker's share of the batches."""

    __module__ = "paceline"

    def __init__(self, index: int, batches: int | None, loop: Loop) -> None:
        self._index = index
        self._batches = batches
        self._loop = loop
        self._iterated = False
        self._over = False

    @property
    def index(self) -> int:
        """Counts from 0."""
        return self._index

    @property
    def should_step(self) -> bool:
        """With `accumulate=N`: whether the present batch is the last of its group."""
        return self._loop.should_step

    def __len__(self) -> int:
        """The whole cohort's number of batches. For a stream it is a guess, if there is one."""
        if self._batches is None:
            raise TypeError("the length of this epoch's stream is not known before its end")
        return self._batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._iterated or self._over:
            raise UsageError(
                f"epoch {self._index} can be iterated only once, and only in its turn; its "
                "batches are dealt among the workers as they train"
            )
        self._iterated = True
        return self._loop.batches(self._index)
