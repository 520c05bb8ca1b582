"""What a worker has been asked to train, and how to tell that two workers were asked the same."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from paceline._protocol.settings import OF_DISPLAY, SETTINGS, Settings


class Data(Struct, frozen=True, kw_only=True):
    samples: int
    batch_size: int
    shuffle: bool = False
    drop_last: bool = False
    # Some values from the data, where they can be read without running the data set's code.
    probe: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        """Samples in one pass."""
        return self.samples - (self.samples % self.batch_size if self.drop_last else 0)

    @property
    def batches(self) -> int:
        return math.ceil(self.size / self.batch_size)


class Recipe(Struct, frozen=True, kw_only=True):
    """What a checkpoint must have in common with the script that resumes it."""

    data: Data
    accumulate: int = 1
    model: tuple[str, ...] = ()  # "name: dtype[shape]" for each tensor
    optimizers: tuple[str, ...] = ()
    schedulers: tuple[str, ...] = ()
    scheduler_interval: Literal["step", "epoch"] = "step"
    state: tuple[str, ...] = ()

    @property
    def grain(self) -> int:
        """Samples in one optimizer step."""
        return self.data.batch_size * self.accumulate


class Job(Struct, frozen=True, kw_only=True):
    """What all workers of a run must have in common."""

    recipe: Recipe
    epochs: int
    settings: Settings = Settings()
    seed: int | None = None  # As the script gave it. `Progress.seed` is the one in use.
    hyperparameters: tuple[str, ...] = ()
    scheduler_metric: str | None = None
    dir: str | None = None
    resume: bool = False


class Difference(Struct, frozen=True):
    topic: str
    ours: str
    theirs: str

    def explain(self, us: str, them: str) -> str:
        return f"{us} has {self.topic}: {self.ours}, where {them} has {self.theirs}"


def recipe_differences(ours: Recipe, theirs: Recipe) -> Iterator[Difference]:
    yield from _data_differences(ours.data, theirs.data)
    yield from list_differences("another model", ours.model, theirs.model)
    yield from list_differences("another optimizer", ours.optimizers, theirs.optimizers)
    yield from list_differences("another scheduler", ours.schedulers, theirs.schedulers)
    yield from list_differences("other state", ours.state, theirs.state)
    yield from _field_differences(ours, theirs, "accumulate", "scheduler_interval")


def job_differences(ours: Job, theirs: Job) -> Iterator[Difference]:
    yield from recipe_differences(ours.recipe, theirs.recipe)
    yield from list_differences("another optimizer", ours.hyperparameters, theirs.hyperparameters)
    yield from _field_differences(ours, theirs, "epochs", "seed", "scheduler_metric")
    shared = (name for name in SETTINGS if name not in OF_DISPLAY)
    yield from _field_differences(ours.settings, theirs.settings, *shared)


def folder_differences(ours: Job, theirs: Job) -> Iterator[Difference]:
    return _field_differences(ours, theirs, "dir", "resume")


def list_differences(
    topic: str, ours: tuple[str, ...], theirs: tuple[str, ...]
) -> Iterator[Difference]:
    for our, their in zip_longest(ours, theirs, fillvalue="none"):
        if our != their:
            yield Difference(topic, our, their)


def _field_differences(ours: object, theirs: object, *names: str) -> Iterator[Difference]:
    for name in names:
        our, their = getattr(ours, name), getattr(theirs, name)
        if our != their:
            yield Difference("other settings", f"{name}={our!r}", f"{name}={their!r}")


def _data_differences(ours: Data, theirs: Data) -> Iterator[Difference]:
    if ours.samples != theirs.samples:
        yield Difference("other data", f"{ours.samples:,} samples", f"{theirs.samples:,}")
    # Processors round differently, so data computed from one seed is close but not equal.
    for our, their in zip(ours.probe, theirs.probe, strict=False):
        if not math.isclose(our, their, rel_tol=1e-2, abs_tol=1e-3):
            topic = "other data (if it is generated or split at random, seed that)"
            yield Difference(topic, f"a value of {our:g}", f"{their:g}")
    yield from _field_differences(ours, theirs, "batch_size", "shuffle", "drop_last")
