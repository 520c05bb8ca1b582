"""The launcher of a run whose workers an engine starts.

Rank 0 starts it in a session of its own, with a `Charter` on its standard input and the run's
token in its environment. It keeps the coordinator alive and prints the record stream.
"""

import contextlib
import os
import shlex
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from paceline._launch import admission, launcher
from paceline._launch.children import Children
from paceline._launch.fleets.external.boards import FileBoard
from paceline._launch.fleets.external.calls import Charter
from paceline._launch.fleets.external.guests import Guests
from paceline._launch.fleets.external.reception import Reception
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.keeper import Keeper
from paceline._launch.request import Launch
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol import records as r
from paceline._protocol.configs import Address
from paceline._protocol.errors import UsageError
from paceline._transport import pipe


class _Tap(Terminal):
    def __init__(self, listener: Callable[[r.Record], None]) -> None:
        super().__init__()
        self._listener = listener

    def show(self, record: r.Record) -> None:
        self._listener(record)
        super().show(record)


class _Head:
    def __init__(self, charter: Charter) -> None:
        self._charter = charter
        listener = socket.socket(fileno=charter.listener_fd)
        self._reception = Reception(listener, admission.run_secret())
        self._terminal = _Tap(self._on_record)
        self._folder = ""

    def lead(self) -> int:
        charter = self._charter
        listen = Address("", 0) if charter.placement.nodes > 1 else None
        try:
            launch = Launch(charter.script, (), listen=listen)
            outcome = launcher.run(launch, self._terminal, self._recruit)
        finally:
            if charter.posting:
                with contextlib.suppress(OSError):
                    Path(charter.posting).unlink()
        self._conclude(outcome)
        self._guests.see_off(outcome.ended)
        self._reception.flush()
        return outcome.ended.status

    def _recruit(
        self, launch: Launch, keeper: Keeper, _: Children, post: Callable[[WorkerExit], None]
    ) -> Guests:
        heard = self._reception.heard
        self._guests = Guests(
            self._charter, keeper.endpoint, keeper.public_port, heard, post, time.monotonic
        )
        return self._guests

    def _on_record(self, record: r.Record) -> None:
        match record:
            case r.Opened():
                self._folder = record.folder
            case r.Started():
                self._note_the_folder()
                self._guests.began(self._folder)
            case r.Ended():
                self._guests.ended()

    def _note_the_folder(self) -> None:
        """The workers note it too, but may all die before they hear of it."""
        if self._charter.note:
            note = Path(self._charter.note)
            with contextlib.suppress(UsageError):
                FileBoard([note.parent], note.name).write(os.fsencode(self._folder))

    def _conclude(self, outcome: launcher.Outcome) -> None:
        if outcome.explain(self._terminal) and outcome.resumable and outcome.folder:
            self._terminal.warn(
                f"to resume: PACELINE_DIR={shlex.quote(outcome.folder)} PACELINE_RESUME=1 "
                f"{self._charter.placement.engine} ..."
            )


def main() -> None:
    status = _Head(pipe.read(sys.stdin.buffer, Charter)).lead()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)  # The workers take the closing of their lines for the end of this process.


if __name__ == "__main__":
    main()
