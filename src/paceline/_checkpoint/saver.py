"""Takes checkpoints, and writes them off the training thread."""

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from paceline._checkpoint import formats
from paceline._checkpoint.storage import Storage
from paceline._data import randomness
from paceline._protocol.errors import RunFailed
from paceline._protocol.job import Job
from paceline._protocol.messages import Save, Saved, SaveReason
from paceline._protocol.sums import Metrics
from paceline._run_folder.folder import checkpoint_path
from paceline._state.replica import Replica


class Saver:
    """Snapshots the committed state when the coordinator asks, and reports how the write went.

    One write runs at a time. A checkpoint that still waits for its turn gives way to a newer one,
    so a slow disk costs neither training time nor more than two copies in memory.
    """

    def __init__(
        self, replica: Replica, job: Job, storage: Storage, answer: Callable[[Saved], None]
    ) -> None:
        self.folder: Path | None = None
        self._replica = replica
        self._job = job
        self._storage = storage
        self._answer = answer
        self._lock = threading.Lock()
        self._next: tuple[Save, formats.Snapshot] | None = None
        self._newest_request = 0
        self._writer: threading.Thread | None = None

    def save(self, save: Save) -> None:
        """Copy the committed state now, and write it soon."""
        try:
            snapshot = self._snapshot(save.reason)
        except Exception as error:
            self._answer(self._outcome(save, self._replica.progress.round, error))
            return
        with self._lock:
            # A request that skipped the inbox can overtake an older one, and must not be displaced.
            if save.request < self._newest_request:
                return
            self._newest_request, self._next = save.request, (save, snapshot)
            if self._writer is None:
                self._writer = threading.Thread(
                    target=self._write_all, name="paceline-saver", daemon=True
                )
                self._writer.start()

    def save_now(self, reason: SaveReason) -> Saved:
        """Write at once and on this host, for a worker that has lost its coordinator."""
        assert self.folder is not None
        save, folder = Save(0, reason), self._storage.rescue_folder(self.folder)
        round_ = self._replica.progress.round
        try:
            formats.write(self._snapshot(reason), folder, self._job.settings.keep_checkpoints)
        except Exception as error:
            return self._outcome(save, round_, error, folder)
        return self._outcome(save, round_, None, folder)

    def save_best(self, history: tuple[Metrics, ...]) -> None:
        """Write the best epoch's checkpoint at once, so that no newer one can displace it."""
        save, snapshot = Save(0, "best"), self._snapshot("best")
        manifest = msgspec.structs.replace(snapshot.manifest, history=history)
        self._answer(self._write(save, dataclasses.replace(snapshot, manifest=manifest)))

    def wait(self, timeout_s: float) -> None:
        if writer := self._writer:
            writer.join(timeout_s)

    def _snapshot(self, reason: SaveReason) -> formats.Snapshot:
        replica = self._replica
        with replica.locked():
            if not replica.progress.commit:  # A joiner that crashed with its first one unread.
                raise RunFailed("it has not taken in the run's model")
            parts = replica.export() | {"random": randomness.export(replica.store.device)}
            values = parts["weights"]["values"]
            model = {
                key: values[source] if isinstance(source, str) else source
                for key, source in replica.store.state_dict_keys().items()
            }
            spec = self._job.spec
            return formats.snapshot(reason, spec, replica.progress, replica.history, parts, model)

    def _write_all(self) -> None:
        while True:
            with self._lock:
                turn, self._next = self._next, None
                if turn is None:
                    self._writer = None
                    return
            self._answer(self._write(*turn))

    def _write(self, save: Save, snapshot: formats.Snapshot) -> Saved:
        assert self.folder is not None
        round_ = snapshot.manifest.progress.round
        try:
            self._storage.write(snapshot, self.folder, self._job.settings.keep_checkpoints)
        except Exception as error:
            return self._outcome(save, round_, error)
        return self._outcome(save, round_, None)

    def _outcome(
        self, save: Save, round_: int, error: Exception | None, folder: Path | None = None
    ) -> Saved:
        assert self.folder is not None
        path = checkpoint_path(folder or self.folder, round_, save.reason)
        why = None if error is None else getattr(error, "strerror", "") or str(error) or repr(error)
        return Saved(save.request, round_, save.reason, str(path), why)
