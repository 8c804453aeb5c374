"""How long after their deadlines frames leave."""

from bisect import bisect_left

BOUNDS = (0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.05)


class Lateness:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += max(0.0, seconds)
