"""Times modules during a few of the script's own training passes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline import _device
from paceline._device import Timestamp
from paceline._monitor.model_view import modules
from paceline._monitor.model_view.hooks import Hooks, describe, warn_from_hook

WARM_UP_PASSES = 3
TIMED_PASSES = 20


class Profiler:
    """Times each of the given modules with hooks, and reports their mean time in a pass.

    A pass is an outermost call. That is the model's own, unless it is only a container, as for a
    generator and its critic; then the part that is called most sets the count.
    """

    def __init__(
        self,
        timed: Mapping[str, nn.Module],
        finished: Callable[[Mapping[str, float], int], None],
    ) -> None:
        self._finished = finished
        self._hooks = Hooks()
        self._open: list[tuple[str, Timestamp | None]] = []
        self._current: list[tuple[str, Timestamp, Timestamp]] = []
        self._spans: list[tuple[str, Timestamp, Timestamp]] = []  # Of whole passes only.
        self._passes: Counter[str] = Counter()
        self._training = False
        self._device = _device.HOST
        for path, module in timed.items():
            self._hooks.before(module, partial(self._enter, path))
            self._hooks.after(module, partial(self._leave, path), always=True)

    def close(self) -> None:
        """Reports what has been timed so far, once."""
        self._hooks.remove()
        spans, self._spans = self._spans, []
        if not spans:
            return
        passes = max(self._passes.values()) - WARM_UP_PASSES
        times_s: defaultdict[str, float] = defaultdict(float)
        try:
            for path, start, end in spans:
                times_s[path] += _device.elapsed_s(start, end) / passes
            self._finished(times_s, passes)
        except Exception as error:
            self._give_up(error)

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        try:
            if not self._open:
                # Activation checkpointing calls modules again during the backward pass.
                in_backward = torch._C._current_graph_task_id() != -1
                self._training = torch.is_grad_enabled() and not in_backward
                self._device = modules.device(module) or _device.HOST
            warm = self._passes[self._open[0][0] if self._open else path] >= WARM_UP_PASSES
            start = _device.timestamp(self._device) if self._training and warm else None
            self._open.append((path, start))
        except Exception as error:
            self._give_up(error)

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._open or self._open[-1][0] != path:
            return
        try:
            _, start = self._open.pop()
            if start is not None:
                self._current.append((path, start, _device.timestamp(self._device)))
            if not self._open and self._training:
                self._end_pass(path)
        except Exception as error:
            self._give_up(error)

    def _end_pass(self, path: str) -> None:
        self._spans += self._current
        self._current.clear()
        self._passes[path] += 1
        if self._passes[path] == WARM_UP_PASSES + TIMED_PASSES:
            self.close()

    def _give_up(self, error: Exception) -> None:
        self._hooks.remove()
        self._open.clear()
        self._spans.clear()
        warn_from_hook(f"profiling the model failed, and has stopped: {describe(error)}")
