"""One reading of one shard, which gives the same batches on every worker."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils import data as tud

from paceline._training import randomness
from paceline._training.loaders import process_options, shut_down

_splits_itself = False  # In a loader process: the data set has asked which process it is in.


class Reading:
    """The global random streams are the shard's own while its code runs, so that a shuffle
    buffer which draws from them draws alike everywhere."""

    def __init__(
        self, loader: tud.DataLoader[Any], shard: tud.IterableDataset[Any], seed: int
    ) -> None:
        twin = tud.DataLoader(
            shard,
            loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=_Collate(loader.collate_fn, batched=loader.batch_size is not None),
            worker_init_fn=_Init(loader.worker_init_fn),
            **process_options(loader, seed),
        )
        self._apart = randomness.Apart(seed)
        with self._apart:
            self._batches = iter(twin)

    def next(self) -> tuple[Any, int] | None:
        """A batch and its number of samples. None at the end."""
        with self._apart:
            found: tuple[Any, int] | None = next(self._batches, None)
        return found

    def close(self) -> None:
        shut_down(self._batches)


@dataclasses.dataclass(frozen=True)
class _Init:
    init: Callable[[int], None] | None

    def __call__(self, process: int) -> None:
        global _splits_itself
        info = tud.get_worker_info()
        assert info is not None
        _splits_itself = isinstance(info.dataset, tud.IterDataPipe)  # torch splits those.
        watched = type("WorkerInfo", (type(info),), {"__slots__": (), "__getattribute__": _watch})
        object.__setattr__(info, "__class__", watched)
        if self.init:
            self.init(process)


def _watch(info: object, name: str) -> Any:
    global _splits_itself
    _splits_itself |= name in ("id", "num_workers", "dataset")
    return object.__getattribute__(info, name)


@dataclasses.dataclass(frozen=True)
class _Collate:
    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> tuple[Any, int]:
        # Each process would give every item of a stream that does not split itself among them.
        info = tud.get_worker_info()
        if info and not _splits_itself and object.__getattribute__(info, "id"):
            raise StopIteration
        return self.collate(samples), len(samples) if self.batched else 1
