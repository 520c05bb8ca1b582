"""The coordinator with a clock, a run folder and a log: what both of its shells have in common."""

import time
from collections.abc import Callable

from paceline._coordinator import events as e
from paceline._coordinator.core import Coordinator
from paceline._folder import RunFolder
from paceline._monitor.log import RecordLog
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS, UsageError
from paceline._protocol.messages import Hello
from paceline._protocol.records import Record, Started
from paceline._protocol.ticket import Door


class Station:
    def __init__(
        self,
        coordinator: Coordinator,
        script: str,
        publish: Callable[[Record], None],
        *,
        door: Door | None = None,
        folder: str | None = None,
    ) -> None:
        """`folder` is given if an earlier coordinator of this launch has claimed it."""
        self._closed = False
        self._coordinator = coordinator
        self._script = script
        self._publish = publish
        self._door = door
        self._folder: RunFolder | None = None
        self._log: RecordLog | None = None
        self._log_works = True
        if folder:
            self._decide(self._claim(folder, resume=True, again=True))

    @property
    def ended(self) -> bool:
        return self._closed or self._coordinator.ended is not None

    def handle(self, event: e.Event) -> list[e.Send | e.Hangup]:
        """Pass on an event, deal with the records, and return what is left for the links."""
        match event:
            case e.Received(message=Hello() as hello) if not (self._folder or self.ended):
                # The script may name the folder, so it is known only when a worker is here.
                job, ours = hello.job, hello.standing.folder
                self._decide(self._claim(ours or job.dir, resume=job.resume, again=bool(ours)))
        return self._decide(event)

    def close(self) -> None:
        if self._log:
            self._log.close()
        if self._folder:
            self._folder.release()
        self._folder = self._log = None
        self._closed = True

    def _claim(self, path: str | None, *, resume: bool, again: bool) -> e.Housed | e.Halt:
        try:
            self._folder = RunFolder.claim(path, self._script, resume=resume or again)
            if self._door and not again:
                self._folder.open_door(self._door)
        except UsageError as error:
            return e.Halt(FAILED_STATUS if again else USAGE_STATUS, str(error))
        except OSError as error:
            return e.Halt(USAGE_STATUS, f"cannot write in {path or 'runs'}: {error.strerror}")
        self._log = RecordLog(self._folder.path)
        return e.Housed(str(self._folder.path))

    def _decide(self, event: e.Event) -> list[e.Send | e.Hangup]:
        for_links = []
        trouble = None
        for effect in self._coordinator.handle(event, time.monotonic()):
            if isinstance(effect, e.Send | e.Hangup):
                for_links.append(effect)
                continue
            trouble = self._store(effect) or trouble
            self._publish(effect)
        return for_links + (self._decide(trouble) if trouble else [])

    def _store(self, record: Record) -> e.Trouble | None:
        if self._folder is None or self._log is None:
            return None
        worked, self._log_works = self._log_works, True
        try:
            self._log.write(record)
            if isinstance(record, Started):
                self._folder.mark(self._script)
        except OSError as error:
            self._log_works = False
            if worked:
                return e.Trouble("log", f"cannot write {self._log.path}: {error.strerror}")
        return None
