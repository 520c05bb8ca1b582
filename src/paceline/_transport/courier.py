"""A worker's errands with checkpoints, when the run folder is on another host."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from paceline import _shelf
from paceline._protocol import errands
from paceline._protocol.errors import PeerError
from paceline._protocol.messages import SaveReason
from paceline._protocol.ticket import Door
from paceline._transport import dial, pipe

_ATTEMPTS = 3  # The coordinator may be replaced meanwhile.
_PAUSE_S = 1.0
_CHUNK_BYTES = 2**20

_T = TypeVar("_T")


class Courier:
    """Every method may raise `OSError`. `timeout_s` bounds a silence, and not a whole transfer."""

    def __init__(self, door: Door, timeout_s: float) -> None:
        self._door = door
        self._timeout_s = timeout_s

    def lookup(self, folder: str | None) -> errands.Shelf:
        shelf: errands.Shelf = self._run(errands.Lookup(folder), _answer(errands.Shelf))
        return shelf

    def deposit(self, files: Path, round_: int, reason: SaveReason, keep: int) -> None:
        def send(link: IO[bytes]) -> errands.Outcome:
            for name in _shelf.FILES:
                with (files / name).open("rb") as file:
                    _copy(file, link, sizes[name])
            link.flush()
            outcome: errands.Outcome = pipe.read(link, errands.Outcome)
            return outcome

        sizes = {name: (files / name).stat().st_size for name in _shelf.FILES}
        if error := self._run(errands.Deposit(round_, reason, keep, sizes), send).error:
            raise OSError(error)

    def fetch(self, path: str, into: Path) -> None:
        """Raises `Damaged` if the checkpoint lacks a file."""

        def receive(link: IO[bytes]) -> None:
            outcome = pipe.read(link, errands.Outcome)
            if outcome.error:
                raise _shelf.Damaged(outcome.error)
            for name in _shelf.FILES:
                with (into / name).open("wb") as file:
                    _copy(link, file, outcome.sizes[name])

        self._run(errands.Fetch(path), receive)

    def _run(self, errand: errands.Errand, talk: Callable[[IO[bytes]], _T]) -> _T:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(ConnectionError):
                return self._attempt(errand, talk)
            time.sleep(_PAUSE_S)
        return self._attempt(errand, talk)

    def _attempt(self, errand: errands.Errand, talk: Callable[[IO[bytes]], _T]) -> _T:
        try:
            with contextlib.closing(dial.Errand(self._door, errand, self._timeout_s)) as link:
                return talk(link.as_file())
        except (EOFError, PeerError):
            raise ConnectionResetError("the link to the coordinator broke") from None


def _answer(kind: type[_T]) -> Callable[[IO[bytes]], _T]:
    return lambda link: pipe.read(link, kind)


def _copy(source: IO[bytes], target: IO[bytes], size_bytes: int) -> None:
    for start in range(0, size_bytes, _CHUNK_BYTES):
        target.write(pipe.exactly(source, min(_CHUNK_BYTES, size_bytes - start)))
