"""One reading of one shard, which gives the same batches on every worker."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import data as tud

from paceline import _trees
from paceline._data import fingerprints, randomness
from paceline._data.loaders import process_options, shut_down
from paceline._protocol.job import Fingerprint

_GUESSED_REPEAT = (
    "only the first loader process's batches are used, because the stream draws random numbers and "
    "does not seem to split itself; if it does, read get_worker_info().id in its __iter__, and if "
    "not, set num_workers=1"
)


class _Delivery(NamedTuple):
    batch: Any
    samples: int
    process: int = 0
    asked: bool = False  # The data set has asked which loader process it is in.
    drew: bool = False  # It has drawn from a global random stream.


class Reading:
    """The global random streams are the shard's own while its code runs, and so are generators
    that it holds. A shuffle buffer then draws alike everywhere."""

    def __init__(
        self, loader: tud.DataLoader[Any], shard: tud.IterableDataset[Any], seed: int
    ) -> None:
        self._has_init = loader.worker_init_fn is not None
        self._head: Fingerprint = ()  # Of the first loader process.
        self._repeats: dict[int, bool] = {}  # By loader process: it gives the first one's items.
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(randomness.lent_generators(shard, seed))
        # `worker_init_fn` expects the kind of data set that the script gave.
        chained = type(loader.dataset) is tud.ChainDataset
        process = _Process(loader.worker_init_fn, loader.collate_fn, loader.batch_size is not None)
        twin = tud.DataLoader(
            tud.ChainDataset([shard]) if chained else shard,
            loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=process.collate,
            worker_init_fn=process.start,
            **process_options(loader, seed),
        )
        self._apart = randomness.Apart(seed)
        with self._apart:
            self._deliveries = iter(twin)
        self._cleanup.callback(shut_down, self._deliveries)

    def next(self) -> tuple[Any, int] | None:
        """A batch and its number of samples. None at the end."""
        with self._apart:
            for delivery in self._deliveries:
                if not self._is_a_repeat(delivery):
                    return delivery.batch, delivery.samples
        return None

    def close(self) -> None:
        self._cleanup.close()

    def _is_a_repeat(self, delivery: _Delivery) -> bool:
        """Each loader process gives all of a stream that does not split itself among them.

        One that never asks where it is may still be split, by `worker_init_fn` or by a queue. So
        it counts as repeated only if it begins alike, or if chance alone explains that it does not.
        """
        if delivery.process not in self._repeats:
            head = fingerprints.of_batch(delivery.batch)
            self._head = self._head if delivery.process else head
            if self._has_init:
                alike = bool(head) and head == self._head
            else:
                alike = delivery.drew or head == self._head
            self._repeats[delivery.process] = delivery.process > 0 and alike and not delivery.asked
            if self._repeats[delivery.process] and head != self._head:
                warnings.warn(_GUESSED_REPEAT, stacklevel=1)
        return self._repeats[delivery.process]


@dataclass
class _Process:
    """What runs in a loader process, or with none in the worker's own."""

    init: Callable[[int], None] | None
    collate_fn: Callable[[Any], Any]
    batched: bool
    number: int = 0
    asked: bool = False
    random_state: int | None = None  # At the start. It is kept only until the first batch.

    def start(self, number: int) -> None:
        info = tud.get_worker_info()
        assert info is not None
        self.number, self.asked = number, isinstance(info.dataset, tud.IterDataPipe)

        def watch(info: object, name: str) -> Any:
            self.asked |= name in ("id", "num_workers")
            return object.__getattribute__(info, name)

        watched = type("WorkerInfo", (type(info),), {"__slots__": (), "__getattribute__": watch})
        object.__setattr__(info, "__class__", watched)
        if self.init:
            self.init(number)
        self.random_state = _random_state()

    def collate(self, samples: Any) -> _Delivery:
        batch = self.collate_fn(samples)
        count = len(samples) if self.batched else fingerprints.length_of(batch)
        before, self.random_state = self.random_state, None
        drew = before is not None and before != _random_state()
        return _Delivery(batch, count, self.number, self.asked, drew)


def _random_state() -> int:
    return _trees.digest(randomness.export(torch.device("cpu")))
