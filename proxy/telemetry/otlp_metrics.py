"""Pushes the Prometheus metrics over OTLP.

They are recorded once, in prometheus_client, which costs a tenth of the OpenTelemetry SDK for each
observation and can sum over processes. This module only translates them.
"""

import os
import threading
import time
from collections import defaultdict
from itertools import pairwise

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


class MetricPusher:
    def __init__(self, exporter: otel.MetricExporter, resource: Resource) -> None:
        milliseconds = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") or "60000"
        if not milliseconds.isdecimal() or not int(milliseconds):
            raise ConfigError("OTEL_METRIC_EXPORT_INTERVAL must be a number of milliseconds")
        self._interval = int(milliseconds) / 1000
        self._exporter = exporter
        self._resource = resource
        self._began = time.time_ns()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="metrics", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._push()

    def _run(self) -> None:
        while not self._stopped.wait(self._interval):
            self._push()

    def _push(self) -> None:
        metrics = [
            self._translate(family)
            for family in registry().collect()
            if family.samples and family.name.startswith(("proxy_", "gen_ai_"))
        ]
        scope = otel.ScopeMetrics(InstrumentationScope("proxy"), metrics, "")
        self._exporter.export(otel.MetricsData([otel.ResourceMetrics(self._resource, [scope], "")]))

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
