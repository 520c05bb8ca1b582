"""Lets a model run once without any effect on the training that follows."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline._monitor.model_view import modules


def storage_key(tensor: Tensor) -> int | None:
    """The same for a tensor and its views, for as long as one of them lives."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:  # Sparse tensors, among others, have no one storage.
        return None


class Originals:
    """Copies a model's tensor only when it is about to be written, as an embedding with
    `max_norm` is. A copy of every weight might not fit in memory."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._untouched: dict[int | None, list[Tensor]] = {}

    def guard(self, tensor: Tensor) -> None:
        data = tensor.data
        self._undo.callback(_point_back, tensor, data)
        self._untouched.setdefault(storage_key(data), []).append(data)

    def before_write(self, tensor: Tensor) -> None:
        for data in self._untouched.pop(storage_key(tensor), ()):
            self._undo.callback(data.copy_, data.clone())


@contextmanager
def undone(model: nn.Module) -> Iterator[Originals]:
    """On leaving, random streams, modes, buffers and attributes are as they were. So are the
    parameters, if every write was announced."""
    with ExitStack() as undo:
        _keep_random_streams(model, undo)
        # A cast weight that was cached without its gradient would be reused by the next step.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        originals = Originals(undo)
        for parameter in model.parameters():
            if not nn.parameter.is_lazy(parameter):
                originals.guard(parameter)
        for module in model.modules():
            _keep_attributes(module, originals, undo)
            # Batch normalisation writes its statistics unannounced, so buffers get stand-ins.
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.detach().clone()
        yield originals


def _keep_random_streams(model: nn.Module, undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in {tensor.device for tensor in modules.tensors(model)}:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _keep_attributes(module: nn.Module, originals: Originals, undo: ExitStack) -> None:
    """Counters and caches: a table that was built without gradients must not outlive the pass."""
    undo.callback(setattr, module, "training", module.training)
    for value in (vars(module), *vars(module).values()):
        if type(value) is list:
            undo.callback(value.__setitem__, slice(None), value.copy())
        elif isinstance(value, dict | set):
            undo.callback(_refill, value, dict(value) if isinstance(value, dict) else set(value))
        elif isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif isinstance(value, Tensor):
            originals.guard(value)


def _refill(container: Any, contents: Any) -> None:
    # Left alone unless it changed, as it may be of a type that refuses edits.
    if isinstance(contents, set):
        same = container == contents
    else:
        same = container.keys() == contents.keys() and all(
            container[key] is item for key, item in contents.items()
        )
    if not same:
        container.clear()
        container.update(contents)


def _point_back(tensor: Tensor, data: Tensor) -> None:
    """Undoes `tensor.data = ...`."""
    if storage_key(tensor) != storage_key(data):
        tensor.data = data
