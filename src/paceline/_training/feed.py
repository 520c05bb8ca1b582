"""Turns a lease into batches on the device, through the script's own loader settings."""

import copy
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import DataLoader

from paceline._protocol.spans import Span


def batch_spans(spans: Iterable[Span], batch_size: int) -> Iterator[Span]:
    for start, end in spans:
        for at in range(start, end, batch_size):
            yield at, min(at + batch_size, end)


class Feed:
    """Call `begin` for each pass, then `plan` and `next` any number of times."""

    def __init__(self, loader: DataLoader[Any], batch_size: int, device: torch.device) -> None:
        self.prefetch = loader.num_workers * (loader.prefetch_factor or 0)
        self._loader = loader
        self._batch_size = batch_size
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._queue = _Queue()
        self._pipeline: Iterator[Any] | None = None
        self._seed = 0

    def begin(self, order: npt.NDArray[np.int64] | None, seed: int) -> None:
        """`order` maps positions to samples. `seed` is for loader processes that start anew."""
        self.plan(())
        self.rest()
        self._queue.order = order
        self._seed = seed

    @property
    def stays_warm(self) -> bool:
        """Whether its loader processes are there between passes."""
        return self._pipeline is not None and self._loader.persistent_workers

    def get_ahead(self, spans: Iterable[Span]) -> None:
        """After `begin`: have the loader processes start on these positions."""
        assert self._pipeline is not None
        self.plan(spans)
        # The loader asks for a new batch only as it gives up an old one.
        for _ in range(len(self._queue.in_flight)):
            self._queue.in_flight.popleft()
            self._throw_one_away(self._pipeline)

    def plan(self, spans: Iterable[Span]) -> None:
        """Serve these positions next. What was prefetched is kept as far as it agrees."""
        upcoming = batch_spans(spans, self._batch_size)
        in_flight, agrees = self._queue.in_flight, True
        for at, prefetched in enumerate(list(in_flight)):
            if prefetched and agrees and (due := next(upcoming, None)) != prefetched:
                upcoming = itertools.chain([due] if due else [], upcoming)
                agrees = False
            if not agrees:
                in_flight[at] = None
        self._queue.upcoming = upcoming

    def next(self) -> Any:
        batch = self._prefetched() if self.prefetch else self._fetch()
        return batch if self._on_cpu else to_device(batch, self._device)

    def rest(self) -> None:
        """End a pass. Loader processes end with it, unless they are persistent."""
        if not self._loader.persistent_workers:
            self.close()

    def close(self) -> None:
        # Dropping the iterator would do, but a traceback may hold on to it.
        if shut_down := getattr(self._pipeline, "_shutdown_workers", None):
            shut_down()
        self._pipeline = None
        self._queue.in_flight.clear()

    def _fetch(self) -> Any:
        dataset, indices = self._loader.dataset, self._queue.indices(next(self._queue.upcoming))
        if get_many := getattr(dataset, "__getitems__", None):
            return self._loader.collate_fn(get_many(indices))
        return self._loader.collate_fn([dataset[index] for index in indices])

    def _prefetched(self) -> Any:
        if self._pipeline is None:
            self._pipeline = iter(self._twin_loader())
        while self._queue.in_flight.popleft() is None:
            self._throw_one_away(self._pipeline)
        return next(self._pipeline)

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
            loader.dataset,
            batch_sampler=self._queue,
            collate_fn=_SkipFillers(loader.collate_fn),
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory and self._device.type == "cuda",
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator().manual_seed(self._seed),
        )


class _Queue:
    """A batch sampler that never ends, because a loader stops its processes when one does.

    The loader asks for indices ahead of time. When the lease has run out it gets an empty filler.
    """

    def __init__(self) -> None:
        self.order: npt.NDArray[np.int64] | None = None
        self.upcoming: Iterator[Span] = iter(())
        self.in_flight: deque[Span | None] = deque()  # None: its batch is to be thrown away.

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            span = next(self.upcoming, None)
            self.in_flight.append(span)
            yield self.indices(span) if span else []

    def indices(self, span: Span) -> list[int]:
        if self.order is None:
            return list(range(*span))
        indices: list[int] = self.order[span[0] : span[1]].tolist()
        return indices


@dataclasses.dataclass(frozen=True)
class _SkipFillers:
    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        return None if isinstance(samples, list) and not samples else self.collate(samples)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, on a side stream, the copy overlaps the steps that are still queued."""
    if device.type != "cuda" or not tensor.is_cpu or not tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    side, main = _side_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        moved = tensor.to(device, non_blocking=True)
    main.wait_stream(side)
    moved.record_stream(main)
    return moved


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor in a nested batch, and keep the containers' types."""
    if isinstance(batch, torch.Tensor):
        return _upload(batch, device)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = to_device(value, device)
        return moved
    if isinstance(batch, list | tuple):
        items = (to_device(item, device) for item in batch)
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, to_device(getattr(batch, field.name), device))
        return twin
    return batch
