"""Moves a batch to the device."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch


def to_device(batch: Any, device: torch.device, pin: bool = False) -> Any:
    """Move every tensor in a nested batch, and keep the containers' types."""
    if isinstance(batch, torch.Tensor):
        return _upload(batch, device, pin)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = to_device(value, device, pin)
        return moved
    if isinstance(batch, list | tuple):
        items = (to_device(item, device, pin) for item in batch)
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, to_device(getattr(batch, field.name), device, pin))
        return twin
    return batch


def _upload(tensor: torch.Tensor, device: torch.device, pin: bool) -> torch.Tensor:
    """From pinned memory, on a side stream, the copy overlaps the steps that are still queued."""
    if pin and tensor.is_cpu:
        tensor = tensor.pin_memory()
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
