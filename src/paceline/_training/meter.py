"""Adds up metrics without waiting for a GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline._protocol.errors import UsageError
from paceline._protocol.progress import Sums

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 200


class Meter:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._sums: dict[str, list[float]] = {}
        self._on_device: dict[str, Tensor] = {}  # Totals that are read only in `take`.

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            if name not in self._names:
                self._admit(name)
            number = 0.0
            if isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1:
                self._add_on_device(name, value, weight)
            else:
                number = _as_float(name, value)
            entry = self._sums.setdefault(name, [0.0, 0.0])
            entry[0] += number * weight
            entry[1] += weight

    def take(self) -> Sums:
        """Everything since the last call."""
        if self._on_device:
            totals = torch.stack(list(self._on_device.values())).tolist()
            for name, total in zip(self._on_device, totals, strict=True):
                self._sums[name][0] += total
        sums = {name: (total, weight) for name, (total, weight) in self._sums.items()}
        self._sums, self._on_device = {}, {}
        return sums

    def _add_on_device(self, name: str, value: Tensor, weight: float) -> None:
        if name not in self._on_device:
            self._on_device[name] = torch.zeros((), dtype=torch.float64, device=value.device)
        self._on_device[name].add_(value.detach().reshape(()), alpha=weight)

    def _admit(self, name: object) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise UsageError(
                f"a metric's name must be text of 1 to {MAX_NAME_LENGTH} characters, "
                f"not {name!r:.80}"
            )
        if len(self._names) >= MAX_NAMES:
            raise UsageError(f"{name!r} is one more than the limit of {MAX_NAMES:,} metric names")
        self._names.add(name)


def _as_float(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise UsageError(
            f"metric {name!r} is a {type(value).__name__}{shape}, but must be one number"
        ) from None
