"""Runs an example through a model, and records every operation and the call that it was part of.

The run is undone afterwards, so it has no effect on the training that follows.
"""

import copy
import inspect
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from paceline import _device, _trees
from paceline._monitor.model_view import modules

MAX_OPS = 200_000


@dataclass(eq=False)
class Op:
    """An operation, or one of the model's inputs or outputs."""

    name: str
    shape: tuple[int, ...] | None
    sources: list["Op"] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # The parameters that it read.


@dataclass(eq=False)
class Call:
    """One call of a module, with the calls and operations that it made, in order."""

    path: str
    module: nn.Module
    items: list["Call | Op"] = field(default_factory=list)
    shape: tuple[int, ...] | None = None

    def walk(self) -> Iterator["Call | Op"]:
        yield self
        for item in self.items:
            yield from item.walk() if isinstance(item, Call) else (item,)


@dataclass
class Trace:
    """All that an example did in a model. Unless it `ran`, this is only the module tree."""

    root: Call
    inputs: list[Op] = field(default_factory=list)
    outputs: list[Op] = field(default_factory=list)
    ran: bool = True


def run(model: nn.Module, example: Any) -> Trace:
    """Trace the example, or raise what the model raises. A lazy model is copied, so that its own
    first batch still initialises it; the trace's modules are then the copy's."""
    if modules.is_lazy(model):
        model = _lazy_copy(model)
    try:
        # Evaluation mode skips no layers at random, and accepts a batch of one.
        return _attempt(model, example, as_in_training=False)
    except _TooLong:
        raise
    except Exception:
        return _attempt(model, example, as_in_training=True)


def outline(model: nn.Module) -> Trace:
    """The module tree, as if each module were called once."""
    first_paths = modules.by_path(model)

    def visit(path: str, module: nn.Module) -> Call:
        parts = [part for part in modules.children(module, path) if part[0] in first_paths]
        return Call(path, module, [visit(*part) for part in parts])

    return Trace(visit("", model), ran=False)


def _lazy_copy(model: nn.Module) -> nn.Module:
    # torch cannot copy a lazy buffer, so the copy is told what to use in its place.
    blank: Any = nn.UninitializedBuffer  # Its type stub lacks these arguments.
    replacements = {
        id(buffer): blank(device=buffer.device, dtype=buffer.dtype)
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    return copy.deepcopy(model, replacements)


def _attempt(model: nn.Module, example: Any, *, as_in_training: bool) -> Trace:
    args, kwargs = _private_copy(_arguments(example), modules.device(model))
    with ExitStack() as scope:
        snapshot = _Snapshot(model, scope)
        for module in model.modules():
            # In training mode, SyncBatchNorm would wait for peers that are not running this.
            if not as_in_training or isinstance(module, nn.SyncBatchNorm):
                module.training = False
        scope.enter_context(torch.set_grad_enabled(as_in_training))
        # The fused path of torch's transformers runs no submodules.
        scope.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        recorder = _Recorder(model, snapshot, scope)
        given = _by_name(model, args) | kwargs
        inputs = [recorder.input(name, tensor) for name, tensor in _trees.named_tensors(given)]
        with recorder:
            result = model(*args, **kwargs)
        outputs = [recorder.output(name, tensor) for name, tensor in _trees.named_tensors(result)]
        return Trace(recorder.root, inputs, outputs)


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    if type(example) is tuple:  # A named tuple, such as a packed sequence, is one argument.
        return example, {}
    return (example,), {}


def _by_name(model: nn.Module, args: Sequence[Any]) -> dict[str, Any]:
    """Positional arguments under the names that `forward` has for them, or else their indices."""
    try:
        declared = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):  # Scripted code has no signature.
        declared = []
    names = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else str(at): arg for at, arg in enumerate(args)}


def _private_copy(value: Any, device: torch.device | None) -> Any:
    """Copy the tensors of an example to the device, since the model may write to its input."""
    if isinstance(value, Tensor):
        moved = value.detach().to(device or value.device, copy=True)
        return moved.requires_grad_(value.requires_grad)
    if isinstance(value, PackedSequence):
        data, sizes, *indices = value  # The sizes have to stay on the CPU.
        return type(value)(_private_copy(data, device), sizes, *_private_copy(indices, device))
    if isinstance(value, torch.distributions.Distribution):
        value = copy.copy(value)
        vars(value).update(_private_copy(vars(value), device))
        return value
    if _trees.first_tensor(value) is None:
        return value
    return _trees.map_items(value, partial(_private_copy, device=device))


class _TooLong(Exception):
    """The example takes more operations than are worth recording."""


class _Recorder(TorchDispatchMode):
    """Records operations below autograd, where custom functions and TorchScript show theirs."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, snapshot: "_Snapshot", scope: ExitStack) -> None:
        TorchDispatchMode.__init__(self)
        self._modules = modules.by_path(model)
        self._snapshot = snapshot
        self._weight_names = {
            id(weight): modules.join(path, name)
            for path, module in reversed(self._modules.items())
            for name, weight in module.named_parameters(recurse=False)
        }
        self.root = Call("", model)
        self._stack = [self.root]
        self._order: dict[Op, int] = {}
        self._producers = WeakIdKeyDictionary()
        # A write through one view changes them all. The weak reference keeps the key from reuse.
        self._writers: dict[int | None, tuple[Op, StorageWeakRef]] = {}
        for path, module in self._modules.items():
            if path:
                # Through the base class, as a scripted module refuses to register hooks; and
                # first, so that what `spectral_norm` does in its hook is part of the call.
                enter = partial(self._enter, path)
                handle = nn.Module.register_forward_pre_hook(module, enter, prepend=True)
                scope.enter_context(handle)
                handle = nn.Module.register_forward_hook(module, self._leave, always_call=True)
                scope.enter_context(handle)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the base class imports the compiler, which takes seconds."""
        return False

    def input(self, name: str, tensor: Tensor) -> Op:
        op = self._producers[tensor] = Op(name, modules.shape(tensor))
        self._order[op] = len(self._order)
        return op

    def output(self, name: str, tensor: Tensor) -> Op:
        return Op(name, modules.shape(tensor), self._sources([tensor]))

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if len(self._order) >= MAX_OPS:
            raise _TooLong(f"it takes more than {MAX_OPS:,} operations")
        written = _written(func, args, kwargs)
        for tensor in written:
            self._snapshot.before_write(tensor)
        result = func(*args, **kwargs)

        name = func.__name__.partition(".")[0]
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        read = [] if takes_only_shape else _tensors((args, kwargs))
        made = _tensors(result)
        op = Op(name, modules.shape(made[0]) if made else None, self._sources(read))
        op.weights = {
            self._weight_names[id(each)]: each for each in read if id(each) in self._weight_names
        }
        self._order[op] = len(self._order)
        self._stack[-1].items.append(op)
        for tensor in made:
            self._producers[tensor] = op
        for tensor in written:
            if (key := _storage_key(tensor)) is not None:
                self._writers[key] = op, StorageWeakRef(tensor.untyped_storage())
        return result

    def _sources(self, tensors: Sequence[Tensor]) -> list[Op]:
        """For each tensor, the last operation that made it or wrote to it."""
        sources = []
        for tensor in tensors:
            writer, _ = self._writers.get(_storage_key(tensor), (None, None))
            if ops := [op for op in (self._producers.get(tensor), writer) if op]:
                sources.append(max(ops, key=self._order.__getitem__))
        return sources

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        call = Call(path, module)
        self._stack[-1].items.append(call)
        self._stack.append(call)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._stack[-1]
        if call.module is not module:  # A global hook raised before the call was entered.
            return None
        if not call.items and isinstance(output, Tensor) and not isinstance(module, nn.Identity):
            # Idle dropout returns its input. A view tells what passed through from what went by.
            output = output.view_as(output)
        tensor = _trees.first_tensor(output)
        call.shape = None if tensor is None else modules.shape(tensor)
        self._stack.pop()
        return output


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    schema = getattr(func, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    targets = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return _tensors(targets)


def _tensors(value: object) -> list[Tensor]:
    return [tensor for _, tensor in _trees.named_tensors(value)]


class _Snapshot:
    """Has `undo` restore a model's buffers, attributes and modes, and the random generators.

    A parameter is copied only when `before_write` announces a write, as by an embedding with
    `max_norm`. A copy of every weight might not fit in memory.
    """

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self._undo = undo
        self._untouched: dict[int | None, list[Tensor]] = {}
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {tensor.device for tensor in modules.tensors(model)}:
            undo.enter_context(_device.preserved_rng(device))
        # A cast weight that was cached without its gradient would be reused by the next step.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for parameter in model.parameters():
            if not nn.parameter.is_lazy(parameter):
                self._guard(parameter)
        for module in model.modules():
            self._keep_attributes(module)
            # Batch normalisation writes its statistics unannounced, so it gets copies to write to.
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.detach().clone()

    def before_write(self, tensor: Tensor) -> None:
        for data in self._untouched.pop(_storage_key(tensor), ()):
            self._undo.callback(data.copy_, data.clone())

    def _guard(self, tensor: Tensor) -> None:
        data = tensor.data
        self._undo.callback(_restore_data, tensor, data)
        self._untouched.setdefault(_storage_key(data), []).append(data)

    def _keep_attributes(self, module: nn.Module) -> None:
        """Counters and caches too: a table built without gradients must not outlive the run."""
        self._undo.callback(setattr, module, "training", module.training)
        for value in (vars(module), *vars(module).values()):
            if type(value) is list:
                self._undo.callback(value.__setitem__, slice(None), value.copy())
            elif isinstance(value, dict | set):
                contents = dict(value) if isinstance(value, dict) else set(value)
                self._undo.callback(_refill, value, contents)
            elif isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())
            elif isinstance(value, Tensor):
                self._guard(value)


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


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    """Undoes `tensor.data = ...`."""
    if _storage_key(tensor) != _storage_key(data):
        tensor.data = data


def _storage_key(tensor: Tensor) -> int | None:
    """The same for a tensor and its views, for as long as one of them lives."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:  # Sparse tensors, among others, have no one storage.
        return None
