"""Which device each local worker gets, and the environment that confines it there."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import pynvml

from paceline._protocol.errors import UsageError

MAX_WORKERS = 1024

_MASK = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Device:
    """The CPU or the one GPU on which a worker runs."""

    label: str
    gpu: str | None = None  # Its entry in CUDA_VISIBLE_DEVICES.
    max_batch: int | None = None

    @property
    def in_worker(self) -> str:
        return "cpu" if self.gpu is None else "cuda:0"

    def environment(self, base: Mapping[str, str], neighbours: int) -> dict[str, str]:
        """A worker's variables. `neighbours` counts all that share this machine's cores."""
        threads = max(1, _usable_cores() // neighbours)
        return {"OMP_NUM_THREADS": str(threads), **base, _MASK: self.gpu or ""}


def choose(workers: int | None, names: str | None, gpus: list[str]) -> list[Device]:
    """Read --workers or --devices, given the visible `gpus`."""
    if workers is not None and names is not None:
        raise UsageError("give --workers or --devices, not both")
    if names is not None:
        listed = names.split(",")
        _check_count("--devices lists", len(listed))
        return [_named(name.strip().lower(), gpus) for name in listed]
    if workers is None:
        workers = len(gpus) or 1
    _check_count("--workers asks for", workers)
    if not gpus:
        return [Device("cpu")] * workers
    if workers > len(gpus):
        raise UsageError(
            f"--workers is {workers}, but {_inventory(gpus)}; to add CPU workers or share a GPU, "
            "name each device, as in --devices cuda:0,cpu"
        )
    return [Device(f"cuda:{index}", gpus[index]) for index in range(workers)]


def resolve(host: str, asked: Literal["all"] | tuple[str, ...]) -> tuple[Device, ...]:
    """Read a cluster file's `devices` on their host. A `UsageError` goes on from the key's name."""
    gpus = visible_gpus(os.environ, installed_gpus())
    if asked == "all":
        return tuple(choose(None, None, gpus))
    for label in asked:
        if label != "cpu" and (index := int(label.removeprefix("cuda:"))) >= len(gpus):
            indices = ", ".join(map(str, range(len(gpus))))
            has = f"{len(gpus)} GPU{'s' * (len(gpus) > 1)} ({indices})" if gpus else "no GPU"
            raise UsageError(f"lists GPU {index}, but {host} has {has}")
    return tuple(choose(None, ",".join(asked), gpus))


def numbering() -> dict[str, str]:
    """Variables that make CUDA number GPUs as nvidia-smi does, unless the user has a mask."""
    return {} if _MASK in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def visible_gpus(environ: Mapping[str, str], installed: int) -> list[str]:
    """What cuda:0, cuda:1, ... stand for. As in CUDA, a mask ends at its first bad entry."""
    if _MASK not in environ:
        return [str(index) for index in range(installed)]
    gpus = []
    for entry in map(str.strip, environ[_MASK].split(",")):
        by_index = entry.isdecimal() and int(entry) < installed
        if not installed or not (by_index or entry.startswith(("GPU-", "MIG-"))):
            break
        gpus.append(entry)
    return gpus


def installed_gpus() -> int:
    """Count GPUs with the driver's management library, which makes no CUDA context."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0
    try:
        return int(pynvml.nvmlDeviceGetCount())
    finally:
        pynvml.nvmlShutdown()


def _named(name: str, gpus: list[str]) -> Device:
    if name == "cpu":
        return Device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d{1,6}))?", name)):
        raise UsageError(f"--devices lists {name!r}, but a device is cpu or cuda:N")
    index = int(match[1] or 0)
    if index >= len(gpus):
        raise UsageError(f"--devices lists {name}, but {_inventory(gpus)}")
    return Device(f"cuda:{index}", gpus[index])


def _inventory(gpus: list[str]) -> str:
    if not gpus:
        return "no GPU is visible here"
    names = ", ".join(f"cuda:{index}" for index in range(len(gpus)))
    return f"only {len(gpus)} GPU{'s are' if len(gpus) > 1 else ' is'} visible here ({names})"


def _check_count(what: str, count: int) -> None:
    if not 1 <= count <= MAX_WORKERS:
        raise UsageError(f"{what} {count} workers, but a host runs from 1 to {MAX_WORKERS}")


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
