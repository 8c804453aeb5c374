"""Counts of durations, for a metric."""

from bisect import bisect_left
from itertools import accumulate


class Histogram:
    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self._bounds, seconds)] += 1
        self.total += seconds if seconds > 0 else 0.0

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self.counts), strict=True))
