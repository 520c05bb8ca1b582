"""Logs statistics of chosen modules' outputs while they train."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline import _device, _trees
from paceline._monitor.model_view.hooks import Hooks, describe, warn_from_hook

Log = Callable[[Mapping[str, Any]], None]

_by_key: "weakref.WeakValueDictionary[int, Tag]" = weakref.WeakValueDictionary()
_keys = itertools.count()


class TrainingPassTracker:
    """Tracks whether a model is in a training pass, which a part of it cannot tell: a frozen
    backbone runs in evaluation mode, and often without gradients."""

    def __init__(self, model: nn.Module, hooks: Hooks) -> None:
        self.model = model
        self.training = False
        hooks.before(model, self._enter)
        hooks.after(model, self._leave, always=True)

    def _enter(self, model: nn.Module, args: Any) -> None:
        self.training = model.training and torch.is_grad_enabled()

    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self.training = False


class Tag:
    """Logs statistics of one module's output, under a name, in each training pass."""

    def __init__(self, module: nn.Module, name: str, log: Log, hooks: Hooks) -> None:
        self.module = module
        self.paused = False
        self.tracker: TrainingPassTracker | None = None  # Of the watched model that it is in.
        self._name = name
        self._log = log
        self._warned = False
        key = next(_keys)
        _by_key[key] = self
        self._key = torch.tensor(key, device=_device.HOST)
        hooks.after(module, self._observe)

    def record(self, output: Tensor | None) -> None:
        try:
            if output is None:
                raise TypeError("its output holds no tensor")
            statistics = _statistics(output)
            if statistics:
                self._log({f"{self._name}/{key}": value for key, value in statistics.items()})
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn_from_hook(f"the tag {self._name!r} could not be logged: {describe(error)}")

    def _observe(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.paused or not self._is_training(module):
            return
        tensor = _trees.first_tensor(output)
        if not torch.compiler.is_compiling():
            self.record(tensor)
        elif tensor is not None and not torch.compiler.is_exporting():
            torch.ops.paceline.record_tag(tensor.detach(), self._key)

    def _is_training(self, module: nn.Module) -> bool:
        if self.tracker is not None and self.tracker.training:
            return True
        if not torch.is_grad_enabled():
            return False
        if module.training:
            return True
        if self.tracker is not None:
            return self.tracker.model.training
        return not any(parameter.requires_grad for parameter in module.parameters())


def _statistics(output: Tensor) -> dict[str, Tensor]:
    values = output.detach()
    if values.is_nested:
        values = values.values()
    elif values.layout != torch.strided:
        values = values.to_dense()
    if values.numel() == 0:
        return {}
    values = (values.abs() if values.is_complex() else values).float()
    # On a CPU, these are several times as fast as std_mean, a norm and count_nonzero.
    mean = values.mean()
    low, high = torch.aminmax(values)
    scratch = values - mean
    return {
        "mean": mean,
        "std": scratch.square_().mean().sqrt(),
        "absmax": torch.maximum(low.abs(), high.abs()),
        "zeros": torch.eq(values, 0, out=scratch).mean(),
    }


# Compiled code reaches Python through an operator, which needs no break in the graph. It claims
# to write its key, or the compiler would drop it for having no result.
_library = torch.library.Library("paceline", "FRAGMENT")
_library.define("record_tag(Tensor output, Tensor(a!) key) -> ()")


def _record_tag(output: Tensor, key: Tensor) -> None:
    if (tag := _by_key.get(int(key))) is not None:
        tag.record(output)


_library.impl("record_tag", _record_tag, "CompositeExplicitAutograd")
torch.library.register_fake("paceline::record_tag", lambda output, key: None, lib=_library)
