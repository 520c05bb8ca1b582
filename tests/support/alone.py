"""Trains with a `Run` in the test's own process, for behaviour that needs only one worker."""

import torch

import paceline


def batches_by_epoch(data, each_batch=lambda run, epoch: None, **options):
    """Train on `data`, and return each epoch's batches as lists, and the run."""
    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    with paceline.Run(model, optimizer, data, **options) as run:
        for epoch in run.epochs():
            seen.append([])
            for batch in epoch:
                seen[-1].append(batch.tolist())
                optimizer.step()
                run.log(item=batch.double().mean())
                each_batch(run, epoch)
    return seen, run


def flat(lists):
    return [item for each in lists for item in each]
