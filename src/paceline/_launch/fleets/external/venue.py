"""How the ranks of each engine learn the head's address and the run's token."""

import hashlib
import os
import socket
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from paceline._launch import admission
from paceline._launch.admission import TOKEN_VARIABLE
from paceline._launch.fleets.external.boards import Board, FileBoard, port_for
from paceline._launch.fleets.external.placement import Placement
from paceline._launch.fleets.external.store import StoreBoard
from paceline._protocol.configs import Address
from paceline._protocol.errors import UsageError

LOOPBACK = "127.0.0.1"


class Invitation(Struct, frozen=True):
    names: tuple[str, ...]  # Of the head's node, to try in turn.
    node: int
    port: int
    secret: bytes | None  # Left out if the user has given one.


class Venue:
    def __init__(self, placement: Placement, timeout_s: float) -> None:
        self._placement = placement
        self._given = admission.run_secret() if os.environ.get(TOKEN_VARIABLE) else None
        self.board: Board | None = None  # Without one, the address follows from the job.
        self.memory: Board | None = None  # Holds the run folder, where the engine restarts.
        if placement.engine == "torchrun":
            # One attempt may run several scripts in a row, and each has its own run.
            command = hashlib.sha256(os.fsencode("\0".join(sys.argv))).hexdigest()[:16]
            self.memory = self._kept_by_torchrun(f"folder-{command}", timeout_s, shared=False)
            self.board = self._kept_by_torchrun("head", timeout_s, shared=placement.nodes > 1)
        elif placement.nodes == 1 or not self._given:
            home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises if there is none)
            self.board = FileBoard([Path.cwd(), home], f".paceline-step-{placement.job}")

    def find(self) -> tuple[list[Address], bytes] | None:
        """The addresses to try, and the token. They may be those of a head that has gone."""
        if (invitation := self._invitation()) is None:
            return None
        if (secret := self._given or invitation.secret) is None:
            raise UsageError(
                f"{TOKEN_VARIABLE} is set for rank 0, but not for rank {self._placement.rank} on "
                f"{self._placement.node_name}; set it on every node, or on none"
            )
        names = (LOOPBACK,) if invitation.node == self._placement.node else invitation.names
        return [Address(name, invitation.port) for name in names], secret

    def listen(self) -> socket.socket:
        placement = self._placement
        if self.board:
            return admission.listen_on(Address("" if placement.nodes > 1 else LOOPBACK, 0))
        advice = f"or unset {TOKEN_VARIABLE} to have the tasks meet through a shared folder"
        if placement.node != 0:
            raise UsageError(
                f"task 0 is on {placement.node_name}, but the others look for it on the step's "
                f"first node, {placement.first_node}; put it there, {advice}"
            )
        try:
            return admission.listen_on(Address("", port := port_for(placement.job)))
        except UsageError:
            raise UsageError(
                f"cannot listen on port {port} of {placement.node_name}, which follows from the "
                f"step's id; run srun again for another, {advice}"
            ) from None

    def invite(self, port: int, secret: bytes) -> None:
        if self.board is None:
            return
        placement = self._placement
        names = [placement.first_node]
        if placement.engine == "srun":  # Slurm's name for a node need not be one that resolves.
            names = [placement.node_name, socket.gethostname()]
        told = None if self._given else secret
        invitation = Invitation(tuple(dict.fromkeys(names)), placement.node, port, told)
        self.board.write(msgspec.json.encode(invitation))

    def advice(self) -> str:
        """For a rank that has found no head."""
        if self._placement.engine == "srun" and self._placement.nodes > 1 and self.board:
            return f"if the nodes do not share {Path.cwd()}, set {TOKEN_VARIABLE}"
        return "see what rank 0 printed"

    def _invitation(self) -> Invitation | None:
        if self.board is None:
            return Invitation((self._placement.first_node,), 0, port_for(self._placement.job), None)
        try:
            return msgspec.json.decode(self.board.read() or b"", type=Invitation)
        except msgspec.DecodeError:
            return None

    def _kept_by_torchrun(self, name: str, timeout_s: float, *, shared: bool) -> Board:
        """Its store is open to the whole network, so a private file is used where one will do."""
        private = self._placement.private
        if private and not shared and os.access(private, os.W_OK):
            return FileBoard([Path(private)], f"paceline-{name}")
        return StoreBoard(self._placement, name, timeout_s)
