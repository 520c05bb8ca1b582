"""Sends what a `Replica` exports from one worker to the others in its group.

Frozen tensors that every receiver already has stay behind. For a model that is mostly frozen, as
with LoRA, starting and joining then cost only what trains.
"""

import json
from typing import Any

import torch

from paceline import _trees
from paceline._exchange.interface import Exchange
from paceline._state.store import CommittedStore


def give(exchange: Exchange, index: int, parts: dict[str, Any], store: CommittedStore) -> None:
    digests = store.untrained_digests() if "weights" in parts else {}
    _send(exchange, index, {"digests": digests})
    for name in _held_by_all(exchange, dict.fromkeys(digests, False)):
        parts["weights"]["values"][name] = None
    _send(exchange, index, parts)


def take(exchange: Exchange, source: int, store: CommittedStore, *, model: bool) -> dict[str, Any]:
    """`model` says whether this worker is to keep the model, if one comes."""
    theirs = _receive(exchange, source, store.device)["digests"]
    ours = store.untrained_digests() if model else theirs
    held = _held_by_all(exchange, {name: ours.get(name) != theirs[name] for name in theirs})
    parts = _receive(exchange, source, store.device)
    if model:
        own = store.untrained_values()
        parts["weights"]["values"] |= {name: own[name] for name in held}
    return parts


def _held_by_all(exchange: Exchange, lacks: dict[str, bool]) -> list[str]:
    if not lacks:
        return []
    counts = torch.tensor(list(lacks.values()), dtype=torch.float32, device="cpu")
    exchange.all_reduce(counts)
    return [name for name, count in zip(lacks, counts.tolist(), strict=True) if not count]


def _send(exchange: Exchange, index: int, value: object) -> None:
    node, tensors = _trees.flatten(value)
    kinds = [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]
    header = bytearray(json.dumps([node, kinds]).encode())
    exchange.broadcast(torch.tensor([len(header)], device="cpu"), index)
    exchange.broadcast(torch.frombuffer(header, dtype=torch.uint8), index)
    for tensor in tensors:
        exchange.broadcast(_trees.as_bytes(tensor), index)


def _receive(exchange: Exchange, source: int, device: torch.device) -> dict[str, Any]:
    """The values arrive in new memory, so a transfer that fails has changed nothing."""
    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    exchange.broadcast(length, source)
    header = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    exchange.broadcast(header, source)
    node, kinds = json.loads(header.numpy().tobytes())
    tensors = [
        torch.empty(shape, dtype=getattr(torch, name), device="cpu") for name, shape in kinds
    ]
    for tensor in tensors:
        exchange.broadcast(_trees.as_bytes(tensor), source)
    return _trees.rebuild_parts(node, tensors, device)
