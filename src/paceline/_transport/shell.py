"""The coordinator with a clock, a run folder and a recorder: what its two shells share."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from paceline._coordinator import events as e
from paceline._coordinator.core import Coordinator
from paceline._monitor.recorder import Recorder
from paceline._monitor.sinks.terminal import Terminal
from paceline._monitor.summary.status import status_of
from paceline._monitor.summary.summary import Summary
from paceline._protocol.configs import Endpoint
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS, UsageError
from paceline._protocol.jsonable import jsonable
from paceline._protocol.messages import Describe, Hello, Reserved, StatusReply, StatusRequest
from paceline._protocol.records import Opened, Record, Started
from paceline._run_folder.folder import RunFolder


class CoordinatorShell:
    def __init__(
        self,
        coordinator: Coordinator,
        script: str,
        publish: Callable[[Record], None],
        *,
        endpoint: Endpoint | None = None,
        public: bool = False,
        folder: str | None = None,
        dashboard: str | None = None,
    ) -> None:
        """`folder` and `dashboard` are given if an earlier coordinator of this launch had them."""
        self._closed = False
        self._coordinator = coordinator
        self._script = script
        self._publish = publish
        self._endpoint = endpoint
        self._public = public
        self._folder: RunFolder | None = None
        self._recorder: Recorder | None = None
        self._dashboard_was_asked_for = False
        self._inquirers: set[int] = set()  # Those whose links stay open also hear of the end.
        if folder:
            self._decide(self._claim(folder, resume=True, again=True))
            self._serve(dashboard)

    @property
    def ended(self) -> bool:
        return self._closed or self._coordinator.ended is not None

    @property
    def folder(self) -> Path | None:
        folder = self._folder  # The gate's thread asks too.
        return folder.path if folder else None

    def handle(self, event: e.Event) -> list[e.Send | e.Hangup]:
        """Pass on an event, deal with the records, and return what is left for the links."""
        match event:
            case e.Received(message=Hello() as hello) if not (self._folder or self.ended):
                # The script may name the folder, so it is known only when a worker is here.
                job, ours = hello.job, hello.session.folder
                self._decide(self._claim(ours or job.dir, resume=job.resume, again=bool(ours)))
            case e.Received(message=Describe(dashboard=address)):
                self._serve(address)
            case e.Received(link, StatusRequest()):
                if not self.ended:
                    self._inquirers.add(link)
                return [e.Send(link, StatusReply(self._status()))]
            case e.Closed(link):
                self._inquirers.discard(link)
        effects = [self._with_flags(effect) for effect in self._decide(event)]
        if self._inquirers and self.ended:
            answer = StatusReply(self._status())
            effects += [e.Send(link, answer) for link in self._inquirers]
            self._inquirers.clear()
        return effects

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
            for alert in self._recorder.troubles():
                Terminal().show(alert)  # Whoever read the records has stopped by now.
        if self._folder:
            self._folder.release()
        self._folder = self._recorder = None
        self._closed = True

    def _claim(self, path: str | None, *, resume: bool, again: bool) -> e.FolderClaimed | e.Halt:
        try:
            self._folder = RunFolder.claim(path, self._script, resume=resume or again)
            if self._endpoint and not again:
                self._folder.publish_endpoint(self._endpoint, public=self._public)
        except UsageError as error:
            return e.Halt(FAILED_STATUS if again else USAGE_STATUS, str(error))
        except OSError as error:
            return e.Halt(USAGE_STATUS, f"cannot write in {path or 'runs'}: {error.strerror}")
        self._recorder = Recorder(self._folder.path)
        return e.FolderClaimed(str(self._folder.path))

    def _status(self) -> str:
        with (
            self._recorder.story() if self._recorder else contextlib.nullcontext(Summary()) as story
        ):
            return json.dumps(jsonable(status_of(story, live=True)))

    def _with_flags(self, effect: e.Send | e.Hangup) -> e.Send | e.Hangup:
        """A joiner from another host has no other way to learn them."""
        if isinstance(effect, e.Send) and isinstance(effect.message, Reserved) and self._endpoint:
            return e.Send(effect.link, Reserved(effect.message.ranks, self._endpoint.flags))
        return effect

    def _serve(self, address: int | str | None) -> None:
        if address is None or self._recorder is None or self._dashboard_was_asked_for:
            return
        self._dashboard_was_asked_for = True
        secret = self._endpoint.secret if self._endpoint else secrets.token_bytes(32)
        if serving := self._recorder.serve(address, secret):
            self._publish(serving)

    def _decide(self, event: e.Event) -> list[e.Send | e.Hangup]:
        for_links = []
        for effect in self._coordinator.handle(event, time.monotonic()):
            if isinstance(effect, e.Send | e.Hangup):
                for_links.append(effect)
            else:
                self._record(effect)
        for alert in self._recorder.troubles() if self._recorder and not self.ended else ():
            for_links += self._decide(e.RaiseAlert(alert.kind, alert.text))
        return for_links

    def _record(self, record: Record) -> None:
        if self._recorder:
            self._recorder.add(record)
        self._publish(record)
        match record:
            case Opened(settings=settings) if settings:
                self._serve(settings.dashboard)
            case Started() if self._folder:
                # If this cannot be written then neither can the log, which says so.
                with contextlib.suppress(OSError):
                    self._folder.mark(self._script)
