"""Turns a lease on a map-style data set into batches, through the script's own loader settings."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline._data import fingerprints
from paceline._data.loaders import process_options, shut_down
from paceline._data.orders import Order, Orders
from paceline._data.uploads import to_device
from paceline._protocol import spans
from paceline._protocol.job import DataSpec, Fingerprint
from paceline._protocol.spans import STRIDE, Spans


class IndexedFeed:
    """Call `begin` for each lap, then `plan`, and `next` while it `has_more`."""

    def __init__(
        self, loader: DataLoader[Any], data: DataSpec, orders: Orders, device: torch.device
    ) -> None:
        self._loader = loader
        self._data = data
        self._orders = orders
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._batched = loader.batch_sampler is not None
        self._collate = _Collate(loader.collate_fn, self._batched)
        self._dataset: Any = loader.dataset
        if not self._batched and hasattr(loader.dataset, "__getitems__"):
            self._dataset = _OneByOne(loader.dataset)
        self._queue = _Queue(orders.of_batches)
        self._pipeline: Iterator[Any] | None = None
        self._seed = 0
        self._left = 0  # Positions of the plan that are still to be served.
        self._dropped: Spans = ()
        self._checksum: int | None = None

    def begin(self, data_pass: int | None, seed: int, own_seed: int) -> None:
        """`data_pass` is None for validation. `own_seed` is for new loader processes."""
        orders = self._orders
        self.plan(())
        self.rest()
        self._queue.order = (
            orders.for_validation() if data_pass is None else orders.for_pass(seed, data_pass)
        )
        self._checksum = orders.checksum_of(self._queue.order)
        self._seed = own_seed

    @property
    def can_get_ahead(self) -> bool:
        """Whether its loader processes are there between laps, and the next order is known."""
        warm = self._pipeline is not None and self._loader.persistent_workers
        return warm and self._orders.are_own

    def get_ahead(self, lease: Spans) -> None:
        """After `begin`: have the loader processes start on these positions."""
        assert self._pipeline is not None
        self.plan(lease)
        # The loader asks for a new batch only as it gives up an old one.
        for _ in range(len(self._queue.in_flight)):
            self._queue.in_flight.popleft()
            self._throw_one_away(self._pipeline)

    def plan(self, lease: Spans, settled: Spans = ()) -> None:
        """Serve these positions next. What was prefetched is kept as far as it agrees."""
        lease = self._servable(lease)
        self._left = spans.size(lease)
        upcoming = spans.split(lease, self._data.batch_size)
        in_flight, agrees = self._queue.in_flight, True
        for at, prefetched in enumerate(list(in_flight)):
            if prefetched and agrees and (due := next(upcoming, None)) != prefetched:
                upcoming = itertools.chain([due] if due else [], upcoming)
                agrees = False
            if not agrees:
                in_flight[at] = None
        self._queue.upcoming = upcoming

    def has_more(self) -> bool:
        return self._left > 0

    def next(self) -> tuple[Any, int, int]:
        """A batch on the device, the positions that it takes, and its number of samples."""
        batch, samples = self._prefetched() if self._loader.num_workers else self._fetch()
        samples = samples if self._batched else fingerprints.length_of(batch)
        positions = min(self._left, self._data.batch_size)
        self._left -= positions
        return batch if self._on_cpu else to_device(batch, self._device), positions, samples

    def findings(self) -> tuple[Spans, dict[int, Fingerprint]]:
        """The positions that hold nothing, and what the lap's order looks like."""
        beyond = ((len(self._queue.order), STRIDE),) if self._data.shards else ()
        heads = {} if self._checksum is None else {0: fingerprints.of_checksum(self._checksum)}
        return beyond + (() if self._left else self._dropped), heads

    def rest(self) -> None:
        """End a lap. Loader processes end with it, unless they are persistent."""
        if not self._loader.persistent_workers:
            self.close()

    def close(self) -> None:
        shut_down(self._pipeline)
        self._pipeline = None
        self._queue.in_flight.clear()

    def _servable(self, lease: Spans) -> Spans:
        data, count = self._data, 0
        for start, end in lease:
            count += max(0, min(end, len(self._queue.order)) - start)
            if end > len(self._queue.order):
                break
        # Among unequal batch sizes, what is left at the end may be short of this worker's.
        short = count % data.batch_size if data.drop_last else 0
        whole, rest = spans.cut(lease, count - short)
        self._dropped = rest if short else ()
        return whole

    def _fetch(self) -> tuple[Any, int]:
        dataset, indices = self._dataset, self._queue.indices(next(self._queue.upcoming))
        if get_many := getattr(dataset, "__getitems__", None):
            return self._collate(get_many(indices)), len(indices)
        return self._collate([dataset[index] for index in indices]), len(indices)

    def _prefetched(self) -> tuple[Any, int]:
        if self._pipeline is None:
            self._pipeline = iter(self._twin_loader())
        while (piece := self._queue.in_flight.popleft()) is None:
            self._throw_one_away(self._pipeline)
        return next(self._pipeline), len(self._queue.indices(piece))

    def _throw_one_away(self, pipeline: Iterator[Any]) -> None:
        """Nobody asked for this batch, so the data set's errors in it are nobody's either."""
        waiting = len(self._queue.in_flight)
        try:
            next(pipeline)
        except Exception:
            # After a timeout the loader has not moved on, and would serve this batch next.
            if len(self._queue.in_flight) == waiting:
                raise

    def _twin_loader(self) -> DataLoader[Any]:
        loader = self._loader
        return DataLoader(
            self._dataset,
            batch_sampler=self._queue,
            collate_fn=self._collate,
            pin_memory=loader.pin_memory and self._device.type == "cuda",
            worker_init_fn=loader.worker_init_fn,
            **process_options(loader, self._seed),
        )


class _Queue:
    """A batch sampler that never ends, because a loader stops its processes when one does.

    The loader asks for indices ahead of time. When the lease has run out it gets an empty filler.
    """

    def __init__(self, of_batches: bool) -> None:
        self.order: Order = ()
        self.upcoming: Iterator[Spans] = iter(())
        self.in_flight: deque[Spans | None] = deque()  # None: its batch is to be thrown away.
        self._of_batches = of_batches

    def __iter__(self) -> Iterator[list[Any]]:
        while True:
            piece = next(self.upcoming, None)
            self.in_flight.append(piece)
            yield self.indices(piece) if piece else []

    def indices(self, piece: Spans) -> list[Any]:
        items: list[Any] = []
        for start, end in piece:
            part = self.order[start:end]
            items += part.tolist() if isinstance(part, np.ndarray) else part
        return items[0] if self._of_batches else items


@dataclasses.dataclass(frozen=True)
class _OneByOne:
    """With `batch_size=None` an index may be a list, which `__getitems__` would misread."""

    dataset: Any

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]


@dataclasses.dataclass(frozen=True)
class _Collate:
    collate: Callable[[Any], Any]
    batched: bool  # With `batch_size=None`, each item is a batch already.

    def __call__(self, samples: Any) -> Any:
        if isinstance(samples, list) and not samples:
            return None  # A filler.
        return self.collate(samples if self.batched else samples[0])
