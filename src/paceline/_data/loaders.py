"""For the loaders that stand in for the script's own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader


def prefetch_of(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


def process_options(loader: DataLoader[Any], seed: int) -> dict[str, Any]:
    """The arguments that give a twin of `loader` the same kind of loader processes."""
    return {
        "num_workers": loader.num_workers,
        "prefetch_factor": loader.prefetch_factor,
        "timeout": loader.timeout,
        "multiprocessing_context": loader.multiprocessing_context,
        "generator": torch.Generator().manual_seed(seed),
    }


def shut_down(pipeline: Iterator[Any] | None) -> None:
    """Dropping the iterator would do, but a traceback may hold on to it."""
    if end_processes := getattr(pipeline, "_shutdown_workers", None):
        end_processes()
