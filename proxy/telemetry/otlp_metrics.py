"""Pushes the Prometheus metrics over OTLP.

They are recorded once, in prometheus_client, which costs a tenth of the OpenTelemetry SDK for each
observation and can sum over processes. This module only translates them.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client import Metric

from proxy.core.errors import ConfigError
from proxy.telemetry.metrics import registry

_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE
_CONVENTIONAL = {
    "gen_ai_server_request_duration_seconds": "gen_ai.server.request.duration",
    "gen_ai_server_time_to_first_token_seconds": "gen_ai.server.time_to_first_token",
    "gen_ai_server_time_per_output_token_seconds": "gen_ai.server.time_per_output_token",
    "gen_ai_request_model": "gen_ai.request.model",
}


def start_metrics(exporter: otel.MetricExporter, resource: Resource) -> Callable[[], object]:
    """Push at intervals. Returns what stops that, with a last push."""
    interval = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") or "60000"
    if not interval.isdecimal() or not int(interval):
        raise ConfigError("OTEL_METRIC_EXPORT_INTERVAL must be a number of milliseconds")
    reader = otel.PeriodicExportingMetricReader(exporter, int(interval), metric_producers=[_Ours()])
    return MeterProvider([reader], resource, shutdown_on_exit=False).shutdown


class _Ours(otel.MetricProducer):
    _began = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> list[otel.ScopeMetrics]:
        metrics = [
            self._translate(family)
            for family in registry().collect()
            if family.samples and family.name.startswith(("proxy_", "gen_ai_"))
        ]
        return [otel.ScopeMetrics(InstrumentationScope("proxy"), metrics, "")]

    def _translate(self, family: Metric) -> otel.Metric:
        times = self._began, time.time_ns()
        data: otel.Histogram | otel.Sum | otel.Gauge
        if family.type == "histogram":
            data = otel.Histogram(_histogram_points(family, *times), _CUMULATIVE)
        else:
            points = [otel.NumberDataPoint(s.labels, *times, s.value) for s in family.samples]
            counter = family.type == "counter"
            data = otel.Sum(points, _CUMULATIVE, True) if counter else otel.Gauge(points)
        unit = "s" if family.name.endswith("_seconds") else ""
        name = _CONVENTIONAL.get(family.name, family.name)
        return otel.Metric(name, family.documentation, unit, data)


def _histogram_points(family: Metric, start: int, now: int) -> list[otel.HistogramDataPoint]:
    buckets = defaultdict(list)
    sums = {}
    for sample in family.samples:
        series = frozenset(
            (_CONVENTIONAL.get(k, k), v) for k, v in sample.labels.items() if k != "le"
        )
        if sample.name.endswith("_bucket"):
            buckets[series].append((float(sample.labels["le"]), int(sample.value)))
        elif sample.name.endswith("_sum"):
            sums[series] = sample.value
    points = []
    for series, pairs in buckets.items():
        bounds, totals = zip(*sorted(pairs), strict=True)
        counts = [above - below for below, above in pairwise((0, *totals))]
        # Prometheus keeps no minimum or maximum, and OTLP lets them be absent.
        point = totals[-1], sums[series], counts, bounds[:-1], None, None
        points.append(otel.HistogramDataPoint(dict(series), start, now, *point))
    return points
