"""Implements `watch` and `tag`, for `Monitor` and `Run` alike."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from paceline._monitor.model_view import modules, trace
from paceline._monitor.model_view.hooks import Hooks, describe
from paceline._monitor.model_view.profile import Profiler
from paceline._monitor.model_view.svg import read_svg
from paceline._monitor.model_view.tags import Tag, TrainingPassTracker
from paceline._monitor.model_view.view import TracedView
from paceline._protocol.errors import UsageError
from paceline._protocol.model import ModelView

_SCRIPT_LEVEL = 4  # Above a helper are `watch`, its caller in Paceline, and the script.


class Observer:
    """Publishes views of a watched model, and owns the hooks that profile it and log its tags."""

    def __init__(
        self, log: Callable[[Mapping[str, Any]], None], publish: Callable[[ModelView], None]
    ) -> None:
        self._log = log
        self._publish = publish
        self._hooks = Hooks()
        self._tags: dict[str, Tag] = {}
        self._model: nn.Module | None = None
        self._tracker: TrainingPassTracker | None = None
        self._profiler: Profiler | None = None

    def watch(
        self,
        model: nn.Module,
        example: Any = None,
        *,
        label: str | None = None,
        profile: bool = False,
        svg: str | os.PathLike[str] | None = None,
    ) -> None:
        """Publishes a view of the model, in place of any earlier one."""
        if not isinstance(model, nn.Module):
            raise UsageError(f"watch() takes a torch.nn.Module, not a {type(model).__name__}")
        if label is not None and not isinstance(label, str):
            raise UsageError(f"label= must be text, not a {type(label).__name__}")
        drawing = None if svg is None else read_svg(svg)
        self._stop_profiling()
        inner = modules.unwrap(model)
        notes: list[str] = []
        traced = self._trace(inner, example, notes, has_drawing=drawing is not None)
        timing = profile and self._can_time(model, notes)
        drawn = TracedView(traced, label, drawing, notes)
        self._publish(drawn.view)
        if inner is not self._model:
            self._model, self._tracker = inner, None
            self._link_tags()
        if timing:
            paths = drawn.paths()
            timed = {path: each for path, each in modules.by_path(inner).items() if path in paths}
            self._profiler = Profiler(timed, lambda *times: self._publish(drawn.timed(*times)))

    def tag(self, module: nn.Module, name: str) -> None:
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"tag() takes a torch.nn.Module and then a name, not a {type(module).__name__}"
            )
        if not isinstance(name, str) or not name:
            raise UsageError(f"a tag's name must be text that is not empty, not {name!r}")
        if name in self._tags:
            if self._tags[name].module is module:
                return
            raise UsageError(f"the tag {name!r} is on another module already; choose another name")
        self._tags[name] = Tag(module, name, self._log, self._hooks)
        self._link_tags()

    def close(self) -> None:
        """Removes every hook, and publishes the times of a profile that is not complete."""
        self._hooks.remove()
        self._tags.clear()
        self._model = self._tracker = None
        self._stop_profiling()

    def _trace(
        self, model: nn.Module, example: Any, notes: list[str], *, has_drawing: bool
    ) -> trace.Trace:
        if example is None:
            cause, advice = "no example was given", "pass one batch of input as the second argument"
        else:
            try:
                self._pause_tags(True)
                return trace.run(model, example)
            except Exception as error:
                cause = f"the example did not run ({describe(error)})"
                advice = "a tuple is passed as positional arguments, and a mapping as keywords"
            finally:
                self._pause_tags(False)
        notes.append(f"Modules are shown without data flow, as {cause}.")
        if example is not None or not has_drawing:
            text = f"watch() shows modules without data flow, as {cause}; {advice}"
            warnings.warn(text, stacklevel=_SCRIPT_LEVEL)
        return trace.outline(model)

    def _can_time(self, model: nn.Module, notes: list[str]) -> bool:
        if not modules.is_compiled(model):
            return True
        notes.append("There are no times, as compiled code does not run module by module.")
        warnings.warn(
            "watch() cannot time the modules of a compiled model; profile a run without "
            "torch.compile",
            stacklevel=_SCRIPT_LEVEL,
        )
        return False

    def _pause_tags(self, paused: bool) -> None:
        for tag in self._tags.values():
            tag.paused = paused

    def _link_tags(self) -> None:
        """Link the tags inside the watched model to it. It gets hooks only once a tag does so."""
        if self._model is None:
            return
        parts = set(map(id, self._model.modules()))
        for tag in self._tags.values():
            if id(tag.module) in parts:
                self._tracker = self._tracker or TrainingPassTracker(self._model, self._hooks)
                tag.tracker = self._tracker

    def _stop_profiling(self) -> None:
        if self._profiler is not None:
            self._profiler.close()
            self._profiler = None
