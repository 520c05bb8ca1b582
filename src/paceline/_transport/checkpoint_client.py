"""A worker's errands with checkpoints, when the run folder is on another host."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from paceline._protocol import requests
from paceline._protocol.configs import Endpoint
from paceline._protocol.errors import PeerError
from paceline._protocol.messages import SaveReason
from paceline._run_folder import checkpoints
from paceline._transport import dial, pipe

_ATTEMPTS = 3  # The coordinator may be replaced meanwhile.
_PAUSE_S = 1.0
_CHUNK_BYTES = 2**20

_T = TypeVar("_T")


class CheckpointClient:
    """Every method may raise `OSError`. `timeout_s` bounds a silence, and not a whole transfer."""

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._endpoint = endpoint
        self._timeout_s = timeout_s

    def lookup(self, folder: str | None) -> requests.CheckpointList:
        shelf: requests.CheckpointList = self._run(
            requests.ListCheckpoints(folder), _answer(requests.CheckpointList)
        )
        return shelf

    def deposit(self, files: Path, round_: int, reason: SaveReason, keep: int) -> None:
        def send(link: IO[bytes]) -> requests.TransferResult:
            for name in checkpoints.FILES:
                with (files / name).open("rb") as file:
                    _copy(file, link, sizes[name])
            link.flush()
            outcome: requests.TransferResult = pipe.read(link, requests.TransferResult)
            return outcome

        sizes = {name: (files / name).stat().st_size for name in checkpoints.FILES}
        if error := self._run(requests.UploadCheckpoint(round_, reason, keep, sizes), send).error:
            raise OSError(error)

    def fetch(self, path: str, into: Path) -> None:
        """Raises `Damaged` if the checkpoint lacks a file."""

        def receive(link: IO[bytes]) -> None:
            outcome = pipe.read(link, requests.TransferResult)
            if outcome.error:
                raise checkpoints.Damaged(outcome.error)
            for name in checkpoints.FILES:
                with (into / name).open("wb") as file:
                    _copy(link, file, outcome.sizes[name])

        self._run(requests.DownloadCheckpoint(path), receive)

    def _run(self, errand: requests.Request, talk: Callable[[IO[bytes]], _T]) -> _T:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(ConnectionError):
                return self._attempt(errand, talk)
            time.sleep(_PAUSE_S)
        return self._attempt(errand, talk)

    def _attempt(self, errand: requests.Request, talk: Callable[[IO[bytes]], _T]) -> _T:
        try:
            with contextlib.closing(dial.Request(self._endpoint, errand, self._timeout_s)) as link:
                return talk(link.as_file())
        except (EOFError, PeerError):
            raise ConnectionResetError("the link to the coordinator broke") from None


def _answer(kind: type[_T]) -> Callable[[IO[bytes]], _T]:
    return lambda link: pipe.read(link, kind)


def _copy(source: IO[bytes], target: IO[bytes], size_bytes: int) -> None:
    for start in range(0, size_bytes, _CHUNK_BYTES):
        target.write(pipe.exactly(source, min(_CHUNK_BYTES, size_bytes - start)))
