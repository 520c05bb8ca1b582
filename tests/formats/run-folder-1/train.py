"""The script that made `run/`, with two workers. One was killed and restarted in the first epoch,
and Ctrl-C ended the run in the second. `run/report.html` is left out for its size."""

import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline

EPOCHS, SAMPLES = 3, 240


class Model(nn.Module):
    """Training on a sample raises its cell in `seen[0]`, and a second time in `seen[1]`."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(2, EPOCHS, SAMPLES))
        self.net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, samples, epoch=0):
        x = samples[:, None] / SAMPLES
        again = (self.seen[0, epoch, samples] > 0).long()
        return (self.net(x) - x).square().mean(), self.seen[again, epoch, samples].sum()


torch.manual_seed(0)
model, state = Model(), {"epochs_ended": 0}
optimizers = [torch.optim.Adam(model.net.parameters(), 0.01), torch.optim.SGD([model.seen], 1.0)]
loader = DataLoader(range(SAMPLES), 4, shuffle=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers[0], EPOCHS * len(loader))

with paceline.Run(
    model, optimizers, loader, epochs=EPOCHS, scheduler=scheduler, state={"counts": state}
) as run:
    run.watch(model, torch.arange(4))
    run.set_metadata({"data": "numbers"})
    for epoch in run.epochs():
        for samples in epoch:
            loss, seen = model(samples, epoch.index)
            model.zero_grad()
            (loss - seen).backward()
            for optimizer in optimizers:
                optimizer.step()
            run.log(loss=loss)
            time.sleep(float(os.environ.get("STEP_S", 0)))
        run.evaluate(lambda model, samples: {"val_loss": model(samples)[0]}, loader)
        state["epochs_ended"] += 1

if run.is_primary:
    lr = optimizers[0].param_groups[0]["lr"]
    torch.save({"seen": model.seen.data, "history": run.history, "lr": lr, **state}, "result.pt")
