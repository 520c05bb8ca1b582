"""The order of the data, and the global random streams of torch, numpy and Python."""

import random
from typing import Any, Literal, get_args

import numpy as np
import numpy.typing as npt
import torch

Purpose = Literal["script", "loading", "validating", "sampler", "shard"]

_HOST = torch.device("cpu")


def permutation(samples: int, seed: int, lap: int) -> npt.NDArray[np.int64]:
    """Workers and checkpoints name samples by their position in this order, so it can never
    change. numpy promises that for `RandomState` alone."""
    state = np.random.RandomState([seed % 2**32, seed // 2**32, lap])
    return state.permutation(samples)


def seed_for(purpose: Purpose, seed: int, first: int, second: int = 0) -> int:
    """Resumes depend on the seeds for samplers and shards, so new purposes go last."""
    parts = seed, first, second, get_args(Purpose).index(purpose)
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0]) // 2


def reseed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def export(device: torch.device) -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def load(exported: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(exported["torch"])
    if device.type == "cuda" and exported["cuda"] is not None:
        torch.cuda.set_rng_state(exported["cuda"], device)
    np.random.set_state(exported["numpy"])
    random.setstate(exported["python"])


class Apart:
    """Inside it, the host's global streams follow `seed`, and go on from where they last were
    inside it. The script's own are left as they were."""

    def __init__(self, seed: int) -> None:
        self._other: dict[str, Any] = {
            "torch": torch.Generator().manual_seed(seed).get_state(),
            "numpy": np.random.RandomState(seed % 2**32).get_state(),
            "python": random.Random(seed).getstate(),
        }

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        other, self._other = self._other, export(_HOST)
        load(other, _HOST)
