"""Counters, gauges and histograms for a server of one process.

A request makes some sixteen observations. prometheus_client takes one or two locks for each, and
walks a histogram's buckets, which would add over 5% to a short request's instructions. The GIL
makes each addition here one step.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

Series = TypeVar("Series")


class _Family(Collector, Generic[Series]):
    def __init__(self, name: str, text: str, labels: Sequence[str], new: Callable[[], Series]):
        self._name, self._text, self._labels, self._new = name, text, labels, new
        self._series: dict[tuple[str, ...], Series] = {}
        """`collect` runs in another thread, so it reads a copy."""
        REGISTRY.register(self)

    def labels(self, *values: object) -> Series:
        key = tuple(map(str, values))
        return self._series.get(key) or self._series.setdefault(key, self._new())

    def remove(self, *values: object) -> None:
        del self._series[tuple(map(str, values))]

    def clear(self) -> None:
        self._series.clear()


class Total:
    value = 0.0

    def inc(self, amount: float = 1) -> None:
        self.value += amount

    def dec(self) -> None:
        self.value -= 1


class LocalCounter(_Family[Total]):
    _kind: type[CounterMetricFamily | GaugeMetricFamily] = CounterMetricFamily

    def __init__(self, name: str, text: str, labels: Sequence[str]) -> None:
        super().__init__(name, text, labels, Total)

    def collect(self) -> Iterator[Metric]:
        family = self._kind(self._name, self._text, labels=self._labels)
        for values, total in self._series.copy().items():
            family.add_metric(values, total.value)
        yield family


class LocalGauge(LocalCounter):
    _kind = GaugeMetricFamily


class Buckets:
    __slots__ = ("_bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, amount: float) -> None:
        self.counts[bisect_left(self._bounds, amount)] += 1
        self.sum += amount


class LocalHistogram(_Family[Buckets]):
    def __init__(
        self, name: str, text: str, labels: Sequence[str], buckets: Sequence[float]
    ) -> None:
        self._bounds = [float(bound) for bound in buckets]
        super().__init__(name, text, labels, lambda: Buckets(self._bounds))

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for values, series in self._series.copy().items():
            totals = accumulate(series.counts.copy())
            family.add_metric(values, list(zip(bounds, totals, strict=True)), series.sum)
        yield family
