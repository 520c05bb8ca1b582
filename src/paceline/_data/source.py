"""Reads what a script's `DataLoader` means, and refuses what Paceline could not honour."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data as tud

from paceline._data import fingerprints
from paceline._data.indexed import IndexedFeed
from paceline._data.loaders import prefetch_of
from paceline._data.orders import Orders
from paceline._data.streams import StreamFeed, describe_stream, shards_of
from paceline._protocol.errors import UsageError
from paceline._protocol.job import DataSpec

Feed = IndexedFeed | StreamFeed


class DataSource:
    """`given` is a `DataLoader`, or a data set with a `batch_size`. `what` names it in errors."""

    def __init__(self, given: Any, batch_size: int | None, what: str) -> None:
        self.loader = loader = _as_loader(given, batch_size, what)
        self._orders: Orders | None = None
        if isinstance(loader.dataset, tud.IterableDataset):
            self._shards = shards_of(loader.dataset, what)
            self.data = describe_stream(loader, self._shards)
        else:
            self._orders = Orders(loader, _length(loader.dataset, what), what)
            self.data = _describe(loader, self._orders, what)

    @property
    def prefetch(self) -> int:
        """Batches of a lease that are loaded ahead. A stream reads ahead whatever the lease."""
        return 0 if self.data.stream else prefetch_of(self.loader)

    def loader_like_it(self, dataset: Any) -> tud.DataLoader[Any]:
        """For a bare data set that is to be batched as this one is."""
        loader = self.loader
        size = loader.batch_size or (None if loader.batch_sampler is None else 1)
        return tud.DataLoader(dataset, size, collate_fn=loader.collate_fn)

    def feed(self, device: torch.device, on_skip: Callable[[], None]) -> Feed:
        """`on_skip` is called for each batch of a stream that is read only to get past it."""
        if self._orders is None:
            return StreamFeed(self.loader, self._shards, device, on_skip)
        return IndexedFeed(self.loader, self.data, self._orders, device)


def _as_loader(given: Any, batch_size: int | None, what: str) -> tud.DataLoader[Any]:
    if not isinstance(given, tud.DataLoader):
        shuffle = not isinstance(given, tud.IterableDataset) and _length(given, what) > 0
        if batch_size is None:
            raise UsageError(f"{what} is not a DataLoader, so Run needs batch_size=")
        return tud.DataLoader(given, batch_size, shuffle=shuffle)
    if batch_size is not None:
        raise UsageError("batch_size= is for a bare data set; a DataLoader has its own")
    if type(given).__iter__ is not tud.DataLoader.__iter__:
        raise UsageError(
            f"{what} is a {type(given).__name__}, whose own __iter__ would be ignored; use a "
            "plain DataLoader, and move that work to its collate_fn or into the loop"
        )
    return given


def _describe(loader: tud.DataLoader[Any], orders: Orders, what: str) -> DataSpec:
    batches: Any = loader.batch_sampler
    formed = orders.of_batches or batches is None
    data = DataSpec(
        samples=orders.length,
        batch_size=1 if formed else batches.batch_size,
        shuffle=orders.shuffles,
        drop_last=not formed and batches.drop_last,
        fingerprint=fingerprints.of_dataset(loader.dataset),
        source=orders.name,
        order=orders.checksum,
        shards=int(orders.of_batches),
        unit="batch" if formed else "sample",
    )
    if data.size == 0:
        raise UsageError(
            f"{what} has no batch: drop_last drops all {data.samples} samples, which is fewer "
            f"than batch_size={data.batch_size}"
        )
    return data


def _length(dataset: Any, what: str) -> int:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"{what} is a {type(dataset).__name__}, but must be a data set with __len__ and "
            "__getitem__, or a torch IterableDataset"
        )
    if (length := len(dataset)) == 0:
        raise UsageError(f"{what} is empty: its data set has 0 samples")
    return length
