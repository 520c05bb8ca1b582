"""Reads the machine, this process and its GPU. It never initialises CUDA."""

import contextlib
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml

from paceline._protocol.telemetry import Hardware, Resources

_MIN_CPU_SPAN_S = 0.05  # The kernel counts in hundredths of a second.

_T = TypeVar("_T")


class Sensors:
    """`gpu` gives the index of this process's GPU, as torch counts, or None while it has none."""

    def __init__(self, gpu: Callable[[], int | None]) -> None:
        self._gpu = gpu
        self._process = psutil.Process()
        self._cards: dict[int, _Card] = {}
        self._before = self._cpu_clocks()

    def hardware(self) -> Hardware:
        card = _attempt(self._card)
        return Hardware(
            cpu=_attempt(_cpu_name),
            cores=os.cpu_count(),
            ram_total=_attempt(lambda: psutil.virtual_memory().total),
            gpu=card.name if card else None,
            vram_total=card.total if card else None,
            driver=card.driver if card else None,
            system=f"{platform.system()} {platform.release()}",
            python=platform.python_version(),
            torch=_attempt(lambda: str(sys.modules["torch"].__version__)),
        )

    def read(self) -> Resources:
        cpu_pct = process_cpu_pct = None
        if (now := self._cpu_clocks()) and self._before:
            wall_s, own_s, busy_s, all_s = (a - b for a, b in zip(now, self._before, strict=True))
            if wall_s >= _MIN_CPU_SPAN_S and all_s > 0:
                cpu_pct = round(min(100.0, max(0.0, 100 * busy_s / all_s)), 1)
                process_cpu_pct = round(100 * own_s / wall_s, 1)
                self._before = now
        memory = _attempt(psutil.virtual_memory)
        card = _attempt(self._card)
        held = _attempt(card.held_bytes) if card else None
        return Resources(
            cpu_pct=cpu_pct,
            ram_used=memory.total - memory.available if memory else None,
            gpu_pct=_attempt(card.use_pct) if card else None,
            vram_alloc=held,
            vram_total=card.total if card else None,
            vram_spill=max(0, held - card.total) if card and held is not None else None,
            process_cpu_pct=process_cpu_pct,
            process_ram=_attempt(lambda: self._process.memory_info().rss),
        )

    def _card(self) -> "_Card | None":
        if (index := self._gpu()) is None or not sys.modules["torch"].cuda.is_initialized():
            return None
        if index not in self._cards:
            self._cards[index] = _Card(index)
        return self._cards[index]

    @staticmethod
    def _cpu_clocks() -> tuple[float, float, float, float] | None:
        """Not psutil's percentages, which would disturb those of a script that uses them too."""
        if (times := _attempt(psutil.cpu_times)) is None:
            return None
        spent = times._asdict()
        # Linux counts a guest's time as the user's as well.
        all_s = sum(s for name, s in spent.items() if not name.startswith("guest"))
        idle_s = spent["idle"] + spent.get("iowait", 0.0)
        return time.monotonic(), time.process_time(), all_s - idle_s, all_s


class _Card:
    def __init__(self, index: int) -> None:
        self._index = index
        self._cuda: Any = sys.modules["torch"].cuda
        properties = self._cuda.get_device_properties(index)
        self.name: str = properties.name
        self.total: int = properties.total_memory
        self.driver: str | None = None
        self._handle: object = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self.driver = str(pynvml.nvmlSystemGetDriverVersion())
            # By UUID, because NVML's indices take no notice of CUDA_VISIBLE_DEVICES.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")

    def held_bytes(self) -> int:
        stats = self._cuda.memory_stats_as_nested_dict(self._index)
        return int(stats["reserved_bytes"]["all"]["current"])

    def use_pct(self) -> float | None:
        if self._handle is None:
            return None
        return float(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)


def gpu_in_use() -> int | None:
    """For a loop that has not said: the GPU on which this process holds the most memory."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    held = {i: torch.cuda.memory_reserved(i) for i in range(torch.cuda.device_count())}
    return max(held, key=held.__getitem__) if any(held.values()) else None


def _cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _attempt(read: Callable[[], _T]) -> _T | None:
    """Containers and drivers refuse all sorts of readings, each with an error of its own."""
    try:
        return read()
    except Exception:
        return None
