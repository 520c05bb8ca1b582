"""The tensors inside whatever a model takes or returns."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

_MAX_DEPTH = 8  # A value may hold itself.


def find(value: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth < _MAX_DEPTH:
        for key, item in _parts(value):
            yield from find(item, f"{name}.{key}" if name else str(key), depth + 1)


def first(value: object) -> Tensor | None:
    return next((tensor for _, tensor in find(value)), None)


def replace(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy in which every tensor is changed. The containers keep their types."""
    if isinstance(value, Tensor):
        return change(value)
    if first(value) is None:
        return value
    parts = {key: replace(item, change) for key, item in _parts(value)}
    if isinstance(value, PackedSequence):
        parts["batch_sizes"] = value.batch_sizes  # These have to stay on the CPU.
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*parts.values())
    if isinstance(value, list | tuple):
        return type(value)(parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return parts
    changed = copy.copy(value)
    for key, item in parts.items():
        if isinstance(changed, MutableMapping):
            changed[key] = item
        else:
            object.__setattr__(changed, key, item)  # A dataclass may be frozen.
    return changed


def _parts(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    if isinstance(value, Distribution):
        return list(vars(value).items())
    return []
