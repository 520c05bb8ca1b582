"""Sends a tree of values from one worker to the others in its group."""

import json
from typing import Any

import torch

from paceline._exchange.interface import Exchange
from paceline._training import trees


def send(exchange: Exchange, index: int, value: object) -> None:
    node, tensors = trees.flatten(value)
    kinds = [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]
    header = bytearray(json.dumps([node, kinds]).encode())
    exchange.broadcast(torch.tensor([len(header)], device="cpu"), index)
    exchange.broadcast(torch.frombuffer(header, dtype=torch.uint8), index)
    for tensor in tensors:
        exchange.broadcast(trees.as_bytes(tensor), index)


def receive(exchange: Exchange, source: int, device: torch.device) -> dict[str, Any]:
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
        exchange.broadcast(trees.as_bytes(tensor), source)
    return trees.rebuild_parts(node, tensors, device)
