"""Inspects a model's modules as its author wrote them, without the wrappers that run them."""

import hashlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


def unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif _is_compile_wrapper(module):
            module = module.get_submodule("_orig_mod")
        else:
            return module


def is_compiled(module: nn.Module) -> bool:
    """Whether the module as a whole runs through `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return is_compiled(module.module)
    return _is_compile_wrapper(module) or getattr(module, "_compiled_call_impl", None) is not None


def children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Submodules with their paths, except parametrizations, through which no data flows."""
    for name, child in module.named_children():
        if name != "parametrizations":
            yield join(path, name), unwrap(child)


def by_path(model: nn.Module) -> dict[str, nn.Module]:
    """Each module once, under its first path. The model's own is the empty one."""
    found: dict[int, tuple[str, nn.Module]] = {}

    def visit(path: str, module: nn.Module) -> None:
        if id(module) not in found:
            found[id(module)] = path, module
            for child_path, child in children(module, path):
                visit(child_path, child)

    visit("", model)
    return dict(found.values())


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def kind(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    return type(module).__name__


def options(module: nn.Module) -> str:
    """Strides, rates and the like. Only torch's own layers are asked: another's `extra_repr`
    may hold weights, a device or an address."""
    own = type(module).extra_repr.__module__.startswith("torch.nn.modules.")
    holder = isinstance(module, nn.ParameterList | nn.ParameterDict)
    return module.extra_repr() if own and not holder else ""


def tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def device(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in tensors(model)), None)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, tensors(model)))


def shape(tensor: Tensor) -> tuple[int, ...] | None:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tuple(tensor.shape)


def count(parameters: Iterable[Tensor]) -> tuple[int, int]:
    """How many numbers there are, and how many of them are frozen."""
    sized = [each for each in parameters if not nn.parameter.is_lazy(each)]
    frozen = [each for each in sized if not each.requires_grad]
    return sum(each.numel() for each in sized), sum(each.numel() for each in frozen)


def digest(model: nn.Module) -> str:
    """A hash of the structure. Buffers are left out, as caches take the last batch's size."""
    first_owner: dict[int, str] = {}
    rows = []
    for path, module in by_path(model).items():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        if torch.nn.utils.parametrize.is_parametrized(module):
            own |= module.get_submodule("parametrizations").named_parameters()
        weights = [
            (name, shape(weight), first_owner.setdefault(id(weight), join(path, name)))
            for name, weight in own.items()
        ]
        rows.append((path, kind(module), options(module), weights))
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _is_compile_wrapper(module: nn.Module) -> bool:
    # Importing the compiler takes seconds, and nothing is compiled unless it is loaded.
    compiler = sys.modules.get("torch._dynamo")
    return compiler is not None and isinstance(module, compiler.OptimizedModule)
