"""Tells whether two scripts' schedulers run the same course, step for step, at whatever rate."""

import contextlib
import functools
import json
import types
import zlib
from collections.abc import Iterator, Sequence

from torch.optim.lr_scheduler import LRScheduler

_RATES = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min")
_STEPS = sorted({round(1.1**power) for power in range(180)})  # Up to 25 million.


def shape_of(schedulers: Sequence[LRScheduler]) -> int:
    return zlib.crc32(json.dumps([list(_features(each)) for each in schedulers]).encode())


def _features(scheduler: LRScheduler) -> Iterator[str]:
    for name, value in sorted(vars(scheduler).items()):
        for item in value if isinstance(value, list | tuple | dict) else [value]:
            if isinstance(item, LRScheduler):
                yield from _features(item)
            elif isinstance(item, int | float) and name not in _RATES:
                yield f"{name}={item:.6g}"
    # No state shows the length of a `LambdaLR`. A callable object would have state to disturb.
    for function in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(function, types.FunctionType | functools.partial):
            with contextlib.suppress(Exception):  # It may fail past its end.
                for step in _STEPS:
                    yield f"{function(step):.4g}"
