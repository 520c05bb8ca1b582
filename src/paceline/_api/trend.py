"""Which way a metric has been going."""

import itertools
import math
import statistics
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from paceline._protocol.errors import UsageError


@dataclass(frozen=True)
class Trend:
    """How a metric's last epochs went. With fewer than two, or one not finite, all are False."""

    __module__ = "paceline"

    slope: float | None  # For each epoch, by least squares. None below two epochs.
    improving: bool  # Over the window, that line gains more than the tolerance.
    stalled: bool  # No epoch in the window beat the best before it by the tolerance.
    converged: bool  # All epochs in the window lie within the tolerance of each other.


def trend_of(
    history: Iterable[Mapping[str, float]],
    name: str,
    window: int,
    tolerance: float,
    mode: Literal["min", "max"],
) -> Trend:
    """Fit the metric's last `window` epochs. `tolerance` is relative to the size of the values."""
    if mode not in ("min", "max"):
        raise UsageError(f"mode is {mode!r}, but must be 'min' or 'max', whichever is better")
    if not isinstance(window, int) or window < 2:
        raise UsageError(f"window is {window!r}, but must be a whole number of epochs from 2")
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise UsageError(f"tolerance is {tolerance!r}, but must be a number from 0")
    epochs = list(history)
    points = [(epoch, each[name]) for epoch, each in enumerate(epochs) if name in each]
    if not points:
        _warn_of_a_misspelling(name, epochs)
    recent = [value for _, value in points[-window:]]
    if len(recent) < 2 or not all(map(math.isfinite, recent)):
        return Trend(None, improving=False, stalled=False, converged=False)

    scale = max(map(abs, recent)) or 1.0  # Scaled, no sum can overflow.
    xs = [epoch for epoch, _ in points[-window:]]
    slope = statistics.linear_regression(xs, [value / scale for value in recent]).slope
    sign = -1 if mode == "min" else 1
    before = [sign * value for _, value in points[:-window] if math.isfinite(value)]
    return Trend(
        slope * scale,
        improving=sign * slope * (xs[-1] - xs[0]) > tolerance,
        stalled=bool(before) and max(sign * v for v in recent) <= max(before) + tolerance * scale,
        converged=len(recent) == window and max(recent) - min(recent) <= tolerance * scale,
    )


def _warn_of_a_misspelling(name: str, epochs: list[Mapping[str, float]]) -> None:
    """A wrong name would silently switch early stopping off, but the metric may be yet to come."""
    known = list(dict.fromkeys(itertools.chain.from_iterable(epochs)))
    if known:
        warnings.warn(
            f"no epoch so far has a metric {name!r}, so it has no trend; there are "
            f"{', '.join(map(repr, known[:10]))}",
            stacklevel=4,
        )
