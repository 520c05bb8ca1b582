"""Where rank 0 leaves word for the others, and for its own next attempt."""

import contextlib
import os
import stat
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from paceline._protocol.errors import UsageError

_PORTS = range(20_000, 30_000)  # Below those that Linux hands out by itself.


class Board(Protocol):
    """Holds one value, which may be left over from an earlier attempt."""

    @property
    def path(self) -> Path | None:
        """The file to write, if it is one."""

    def read(self) -> bytes | None: ...

    def write(self, value: bytes) -> None: ...


class FileBoard:
    """A file for this user alone, in the first of some folders that takes it."""

    def __init__(self, folders: Sequence[Path], name: str) -> None:
        self._paths = [folder / name for folder in folders]

    @property
    def path(self) -> Path:
        usable = (path for path in self._paths if os.access(path.parent, os.W_OK))
        return next(usable, self._paths[0])

    def read(self) -> bytes | None:
        return next(filter(None, map(_read_if_ours, self._paths)), None)

    def write(self, value: bytes) -> None:
        path = self.path
        try:
            fd, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
            try:
                with os.fdopen(fd, "wb") as file:
                    file.write(value)
                Path(draft).replace(path)
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot write {path}, by which the ranks find each other: {error.strerror}; "
                "start the job in a folder that it can write to"
            ) from None


def port_for(job: str) -> int:
    """For ranks that have nothing in common but their environment."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _read_if_ours(path: Path) -> bytes | None:
    """In a folder that others can write to, a stranger's file would lead to a stranger's run."""
    with contextlib.suppress(OSError):
        # Opening the folder makes an NFS client ask again about a file that was missing.
        os.close(os.open(path.parent, os.O_RDONLY))
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            found = os.fstat(fd)
            if found.st_uid == os.geteuid() and stat.S_ISREG(found.st_mode):
                return os.read(fd, 2**16)
        finally:
            os.close(fd)
    return None
