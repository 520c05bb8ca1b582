"""Takes a few numbers from the data, by which two workers can tell that theirs differ."""

import itertools
import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data as tud

from paceline._protocol.job import Fingerprint

_VALUES_PER_ARRAY = 16
_MAX_VALUES = 128
_MAX_DEPTH = 5


def of_dataset(dataset: Any) -> Fingerprint:
    """Values from the data set's arrays. Calling `__getitem__` would not do: it may be random,
    slow, or open files that must not be open before the loader forks."""
    return tuple(itertools.islice(_stored_values(dataset), _MAX_VALUES))


def of_batch(batch: Any) -> Fingerprint:
    found = (number for leaf in leaves(batch) for number in _numbers_in(leaf))
    return tuple(itertools.islice(found, _MAX_VALUES))


def of_checksum(crc: int) -> Fingerprint:
    """The checksum's hexadecimal digits, since fingerprints are compared with a tolerance."""
    return tuple(float(int(digit, 16)) for digit in f"{crc:08x}")


def length_of(batch: Any) -> int:
    """The samples in a batch that came ready made: the length of its first array, or else 1."""
    arrays = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray))
    return next((len(array) for array in arrays if array.ndim), 1) or 1


def leaves(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """All that is not a container inside a batch, attributes of objects included."""
    if isinstance(value, Mapping | list | tuple) and depth:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part, depth - 1)
    elif depth and not isinstance(value, torch.Tensor) and hasattr(value, "__dict__"):
        yield from leaves(dict(vars(value)), depth - 1)
    else:
        yield value


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, str):
        yield from of_checksum(zlib.crc32(value.encode(errors="replace")))
    elif isinstance(value, numbers.Real):
        yield float(np.nan_to_num(float(value)))
    else:
        yield from _sample(value)


def _stored_values(dataset: Any) -> Iterator[float]:
    if isinstance(dataset, tud.Subset):
        yield from _sample(np.asarray(dataset.indices))
        yield from _stored_values(dataset.dataset)
    elif isinstance(dataset, tud.ConcatDataset):
        for part in dataset.datasets[:4]:
            yield from _stored_values(part)
    elif isinstance(dataset, tud.TensorDataset):
        for tensor in dataset.tensors:
            yield from _sample(tensor)
    else:
        fields = getattr(dataset, "__dict__", {})
        for array in (dataset, fields.get("data"), fields.get("targets")):
            yield from _sample(array)


def _sample(array: object) -> Iterator[float]:
    if isinstance(array, torch.Tensor):
        readable = array.layout == torch.strided and not array.is_complex()
    elif isinstance(array, np.ndarray):
        readable = array.dtype.kind in "biuf"
    else:
        return
    if not readable or not array.shape or 0 in array.shape:
        return
    for at in range(_VALUES_PER_ARRAY):
        row = (len(array) - 1) * at // (_VALUES_PER_ARRAY - 1)
        index = (row, *((size // 2 + at) % size for size in array.shape[1:]))
        yield float(np.nan_to_num(array[index].item()))
