"""A curve of any length in bounded memory, with its spikes kept."""

import math

from msgspec import Struct


class Bucket(Struct, array_like=True):
    """Consecutive points. The statistics are of the finite ones, and None if there are none."""

    x: float  # Of the last point.
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    finite: int = 0
    non_finite: int = 0

    def absorb(self, later: "Bucket") -> None:
        self.x = later.x
        self.non_finite += later.non_finite
        if later.mean is None or later.low is None or later.high is None:
            return
        self.finite += later.finite
        if self.mean is None or self.low is None or self.high is None:
            self.mean, self.low, self.high = later.mean, later.low, later.high
            return
        part = later.finite / self.finite
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        # In this form it cannot overflow.
        self.mean = min(max(self.mean * (1 - part) + later.mean * part, self.low), self.high)


class Series(Struct):
    """A curve's points in buckets. When it is full, neighbours merge, so widths stay even."""

    buckets: list[Bucket] = []
    stride: int = 1  # Points in a full bucket.
    rewrites: int = 0  # Between two of them, only the last bucket changes and new ones are added.

    def add(self, x: float, value: float, capacity: int) -> None:
        buckets = self.buckets
        point = (
            Bucket(x, value, value, value, 1) if math.isfinite(value) else Bucket(x, non_finite=1)
        )
        if buckets and buckets[-1].finite + buckets[-1].non_finite < self.stride:
            buckets[-1].absorb(point)
            return
        while len(self.buckets) >= capacity:
            self._halve()
        self.buckets.append(point)

    def cut(self, x: float) -> None:
        """Drop every bucket that has a point beyond `x`."""
        if self.buckets and self.buckets[-1].x > x:
            self.buckets = [bucket for bucket in self.buckets if bucket.x <= x]
            self.stride = self.stride if self.buckets else 1
            self.rewrites += 1

    def _halve(self) -> None:
        for first, second in zip(self.buckets[::2], self.buckets[1::2], strict=False):
            first.absorb(second)
        self.buckets = self.buckets[::2]
        self.stride *= 2
        self.rewrites += 1
