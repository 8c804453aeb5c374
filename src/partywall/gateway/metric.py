"""Build single samples for the metrics page, which groups the samples of one name."""

from bisect import bisect_left
from itertools import accumulate

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Metric

Labels = dict[str, str]


def gauge(name: str, about: str, value: float, labels: Labels) -> Metric:
    (family := GaugeMetricFamily(name, about, labels=list(labels))).add_metric(list(labels.values()), value)
    return family


def counter(name: str, about: str, value: float, labels: Labels) -> Metric:
    (family := CounterMetricFamily(name, about, labels=list(labels))).add_metric(list(labels.values()), value)
    return family


class Durations:
    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self._bounds, seconds)] += 1
        self.total += seconds if seconds > 0 else 0.0

    def histogram(self, name: str, about: str, labels: Labels) -> Metric:
        buckets = list(zip([*map(str, self._bounds), "+Inf"], accumulate(self.counts), strict=True))
        family = HistogramMetricFamily(name, about, labels=list(labels))
        family.add_metric(list(labels.values()), buckets, self.total)
        return family
