"""A worker of monitoring.py: the demo's transformer, which accounts for its own CPU time."""

import json
import sys
import threading
import time

import psutil
import torch

import paceline
from paceline._demo import BATCH_SIZE, CONTEXT, Transformer, loss_on

WARM_UP_S = 5


def telemetry_cpu_s():
    (ours,) = (t.native_id for t in threading.enumerate() if t.name == "paceline-telemetry")
    return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id == ours)


def batches(run):
    for epoch in run.epochs():
        yield from epoch


torch.manual_seed(0)
model = Transformer(100)
optimizer = torch.optim.AdamW(model.parameters())
passages = torch.randint(100, (20_000, CONTEXT + 1))

with paceline.Run(model, optimizer, passages, batch_size=BATCH_SIZE, epochs=1000) as run:
    run.watch(model, passages[:2, :-1])
    began, before, logging_s, reported = time.monotonic(), None, 0.0, False
    for batch in batches(run):
        loss = loss_on(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        logged_at = time.thread_time()
        run.log(loss=loss)
        logging_s += time.thread_time() - logged_at

        age_s = time.monotonic() - began - WARM_UP_S
        if age_s > 0 and before is None:
            before, logging_s = (time.process_time(), telemetry_cpu_s()), 0.0
            print("measuring")
        if age_s > float(sys.argv[1]) and not reported:
            total_s, monitoring_s = time.process_time() - before[0], telemetry_cpu_s() - before[1]
            print(json.dumps({"total_s": total_s, "monitoring_s": monitoring_s + logging_s}))
            reported = True
        if age_s > float(sys.argv[1]) + WARM_UP_S:
            run.stop()
