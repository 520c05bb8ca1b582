"""Where a plain loop's records go: the terminal, the run folder and the dashboard."""

import os
import secrets
import socket
import threading
from pathlib import Path

from msgspec.structs import replace

from paceline._monitor.recorder import Recorder
from paceline._monitor.sensors import Sensors, gpu_in_use
from paceline._monitor.sinks.log import LogReader
from paceline._monitor.sinks.terminal import Terminal
from paceline._monitor.telemetry import ActivityTimer, TelemetrySender
from paceline._protocol import records as r
from paceline._protocol.errors import UsageError
from paceline._protocol.messages import Telemetry, Worker
from paceline._protocol.telemetry import Usage
from paceline._run_folder.folder import RunFolder, Unwritable, script_name


class Desk:
    """It is to a `Monitor` what the coordinator and its station are to a `Run`."""

    def __init__(
        self, folder: Path | None, *, save: bool, resume: bool, summary: bool, speaks: bool
    ) -> None:
        """One that does not speak keeps its records to itself."""
        self._terminal = Terminal(summary=summary) if speaks else None
        self._folder = self._claim(folder, resume) if save and speaks else None
        self.recorder = Recorder(self._folder.path if self._folder else None)
        self._lock = threading.RLock()
        self._usage = Usage()
        self._sensors = Sensors(gpu_in_use)
        self._pulses = TelemetrySender(ActivityTimer("training"), self._sensors, self._on_pulse)
        self._worker = Worker(0, socket.gethostname(), os.getpid())

    def open(self, started: r.Started, dashboard: int | str | None) -> None:
        self.add(r.Opened(str(self._folder.path) if self._folder else ""))
        self._introduce()
        self.add(replace(started, workers=(self._worker,)))
        if self._terminal is None:
            return
        if dashboard is not None:
            if serving := self.recorder.serve(dashboard, secrets.token_bytes(32)):
                self._terminal.show(serving)
            else:
                self._pass_on_troubles()
        self._pulses.start()

    def add(self, record: r.Record) -> None:
        if isinstance(record, r.Epoch) and self._terminal:
            self._pulses.beat()
        with self._lock:
            if isinstance(record, r.Epoch):
                record = replace(record, resources=self._usage.take())
            self.recorder.add(record)
            if self._terminal:
                self._terminal.show(record)
            self._pass_on_troubles()

    def close(self, ended: r.Ended) -> None:
        self._pulses.stop()
        self.add(ended)
        self.recorder.close()
        for alert in self.recorder.troubles():
            Terminal().show(alert)
        if self._folder:
            self._folder.release()

    def _claim(self, path: Path | None, resume: bool) -> RunFolder | None:
        try:
            folder = RunFolder.claim(str(path) if path else None, script_name(), resume=resume)
        except Unwritable as error:
            Terminal().warn(f"warning: {error}; this run leaves no log and no report")
            return None
        if not resume and LogReader(folder.path):
            folder.release()
            raise UsageError(
                f"{path} already holds a run; continue it with resume=True, or choose another"
            )
        return folder

    def _introduce(self) -> None:
        gpu = gpu_in_use()
        self._worker = replace(self._worker, device="cpu" if gpu is None else f"cuda:{gpu}")
        self.add(r.Entered(self._worker, self._sensors.hardware()))

    def _on_pulse(self, pulse: Telemetry) -> None:
        with self._lock:
            if pulse.resources.vram_total and self._worker.device == "cpu":
                self._introduce()  # The script has moved to a GPU since.
            self._usage.add(0, self._worker.host, self._worker.device, pulse.resources)
            self.add(r.Telemetry(0, pulse.slices, pulse.resources))

    def _pass_on_troubles(self) -> None:
        for alert in self.recorder.troubles():
            self.add(alert)
