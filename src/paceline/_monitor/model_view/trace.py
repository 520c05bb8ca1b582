"""Runs an example through a model, and notes every operation and the call that it was part of."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from paceline._monitor.model_view import modules, nested
from paceline._monitor.model_view.undo import Originals, storage_key, undone

MAX_STEPS = 200_000


@dataclass(eq=False)
class Step:
    """An operation, or one of the model's inputs or outputs."""

    name: str
    shape: tuple[int, ...] | None
    sources: list["Step"] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # The parameters that it read.


@dataclass(eq=False)
class Call:
    path: str
    module: nn.Module
    items: list["Call | Step"] = field(default_factory=list)
    shape: tuple[int, ...] | None = None

    def walk(self) -> Iterator["Call | Step"]:
        yield self
        for item in self.items:
            yield from item.walk() if isinstance(item, Call) else (item,)


@dataclass
class Trace:
    root: Call
    inputs: list[Step] = field(default_factory=list)
    outputs: list[Step] = field(default_factory=list)
    ran: bool = True


def run(model: nn.Module, example: Any) -> Trace:
    """Raises what the model raises. A lazy model is copied, so that its own first batch still
    initialises it; the trace's modules are then the copy's."""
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
    stand_ins = {
        id(buffer): blank(device=buffer.device, dtype=buffer.dtype)
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    return copy.deepcopy(model, stand_ins)


def _attempt(model: nn.Module, example: Any, *, as_in_training: bool) -> Trace:
    device = modules.device(model)
    args, kwargs = nested.replace(_arguments(example), partial(_private_copy, device=device))
    with undone(model) as originals, ExitStack() as scope:
        for module in model.modules():
            # In training mode, SyncBatchNorm would wait for peers that are not running this.
            if not as_in_training or isinstance(module, nn.SyncBatchNorm):
                module.training = False
        scope.enter_context(torch.set_grad_enabled(as_in_training))
        # The fused path of torch's transformers runs no submodules.
        scope.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        recorder = _Recorder(model, originals)
        recorder.listen(scope)
        given = _by_name(model, args) | kwargs
        inputs = [recorder.begin(name, tensor) for name, tensor in nested.find(given)]
        with recorder:
            result = model(*args, **kwargs)
        outputs = [recorder.end(name, tensor) for name, tensor in nested.find(result)]
        return Trace(recorder.root(), inputs, outputs)


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    if type(example) is tuple:  # A named tuple, such as a packed sequence, is one argument.
        return example, {}
    return (example,), {}


def _by_name(model: nn.Module, args: Sequence[Any]) -> dict[str, Any]:
    """Positional arguments under the names that `forward` has for them, or else their places."""
    try:
        declared = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):  # Scripted code has no signature.
        declared = []
    names = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else str(at): arg for at, arg in enumerate(args)}


def _private_copy(tensor: Tensor, device: torch.device | None) -> Tensor:
    """The model may write to its input."""
    moved = tensor.detach().to(device or tensor.device, copy=True)
    return moved.requires_grad_(tensor.requires_grad)


class _TooLong(Exception):
    pass


class _Recorder(TorchDispatchMode):
    """Works below autograd, where custom functions and TorchScript show their operations too."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, originals: Originals) -> None:
        TorchDispatchMode.__init__(self)
        self._modules = modules.by_path(model)
        self._originals = originals
        self._weight_names = {
            id(weight): modules.join(path, name)
            for path, module in reversed(self._modules.items())
            for name, weight in module.named_parameters(recurse=False)
        }
        self._stack = [Call("", model)]
        self._order: dict[Step, int] = {}
        self._makers = WeakIdKeyDictionary()
        # A write through one view changes them all. The weak reference keeps the key from reuse.
        self._writers: dict[int | None, tuple[Step, StorageWeakRef]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the base class imports the compiler, which takes seconds."""
        return False

    def listen(self, scope: ExitStack) -> None:
        for path, module in self._modules.items():
            if path:
                # Through the base class, as a scripted module refuses to register hooks; and
                # first, so that what `spectral_norm` does in its hook is part of the call.
                enter = partial(self._enter, path)
                scope.enter_context(
                    nn.Module.register_forward_pre_hook(module, enter, prepend=True)
                )
                leave = nn.Module.register_forward_hook(module, self._leave, always_call=True)
                scope.enter_context(leave)

    def root(self) -> Call:
        return self._stack[0]

    def begin(self, name: str, tensor: Tensor) -> Step:
        step = self._makers[tensor] = Step(name, modules.shape(tensor))
        self._order[step] = len(self._order)
        return step

    def end(self, name: str, tensor: Tensor) -> Step:
        return Step(name, modules.shape(tensor), self._sources([tensor]))

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if len(self._order) >= MAX_STEPS:
            raise _TooLong(f"it takes more than {MAX_STEPS:,} operations")
        written = _written(func, args, kwargs)
        for tensor in written:
            self._originals.before_write(tensor)
        result = func(*args, **kwargs)

        name = func.__name__.partition(".")[0]
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        read = [] if takes_only_shape else [tensor for _, tensor in nested.find((args, kwargs))]
        made = [tensor for _, tensor in nested.find(result)]
        step = Step(name, modules.shape(made[0]) if made else None, self._sources(read))
        step.weights = {
            self._weight_names[id(each)]: each for each in read if id(each) in self._weight_names
        }
        self._order[step] = len(self._order)
        self._stack[-1].items.append(step)
        for tensor in made:
            self._makers[tensor] = step
        for tensor in written:
            if (key := storage_key(tensor)) is not None:
                self._writers[key] = step, StorageWeakRef(tensor.untyped_storage())
        return result

    def _sources(self, tensors: Sequence[Tensor]) -> list[Step]:
        sources = []
        for tensor in tensors:
            maker = self._makers.get(tensor)
            writer, _ = self._writers.get(storage_key(tensor), (None, None))
            if writer is not None and (maker is None or self._order[writer] > self._order[maker]):
                sources.append(writer)
            elif maker is not None:
                sources.append(maker)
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
        tensor = nested.first(output)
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
    return [tensor for _, tensor in nested.find(targets)]
