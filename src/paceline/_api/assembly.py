"""Builds a worker's runtime from the arguments of `Run`."""

import math
import os
from collections.abc import Mapping
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline import _trees
from paceline._api import arguments
from paceline._data.source import DataSource
from paceline._device import HOST
from paceline._protocol.errors import UsageError
from paceline._protocol.job import Job, TrainingSpec
from paceline._protocol.messages import Describe
from paceline._protocol.progress import Progress
from paceline._protocol.settings import parse_settings
from paceline._protocol.sums import Rollup
from paceline._state import tensors
from paceline._state.custom import custom_code
from paceline._state.optimizers import Optimizers
from paceline._state.overlap import OverlapSnapshot
from paceline._state.replica import Replica
from paceline._state.schedule import Schedule
from paceline._state.store import CommittedStore
from paceline._worker.environment import find_environment
from paceline._worker.runtime import WorkerRuntime


def assemble(
    model: nn.Module,
    optimizer: object,
    data: object,
    *,
    epochs: int | None,
    max_steps: int | None,
    epoch_steps: int | None,
    batch_size: int | None,
    scheduler: object,
    scheduler_interval: Literal["step", "epoch"] | None,
    scheduler_metric: str | None,
    accumulate: int,
    seed: int | None,
    state: object,
    dir_: str | os.PathLike[str] | None,
    resume: bool | None,
    rollups: dict[str, Rollup],
    settings: Mapping[str, object],
) -> WorkerRuntime:
    arguments.check_model(model)
    arguments.check_folder(dir_, resume)
    environment = find_environment(model, settings)
    device, settings = environment.device, {**settings, **environment.flags}
    parsed, custom = parse_settings(settings), custom_code(settings)
    folder, resume = environment.folder(dir_, resume, parsed)
    if epochs is None and max_steps is None:
        raise UsageError("Run needs epochs= or max_steps=, to know when to end")
    epochs = arguments.optional_count("epochs", epochs)
    max_steps = arguments.optional_count("max_steps", max_steps)
    epoch_steps = arguments.optional_count("epoch_steps", epoch_steps)
    accumulate = arguments.count("accumulate", accumulate)
    seed = arguments.optional_count("seed", seed, least=0)
    source = DataSource(
        data, arguments.optional_count("batch_size", batch_size), "the training data"
    )
    described = source.data
    holders = arguments.check_state({} if state is None else state)
    optimizers = Optimizers(arguments.one_or_many("optimizer", optimizer, Optimizer), model)
    if not optimizers.all:
        raise UsageError("the list of optimizers is empty")
    schedulers = arguments.one_or_many("scheduler", scheduler or [], LRScheduler)
    steps_per_epoch = math.ceil(described.batches / accumulate)
    arguments.check_schedulers(
        schedulers, optimizers.all, scheduler_interval, scheduler_metric, epochs, steps_per_epoch
    )

    tensors.tensors_of(model)  # It names a lazy tensor, where `to` would only fail.
    for module in (model, *(each for each in holders.values() if isinstance(each, nn.Module))):
        tensors.move(module, device)
    if device != HOST:
        optimizers.follow_parameters()
    store = CommittedStore(
        model,
        device,
        optimizers.parameter_ids,
        momentum=parsed.outer != "average",
        outer=custom.outer,
    )
    effective_batch = described.batch_size * accumulate
    schedule = Schedule(
        schedulers,
        optimizers,
        by_epoch=scheduler_interval == "epoch",
        metric=scheduler_metric,
        effective_batch=effective_batch,
        pass_size=None if described.stream else described.size,
    )
    progress = Progress(
        seed=_default_seed(source) if seed is None else seed,
        effective_batch=effective_batch,
        size=described.size or None,
    )
    replica = Replica(
        model=model,
        store=store,
        optimizers=optimizers,
        schedule=schedule,
        state=holders,
        custom=custom,
        overlap=OverlapSnapshot(parsed.blend),
        progress=progress,
    )
    # What cannot be saved should be refused now, and not at the first checkpoint.
    for name, part in replica.export().items():
        _trees.flatten(part, name)

    spec = TrainingSpec(
        data=described,
        accumulate=accumulate,
        model=store.signature,
        optimizers=tuple(type(each).__name__ for each in optimizers.all),
        schedulers=tuple(type(each).__name__ for each in schedulers),
        scheduler_interval=scheduler_interval or "step",
        state=tuple(sorted(holders)),
    )
    job = Job(
        spec=spec,
        epochs=epochs,
        max_steps=max_steps,
        epoch_steps=epoch_steps,
        settings=parsed,
        seed=seed,
        hyperparameters=arguments.hyperparameters(optimizers.all) + custom.names,
        scheduler_metric=scheduler_metric,
        dir=folder,
        resume=resume,
    )
    runtime = WorkerRuntime(environment, job, replica, source, rollups)
    runtime.describe(Describe(metadata=_hyperparameters(job, replica, source)))
    return runtime


def _hyperparameters(job: Job, replica: Replica, source: DataSource) -> dict[str, str]:
    """The hyperparameters that `Run` can see for itself, for the dashboard."""
    spec, optimizers = job.spec, replica.optimizers.all
    found = {"optimizer": ", ".join(spec.optimizers), "scheduler": ", ".join(spec.schedulers)}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for key in ("lr", "momentum", "betas", "weight_decay"):
        # With a scheduler, `lr` is already that of the first step.
        values = (group.get(f"initial_{key}", group.get(key)) for group in groups)
        found[key] = ", ".join(dict.fromkeys(str(value) for value in values if value))[:200]
    found["outer optimizer"] = replica.custom.outer_name or ""
    found["batch_size"] = str(source.loader.batch_size or "")
    found["accumulate"] = str(spec.accumulate) if spec.accumulate > 1 else ""
    return {name: text for name, text in found.items() if text}


def _default_seed(source: DataSource) -> int:
    loader = source.loader
    generator = loader.generator or getattr(loader.sampler, "generator", None)
    return (generator.initial_seed() if generator else torch.initial_seed()) % 2**63
