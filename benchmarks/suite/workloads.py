"""The models and their data. Each is loaded once, before any worker is forked."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from paceline import _demo

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import fashion_mnist

DATA_VARIABLE = "FASHION_MNIST"


def _classify(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model, its optimizer and its data. The learning rate falls to zero along a cosine."""

    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Sequence[Tensor]], Tensor] = _classify
    optimizer: type[torch.optim.Optimizer]
    lr: float
    batch_size: int
    train: TensorDataset
    test: TensorDataset | None = None

    def shrunk(self, batches: int) -> "Workload":
        test = self.test and TensorDataset(*self.test[:200])
        train = TensorDataset(*self.train[: batches * self.batch_size])
        return replace(self, train=train, test=test)


@functools.cache
def cnn() -> Workload:
    folder = Path(os.environ.get(DATA_VARIABLE, fashion_mnist.DEBIAN_DATA))
    if not folder.is_dir():
        sys.exit(f"{folder} is missing; install dataset-fashion-mnist, or set {DATA_VARIABLE}")
    return Workload(
        build=fashion_mnist.build_model,
        optimizer=torch.optim.Adam,
        lr=1e-3,
        batch_size=64,
        train=fashion_mnist.load(folder, "train"),
        test=fashion_mnist.load(folder, "t10k"),
    )


def wide_cnn(units: int) -> Workload:
    def build() -> nn.Module:
        *features, hidden, relu, output = fashion_mnist.build_model()
        head = nn.Linear(hidden.in_features, units), relu, nn.Linear(units, output.out_features)
        return nn.Sequential(*features, *head)

    return replace(cnn(), build=build)


@functools.cache
def transformer() -> Workload:
    text = _demo.load_text()
    code_of = {character: code for code, character in enumerate(sorted(set(text)))}
    passages = torch.tensor([code_of[c] for c in text]).unfold(0, _demo.CONTEXT + 1, _demo.CONTEXT)
    held_out = torch.arange(len(passages)) % 20 == 0
    return Workload(
        build=lambda: _demo.Transformer(len(code_of)),
        loss=lambda model, batch: _demo.loss_on(model, batch[0]),
        optimizer=torch.optim.AdamW,
        lr=5e-3,
        batch_size=_demo.BATCH_SIZE,
        train=TensorDataset(passages[~held_out]),
        test=TensorDataset(passages[held_out]),
    )


def tiny(batches: int) -> Workload:
    """A linear model of 68 parameters, whose step costs next to nothing."""
    return _synthetic(lambda: nn.Linear(16, 4), features=16, batch_size=8, batches=batches)


def large(batches: int, width: int) -> Workload:
    """24 square layers: 25 million parameters, or 100 MB, at a width of 1,024."""

    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(24)))

    return _synthetic(build, features=width, batch_size=1, batches=batches)


def _synthetic(
    build: Callable[[], nn.Module], *, features: int, batch_size: int, batches: int
) -> Workload:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(batches * batch_size, features, generator=generator)
    train = TensorDataset(inputs, inputs[:, :4].argmax(1))
    return Workload(
        build=build, optimizer=torch.optim.SGD, lr=0.01, batch_size=batch_size, train=train
    )


# The two that learn, each with its number of epochs.
LEARNERS = {"CNN": (cnn, 2), "transformer": (transformer, 2)}
