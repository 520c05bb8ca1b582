"""One worker's copy of everything that the cohort agrees on."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from paceline import _trees
from paceline._protocol.errors import RunFailed
from paceline._protocol.messages import Commit
from paceline._protocol.progress import Progress, SyncPoint
from paceline._protocol.sums import Metrics
from paceline._state.custom import CustomCode
from paceline._state.optimizers import Optimizers
from paceline._state.schedule import Schedule
from paceline._state.slots import bare_name
from paceline._state.weights import Weights


class Replica:
    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        optimizers: Optimizers,
        schedule: Schedule,
        state: Mapping[str, Any],
        progress: Progress,
        own: CustomCode,
    ) -> None:
        self.model = model
        self.weights = weights
        self.optimizers = optimizers
        self.schedule = schedule
        self.own = own
        self.progress = progress
        self.history: tuple[Metrics, ...] = ()
        self._state = state
        self._lock = threading.Lock()
        self._whole = True

    def edited(self) -> bool:
        return self.weights.edited() or self.schedule.edited()

    def state_digest(self) -> int:
        return sum(_trees.digest(part, name) for name, part in self.export(model=False).items())

    def drop_window(self) -> None:
        self.weights.restore()
        self.model.zero_grad()
        self.optimizers.forget_bad_numbers()

    def drop_edits(self) -> None:
        self.weights.restore()
        self.schedule.restore()

    def drop_repeated_edits(self, before: SyncPoint) -> None:
        """A script that joins or resumes runs its code from the top. Edits that it made `before`
        a place which the run has passed were made once already, and would undo training."""
        if self.progress.place >= before and self.edited():
            self.drop_edits()

    @contextlib.contextmanager
    def committing(self, commit: Commit) -> Iterator[None]:
        """The body brings the weights to this commit. No other thread sees them halfway."""
        with self._lock:
            self._whole = False
            yield
            self.progress = commit.progress
            self.history = self.history[: commit.history_from] + commit.history
            self._whole = True
            self.schedule.commit(self.progress, self.history)

    @contextlib.contextmanager
    def held_still(self) -> Iterator[None]:
        with self._lock:
            if not self._whole:
                raise RunFailed("an error struck in the middle of a commit")
            yield

    def export(self, *, model: bool = True, state: bool = True) -> dict[str, Any]:
        """What was committed, whatever the module holds now. The tensors are not copied."""
        parts: dict[str, Any] = {}
        if model:
            parts["weights"] = self.weights.export()
            parts["optimizers"] = self.optimizers.export()
            parts["schedule"] = self.schedule.export()
        if state:
            parts["state"] = self._export_state()
            parts["module_state"] = {
                name: module.get_extra_state() for name, module in self._with_extra_state().items()
            }
        return parts

    def load(self, parts: Mapping[str, Any], *, model: bool = True, state: bool = True) -> None:
        if model:
            self.weights.load(parts["weights"])
            self.optimizers.load(parts["optimizers"])
            self.schedule.load(parts["schedule"])
            self.model.zero_grad()
        if state:
            for name, module in self._with_extra_state().items():
                module.set_extra_state(parts["module_state"][name])
            for name, holder in self._state.items():
                if isinstance(holder, dict):
                    holder.clear()
                    holder.update(parts["state"][name])
                elif parts["state"][name]:
                    # A disabled GradScaler, as on a CPU, saves nothing, and refuses to load that.
                    holder.load_state_dict(parts["state"][name])

    def _with_extra_state(self) -> dict[str, nn.Module]:
        return {
            bare_name(f"{name}."): module
            for name, module in self.model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def _export_state(self) -> dict[str, Any]:
        return {
            name: holder if isinstance(holder, dict) else holder.state_dict()
            for name, holder in sorted(self._state.items())
        }
