"""How the values of a metric roll up over batches, workers and hosts."""

import math
from typing import Literal

from msgspec import Struct

Rollup = Literal["mean", "sum", "max", "min", "last"]
Metrics = dict[str, float]


class Sum(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Any number of values. It carries its rule, so whoever adds two needs to know nothing else."""

    value: float  # For a mean, the total of each value times its weight.
    weight: float
    rollup: Rollup = "mean"


Sums = dict[str, Sum]


def combine(rollup: Rollup, earlier: float, later: float) -> float:
    if rollup in ("mean", "sum"):
        return earlier + later
    if rollup == "last" or math.isnan(later):  # `max` and `min` would drop a NaN that comes second.
        return later
    return max(earlier, later) if rollup == "max" else min(earlier, later)


def add_sums(*parts: Sums) -> Sums:
    """The parts are in order of time."""
    sums: Sums = {}
    for part in parts:
        for name, new in part.items():
            old = sums.get(name)
            # The rules differ only if a script was changed and resumed in mid-epoch.
            if old is None or old.rollup != new.rollup:
                sums[name] = new
            else:
                value = combine(new.rollup, old.value, new.value)
                sums[name] = Sum(value, old.weight + new.weight, new.rollup)
    return sums


def rolled_up(sums: Sums) -> Metrics:
    return {
        name: each.value / each.weight if each.rollup == "mean" else each.value
        for name, each in sums.items()
        if each.weight
    }
