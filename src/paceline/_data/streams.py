"""Turns a lease on a stream into batches.

A stream's positions are the batches that the script's loader would give. A worker reads a shard
from its beginning, and passes over the batches that are not its own. It keeps those that are not
yet committed, since any of them may be dealt to it later.
"""

import bisect
import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as tud

from paceline._data import fingerprints, randomness
from paceline._data.shards import Reading
from paceline._data.uploads import to_device
from paceline._protocol import spans
from paceline._protocol.errors import UsageError
from paceline._protocol.job import DataSpec, Fingerprint
from paceline._protocol.spans import STRIDE, Spans

MAX_SHARDS = 2**20
MAX_KEPT_BYTES = 2**30  # Past this the oldest batches go, and their shard may be read again.
_LEAST_BYTES = 2**14  # What a batch is taken to need, beside its tensors.

Shard = tud.IterableDataset[Any]


class _Kept(NamedTuple):
    batch: Any
    samples: int
    size_bytes: int


def shards_of(dataset: Shard, what: str) -> list[Shard]:
    shards, pending = [], [dataset]
    while pending:
        if type(part := pending.pop()) is tud.ChainDataset:
            part.datasets = list(itertools.islice(part.datasets, MAX_SHARDS + 1))
            pending += reversed(part.datasets)  # type: ignore[arg-type]
        elif isinstance(part, tud.IterableDataset):
            shards.append(part)
        else:
            raise UsageError(
                f"a shard of {what} is a {type(part).__name__}, not an IterableDataset"
            )
        if len(shards) + len(pending) > MAX_SHARDS:
            raise UsageError(f"{what} has more than the limit of {MAX_SHARDS:,} shards")
    if not shards:
        raise UsageError(f"{what} is empty: its ChainDataset has no shard")
    return shards


def describe_stream(loader: tud.DataLoader[Any], shards: Sequence[Shard]) -> DataSpec:
    batches, size = 0, loader.batch_size or 1
    with contextlib.suppress(TypeError, NotImplementedError):
        lengths = [len(shard) for shard in shards]  # type: ignore[arg-type]
        batches = sum(n // size if loader.drop_last else -(-n // size) for n in lengths)
    # All of these decide which samples a position holds.
    source = (
        f"{f'{len(shards):,} shards' if len(shards) > 1 else 'a stream'} read with "
        f"batch_size={loader.batch_size}, drop_last={loader.drop_last} and "
        f"num_workers={loader.num_workers}"
    )
    return DataSpec(
        samples=batches, batch_size=1, source=source, shards=len(shards), stream=True, unit="batch"
    )


class StreamFeed:
    """It is used as an `IndexedFeed` is."""

    def __init__(
        self,
        loader: tud.DataLoader[Any],
        shards: Sequence[Shard],
        device: torch.device,
        on_skip: Callable[[], None],
    ) -> None:
        self._loader = loader
        self._shards = shards
        self._device = device
        self._on_skip = on_skip
        self._reading: Reading | None = None
        self._has_given: set[int] = set()  # Shards, in any lap.
        self._cursor = 0  # The position that the reading gives next.
        self.begin(None, 0, 0)

    def begin(self, data_pass: int | None, seed: int, own_seed: int) -> None:
        self.close()
        self._data_pass = data_pass
        self._seeds = seed, 0 if data_pass is None else data_pass + 1
        self._ends: dict[int, int] = {}  # By shard: its first position that holds nothing.
        self._heads: dict[int, Fingerprint] = {}
        self._served: int | None = None
        self.plan(())

    def plan(self, lease: Spans, settled: Spans = ()) -> None:
        """`settled` is what has been committed, and so will not be asked for again."""
        self._settled = settled
        self._upcoming: Iterator[int] = (at for span in lease for at in range(*span))
        self._due = next(self._upcoming, None)
        for position in [at for at in self._kept if self._is_settled(at)]:
            self._forget(position)

    def has_more(self) -> bool:
        return self._due is not None and self._reach(self._due)

    def next(self) -> tuple[Any, int, int]:
        assert self._due is not None
        kept = self._kept[self._due]
        if self._is_settled(self._due):
            self._forget(self._due)
        self._served, self._due = self._due, next(self._upcoming, None)
        batch = _copy(kept.batch)[0]  # The script may change it in place.
        if self._device.type != "cpu":
            batch = to_device(batch, self._device, self._loader.pin_memory)
        return batch, 1, kept.samples

    def findings(self) -> tuple[Spans, dict[int, Fingerprint]]:
        # Looking one ahead finds an end with the last batch, and spares an epoch with none.
        if self._reading and self._served == self._cursor - 1:
            self._reach(self._cursor)
        heads, self._heads = self._heads, {}
        beyond = ((end, (shard + 1) * STRIDE) for shard, end in self._ends.items())
        return tuple(span for span in beyond if spans.without([span], self._settled)), heads

    def rest(self) -> None:
        self.close()

    def close(self) -> None:
        self._stop_reading()
        self._kept: dict[int, _Kept] = {}
        self._kept_bytes = 0

    def _reach(self, position: int) -> bool:
        """Read until this position is at hand. False if its shard ends before it."""
        shard = position // STRIDE
        while position not in self._kept:
            if position >= self._ends.get(shard, position + 1):
                return False
            if self._reading is None or not shard * STRIDE <= self._cursor <= position:
                self._reading = self._start_reading(shard)
            self._read_one(self._reading, shard, wanted=self._cursor == position)
        return True

    def _read_one(self, reading: Reading, shard: int, *, wanted: bool) -> None:
        position, found = self._cursor, reading.next()
        if found is None:
            if position == shard * STRIDE and shard in self._has_given:
                warnings.warn("a stream is empty on being read again; is it used up?", stacklevel=1)
            self._ends[shard] = position
            self._stop_reading()
            return
        self._cursor += 1
        if position == shard * STRIDE:
            self._has_given.add(shard)
            self._heads[shard] = fingerprints.of_batch(found[0])
        if wanted or not self._is_settled(position):
            self._keep(position, *found)
        if not wanted:
            self._on_skip()

    def _keep(self, position: int, batch: Any, samples: int) -> None:
        """A copy, because a stream may reuse its memory, and because each tensor from a loader
        process holds a file descriptor."""
        if position in self._kept:
            return
        twin, size_bytes = _copy(batch)
        while self._kept and self._kept_bytes + size_bytes > MAX_KEPT_BYTES:
            self._forget(next(iter(self._kept)))
        self._kept[position] = _Kept(twin, samples, size_bytes)
        self._kept_bytes += size_bytes

    def _forget(self, position: int) -> None:
        self._kept_bytes -= self._kept.pop(position).size_bytes

    def _is_settled(self, position: int) -> bool:
        after = bisect.bisect_right(self._settled, position, key=lambda span: span[0])
        return after > 0 and position < self._settled[after - 1][1]

    def _start_reading(self, shard: int) -> Reading:
        self._stop_reading()
        set_epoch = getattr(self._shards[shard], "set_epoch", None)
        if self._data_pass is not None and callable(set_epoch):
            set_epoch(self._data_pass)
        self._cursor = shard * STRIDE
        seed = randomness.seed_for("shard", *self._seeds, shard)
        return Reading(self._loader, self._shards[shard], seed)

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.close()
        self._reading = None


def _copy(batch: Any) -> tuple[Any, int]:
    """A batch that shares nothing with this one if that can be had, and about its size."""
    # `deepcopy` would copy all the memory of which a tensor is a view.
    tensors = (leaf for leaf in fingerprints.leaves(batch) if isinstance(leaf, torch.Tensor))
    copies: dict[int, Any] = {id(tensor): tensor.clone() for tensor in tensors}
    try:
        twin = copy.deepcopy(batch, copies)
    except (TypeError, RuntimeError):
        return batch, _LEAST_BYTES
    arrays = (each for each in copies.values() if isinstance(each, torch.Tensor | np.ndarray))
    return twin, _LEAST_BYTES + sum(array.nbytes for array in arrays)
