"""The training script of `chaos.py`. Its weights record who trained on which sample.

It sleeps in each step until the file `faults-over` appears, so that the run outlasts the faults.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

import paceline

WORKERS, SAMPLES, STEP_S = 3, 2000, 0.03

epochs = int(sys.argv[1])
# One cell for each (rank, first time or again, epoch, sample). Training can only raise a cell.
model = torch.nn.ParameterDict({"cells": torch.zeros(WORKERS, 2, epochs, SAMPLES)})
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
faults_over = False

with paceline.Run(model, optimizer, range(SAMPLES), batch_size=1, epochs=epochs) as run:
    batch_times = os.open(f"batch-times-{run.rank}", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    for epoch in run.epochs():
        for (sample,) in epoch:
            own = model["cells"].data[run.rank, :, epoch.index, sample]
            own[int(own[0] > 0)] += 1
            optimizer.step()
            if not (faults_over := faults_over or Path("faults-over").exists()):
                os.write(batch_times, f"{time.time()}\n".encode())
                time.sleep(STEP_S)

if run.is_primary:
    times = (model["cells"] > 0).sum(dim=(0, 1))
    counts = {"samples": times.numel(), "lost": (times == 0).sum(), "repeated": (times > 1).sum()}
    Path("counts.json").write_text(json.dumps({key: int(value) for key, value in counts.items()}))
