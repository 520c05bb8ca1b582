"""Reads what a script's `DataLoader` means, and refuses what Paceline could not honour."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data as tud

from paceline._protocol.errors import UsageError
from paceline._protocol.job import Data

_PROBES_PER_ARRAY = 16
_MAX_PROBES = 128


def as_loader(data: Any, batch_size: int | None, what: str) -> tud.DataLoader[Any]:
    if isinstance(data, tud.DataLoader):
        if batch_size is not None:
            raise UsageError("batch_size= is for a bare data set; a DataLoader has its own")
        return data
    size = _length(data, what)
    if batch_size is None:
        raise UsageError(f"{what} is not a DataLoader, so Run needs batch_size=")
    return tud.DataLoader(data, batch_size, shuffle=size > 0)


def describe(loader: tud.DataLoader[Any], what: str) -> Data:
    samples = _length(loader.dataset, what)
    if samples == 0:
        raise UsageError(f"{what} is empty: its data set has 0 samples")
    if type(loader).__iter__ is not tud.DataLoader.__iter__:
        raise UsageError(
            f"{what} is a {type(loader).__name__}, whose own __iter__ would be ignored; use a "
            "plain DataLoader, and move that work to its collate_fn or into the loop"
        )
    batches: Any = loader.batch_sampler
    if type(batches) is not tud.BatchSampler:
        has = f"a {type(batches).__name__}" if batches is not None else "batch_size=None"
        raise UsageError(
            f"{what} has {has}, but Paceline forms the batches that it deals; give the "
            "DataLoader a batch_size"
        )
    data = Data(
        samples=samples,
        batch_size=batches.batch_size,
        shuffle=_shuffles(batches.sampler, samples, what),
        drop_last=batches.drop_last,
        probe=tuple(_probe(loader.dataset))[:_MAX_PROBES],
    )
    if data.size == 0:
        raise UsageError(
            f"{what} has no batch: drop_last drops all {samples} samples, which is fewer than "
            f"batch_size={data.batch_size}"
        )
    return data


def _length(dataset: Any, what: str) -> int:
    if isinstance(dataset, tud.IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise UsageError(
            f"{what} is a {type(dataset).__name__}, but Paceline deals samples by index, and so "
            "needs a data set with __len__ and __getitem__"
        )
    return len(dataset)


def _shuffles(sampler: Any, samples: int, what: str) -> bool:
    if type(sampler) is tud.SequentialSampler and len(sampler) == samples:
        return False
    if type(sampler) is tud.RandomSampler and len(sampler) == samples and not sampler.replacement:
        return True
    fix = "Paceline deals every sample once an epoch, so use shuffle=True in its place"
    if isinstance(sampler, tud.SubsetRandomSampler):
        fix = "use torch.utils.data.Subset(dataset, indices) with shuffle=True"
    raise UsageError(f"{what} has a {type(sampler).__name__}, which would be ignored; {fix}")


def _probe(dataset: Any) -> Iterator[float]:
    """A few values that tell data sets of one length apart. Calling `__getitem__` would not do:
    it may be random, slow, or open files that must not be open before the loader forks."""
    if isinstance(dataset, tud.Subset):
        yield from _sample(np.asarray(dataset.indices))
        yield from _probe(dataset.dataset)
    elif isinstance(dataset, tud.ConcatDataset):
        for part in dataset.datasets[:4]:
            yield from _probe(part)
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
    for probe in range(_PROBES_PER_ARRAY):
        row = (len(array) - 1) * probe // (_PROBES_PER_ARRAY - 1)
        index = (row, *((size // 2 + probe) % size for size in array.shape[1:]))
        yield float(np.nan_to_num(array[index].item()))
