"""Nested Python values that hold tensors: walking them, and encoding them for files and wires.

A value is encoded as JSON plus a list of tensors. Only data is ever rebuilt, so reading it runs
nobody's code. In the JSON, a list is a list, and every object has one key, which names a type.
"""

import base64
import copy
import dataclasses
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline import _device
from paceline._protocol.errors import UsageError

_MAX_DEPTH = 8  # A value may hold itself.


def named_tensors(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a model's input or output, with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from named_tensors(item, f"{name}.{key}" if name else str(key), depth + 1)


def first_tensor(value: object) -> Tensor | None:
    return next((tensor for _, tensor in named_tensors(value)), None)


def map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type with each item changed. Any other value is returned as it is."""
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            changed[key] = change(item)
        return changed
    if isinstance(value, list | tuple):
        items = map(change, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for key, item in _items(value):
            object.__setattr__(value, key, change(item))  # It may be frozen.
    return value


def flatten(value: object, where: str = "") -> tuple[Any, list[Tensor]]:
    """The JSON and the tensors, uncopied. Raises `UsageError` for what is not plain data."""
    tensors: list[Tensor] = []
    return _encode(value, tensors, where), tensors


def rebuild(node: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    """The inverse of `flatten`. Tensors that were on a GPU go to `device`."""
    if isinstance(node, list):
        return [rebuild(item, tensors, device) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, body),) = node.items()
    match kind:
        case "tensor":
            return tensors[body]
        case "device_tensor":
            return tensors[body].to(device)
        case "sparse":
            indices, values, shape = rebuild(body, tensors, device)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "float":
            return float(body)
        case "bytes":
            return base64.b64decode(body)
        case "path":
            return Path(body)
        case "array" | "scalar":
            dtype, shape, index = body
            array = tensors[index].numpy().view(np.dtype(dtype)).reshape(shape)
            return array if kind == "array" else array[()]
        case "tuple":
            return tuple(rebuild(body, tensors, device))
        case "set":
            return set(rebuild(body, tensors, device))
        case "dict":
            return dict(rebuild(body, tensors, device))
        case "counter":
            return Counter(dict(rebuild(body, tensors, device)))
    raise ValueError(f"unknown kind of value {kind!r}")


def rebuild_parts(node: Any, tensors: Sequence[Tensor], device: torch.device) -> dict[str, Any]:
    """Rebuild what `Replica.export` made. Only the script's own state returns to the GPU: the rest
    is copied into place, and would meanwhile take as much memory there again."""
    return {
        name: rebuild(part, tensors, device if name.endswith("state") else _device.HOST)
        for name, part in node["dict"]
    }


def digest(value: object, where: str = "") -> int:
    """A checksum of a whole value, which does not depend on the devices of its tensors."""
    node, tensors = flatten(value, where)
    crc = zlib.crc32(json.dumps(node).replace('"device_tensor"', '"tensor"').encode())
    for tensor in tensors:
        crc = checksum(tensor, crc)
    return crc


def checksum(tensor: Tensor, crc: int = 0) -> int:
    return zlib.crc32(as_bytes(tensor).cpu().numpy().data, crc)


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes in row-major order. It is a view if the tensor is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _items(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    if isinstance(value, torch.distributions.Distribution):
        return list(vars(value).items())
    return []


def _encode(value: object, tensors: list[Tensor], where: str) -> Any:
    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
            tensors.append(torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy()))
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [value.dtype.str, list(value.shape), len(tensors) - 1]}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case Tensor() if value.layout == torch.strided:
            tensors.append(value.detach())
            return {"tensor" if value.is_cpu else "device_tensor": len(tensors) - 1}
        case Tensor() if value.is_sparse:
            whole = value.detach().coalesce()
            parts = [whole.indices(), whole.values(), list(whole.shape)]
            return {"sparse": _encode(parts, tensors, where)}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case PurePath():
            return {"path": str(value)}
        case list() | tuple():
            items = [_encode(item, tensors, f"{where}[{at}]") for at, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        case set():
            return {"set": [_encode(item, tensors, where) for item in sorted(value, key=repr)]}
        case Mapping():
            pairs = [
                [_encode(key, tensors, where), _encode(item, tensors, f"{where}[{key!r}]")]
                for key, item in value.items()
            ]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which cannot be saved or sent to other workers; "
        "use numbers, text, tensors, arrays, and lists, tuples, sets and dicts of those"
    )
