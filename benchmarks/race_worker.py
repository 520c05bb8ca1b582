"""One process of one contestant in `race.py`. It leaves its measurements in OUT/<rank>.json."""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from fashion_mnist import build_model, load, score

BATCH_SIZE = 64
UNSYNCED_S = 5.0


class Trainer:
    def __init__(self, model: nn.Module, total_steps: int) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, total_steps)

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(self.model(images), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


class Handicap:
    """Simulates a slower device with real work: it loads and trains a second model for nothing.

    So it keeps its core busy, and suffers the machine's noise as the real steps do.
    """

    def __init__(self, data: TensorDataset, slowdown: float) -> None:
        self._extra_steps = slowdown - 1
        self._owed = 0.0
        self._trainer = Trainer(build_model(), 10**9)
        loader = DataLoader(data, BATCH_SIZE, shuffle=True)
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def pay(self) -> None:
        self._owed += self._extra_steps
        while self._owed >= 1:
            self._owed -= 1
            self._trainer.step(*next(self._batches))
            self._trainer.scheduler.step()


def plain_epoch(
    trainer: Trainer, batches: Iterable[list[Tensor]], handicap: Handicap | None
) -> int:
    samples = 0
    for images, labels in batches:
        if handicap:
            handicap.pay()
        trainer.step(images, labels)
        trainer.scheduler.step()
        samples += len(labels)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("contestant", choices=["alone", "unsynced", "ddp", "paceline"])
    parser.add_argument("out", type=Path)
    for name, kind in (("data", Path), ("seed", int), ("epochs", int), ("slowdown", float)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--rank", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    model, data, rank = build_model(), load(args.data, "train"), args.rank
    handicap = Handicap(data, args.slowdown)
    sampler = (
        DistributedSampler(data, 2, rank, seed=args.seed) if args.contestant == "ddp" else None
    )
    loader = DataLoader(data, BATCH_SIZE, shuffle=sampler is None, sampler=sampler)
    trainer = Trainer(model, args.epochs * len(loader))
    samples = args.epochs * len(data)

    if args.contestant in ("unsynced", "ddp"):
        store = (args.out / "store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        if args.contestant == "ddp":
            # Buffers are not broadcast before each step: that is DDP's faster setting.
            trainer.model = nn.parallel.DistributedDataParallel(
                model, forward_sync_buffers=False, gradient_as_bucket_view=True
            )
        dist.barrier()

    began = time.perf_counter()
    if args.contestant == "paceline":
        with paceline.Run(
            model, trainer.optimizer, loader, epochs=args.epochs, scheduler=trainer.scheduler
        ) as run:
            began, rank = time.perf_counter(), run.rank
            for epoch in run.epochs():
                for batch in epoch:
                    if rank:
                        handicap.pay()
                    run.log(loss=trainer.step(*batch))
    elif args.contestant == "unsynced":
        endless = itertools.chain.from_iterable(itertools.repeat(loader))
        timed = itertools.takewhile(lambda _: time.perf_counter() < began + UNSYNCED_S, endless)
        samples = plain_epoch(trainer, timed, handicap if rank else None)
    else:
        for index in range(args.epochs):
            if sampler:
                sampler.set_epoch(index)
            plain_epoch(trainer, loader, handicap if rank else None)
    speed = samples / (time.perf_counter() - began)

    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    with torch.no_grad():
        quality = score(model.eval(), list(load(args.data, "t10k").tensors))
    result = {"speed": speed, **{name: float(value) for name, value in quality.items()}}
    (args.out / f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
