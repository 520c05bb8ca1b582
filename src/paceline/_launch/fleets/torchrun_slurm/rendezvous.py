"""How the ranks of a torchrun or srun job learn the launcher's address and the run's token."""

import contextlib
import hashlib
import os
import socket
import stat
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct

from paceline._launch import network
from paceline._launch.fleets.torchrun_slurm.placement import Placement
from paceline._launch.network import LOOPBACK, TOKEN_VARIABLE
from paceline._protocol.configs import Address
from paceline._protocol.errors import UsageError
from paceline._run_folder.folder import write_whole

_PORTS = range(20_000, 30_000)  # Below those that Linux hands out by itself.


class LauncherConfig(Struct, frozen=True, kw_only=True):
    """What rank 0 tells the launcher that it starts."""

    placement: Placement
    listener_fd: int
    script: str
    folder: str | None  # Of an earlier attempt, to go on with.
    folder_file: str | None  # In which to name the folder, for the next attempt.
    address_file: str | None  # To remove at the end.


class _LauncherAddress(Struct, frozen=True):
    """What rank 0 publishes for the other ranks."""

    names: tuple[str, ...]  # Of the launcher's node, to try in turn.
    node: int
    port: int
    secret: bytes | None  # Left out if the user has given one.


class Store(Protocol):
    """Holds one value for all ranks, which may be left over from an earlier attempt."""

    def read(self) -> bytes | None: ...

    def write(self, value: bytes) -> None: ...


class FileStore:
    """A `Store` in a file for this user alone, at the first of some paths that can be written."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self.path = next((path for path in paths if os.access(path.parent, os.W_OK)), paths[0])

    def read(self) -> bytes | None:
        return next(filter(None, map(_read_if_ours, self._paths)), None)

    def write(self, value: bytes) -> None:
        try:
            write_whole(self.path, [value], mode=0o600)
        except OSError as error:
            raise UsageError(
                f"cannot write {self.path}, by which the ranks find each other: {error.strerror}; "
                "start the job in a folder that it can write to"
            ) from None


class Rendezvous:
    """Publishes and finds the launcher's address, in the way that suits this job."""

    def __init__(self, placement: Placement, torchrun_store: Callable[[str], Store]) -> None:
        def under_torchrun(name: str, *, shared: bool) -> Store:
            # Its store is open to the whole network, so a private file is used where one will do.
            if placement.private and not shared and os.access(placement.private, os.W_OK):
                return FileStore(Path(placement.private, f"paceline-{name}"))
            return torchrun_store(name)

        self._placement = placement
        self._token = network.run_secret() if os.environ.get(TOKEN_VARIABLE) else None
        self.address_store: Store | None = None  # Without one, the address follows from the job.
        self.folder_store: Store | None = None  # Only where the engine restarts the job.
        if placement.engine == "torchrun":
            # One attempt may run several scripts in a row, and each has its own run.
            command = hashlib.sha256(os.fsencode("\0".join(sys.argv))).hexdigest()[:16]
            self.folder_store = under_torchrun(f"folder-{command}", shared=False)
            self.address_store = under_torchrun("head", shared=placement.nodes > 1)
        elif placement.nodes == 1 or not self._token:
            home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises if there is none)
            name = f".paceline-step-{placement.job}"
            self.address_store = FileStore(Path.cwd() / name, home / name)

    def find(self) -> tuple[list[Address], bytes] | None:
        """The addresses to try, and the token. They may be those of a launcher that has gone."""
        placement = self._placement
        found = _LauncherAddress((placement.first_node,), 0, port_for(placement.job), None)
        if self.address_store:
            try:
                found = msgspec.json.decode(self.address_store.read() or b"", type=_LauncherAddress)
            except msgspec.DecodeError:
                return None
        if (secret := self._token or found.secret) is None:
            raise UsageError(
                f"{TOKEN_VARIABLE} is set for rank 0, but not for rank {placement.rank} on "
                f"{placement.node_name}; set it on every node, or on none"
            )
        names = (LOOPBACK,) if found.node == placement.node else found.names
        return [Address(name, found.port) for name in names], secret

    def listen(self) -> socket.socket:
        placement = self._placement
        if self.address_store:
            return network.listen_on(Address("" if placement.nodes > 1 else LOOPBACK, 0))
        advice = f"or unset {TOKEN_VARIABLE} to have the tasks meet through a shared folder"
        if placement.node != 0:
            raise UsageError(
                f"task 0 is on {placement.node_name}, but the others look for it on the step's "
                f"first node, {placement.first_node}; put it there, {advice}"
            )
        try:
            return network.listen_on(Address("", port := port_for(placement.job)))
        except UsageError:
            raise UsageError(
                f"cannot listen on port {port} of {placement.node_name}, which follows from the "
                f"step's id; run srun again for another, {advice}"
            ) from None

    def publish(self, port: int, secret: bytes) -> None:
        placement = self._placement
        names: tuple[str, ...] = (placement.first_node,)
        if placement.engine == "srun":  # Slurm's name for a node need not be one that resolves.
            names = tuple(dict.fromkeys([placement.node_name, socket.gethostname()]))
        if self.address_store:
            address = _LauncherAddress(names, placement.node, port, None if self._token else secret)
            self.address_store.write(msgspec.json.encode(address))

    def advice(self) -> str:
        """What to tell a rank that has found no launcher."""
        if self._placement.engine == "srun" and self._placement.nodes > 1 and self.address_store:
            return f"if the nodes do not share {Path.cwd()}, set {TOKEN_VARIABLE}"
        return "see what rank 0 printed"


def port_for(job: str) -> int:
    """The launcher's port, for ranks that have nothing in common but their environment."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _read_if_ours(path: Path) -> bytes | None:
    """Read only this user's own file, since another's would lead to another's run."""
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
