"""Every metric. Label values come from the configuration or a fixed set, never from a request."""

import math
import os
from collections.abc import Iterator
from functools import partial

import prometheus_client
from prometheus_client import REGISTRY, CollectorRegistry, Gauge, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from proxy.telemetry.local import LocalCounter, LocalGauge, LocalHistogram

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_SHARED = "PROMETHEUS_MULTIPROC_DIR"
"""Set where several processes keep their figures in files."""
Counter = prometheus_client.Counter if _SHARED in os.environ else LocalCounter
Histogram = prometheus_client.Histogram if _SHARED in os.environ else LocalHistogram
Level = partial(Gauge, multiprocess_mode="livesum") if _SHARED in os.environ else LocalGauge

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_SECONDS = (0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_MODEL = ["gen_ai_request_model"]
GONE = math.inf
"""Marks a gauge's series as ended, since the files that processes share cannot drop one."""

REQUESTS = Counter("proxy_requests", "HTTP requests, by outcome", ["route", "status"])
MODEL_REQUESTS = Counter(
    "proxy_model_requests", "HTTP requests that named a model", ["model", "route", "status"]
)
REQUEST_DURATION = Histogram(
    "gen_ai_server_request_duration_seconds", "Time to the last token", _MODEL, buckets=_SECONDS
)
TIME_TO_FIRST_TOKEN = Histogram(
    "gen_ai_server_time_to_first_token_seconds", "Time to first output", _MODEL, buckets=_SECONDS
)
TIME_PER_TOKEN = Histogram(
    "gen_ai_server_time_per_output_token_seconds",
    "Mean time between the tokens of a round",
    _MODEL,
    buckets=_TOKEN_SECONDS,
)
TOKENS = Counter("proxy_tokens", "Tokens: input, cached, output and reasoning", ["model", "kind"])
CALLER_TOKENS = Counter(
    "proxy_caller_tokens", "The tokens of named callers", ["caller", "model", "kind"]
)
CALLER_REFUSALS = Counter(
    "proxy_caller_refusals", "Requests past a named caller's limit", ["caller", "limit"]
)
STAGE_DURATION = Histogram(
    "proxy_stage_duration_seconds",
    "Time a stage held a request on its way down",
    ["stage"],
    buckets=(0.0001, 0.0005, *_SECONDS),
)
PARSE_FAILURES = Counter(
    "proxy_parse_failures", "Output that began as a call and could not be read", ["format"]
)
PARSE_RECOVERIES = Counter(
    "proxy_parse_recoveries", "Output that was read despite its drift", ["format", "recovery"]
)
VALIDATION_FAILURES = Counter(
    "proxy_validation_failures", "Calls and answers that broke their schema", ["model", "kind"]
)
CACHE_LOOKUPS = Counter("proxy_cache_lookups", "Lookups in the proxy's caches", ["cache", "result"])
MCP_TOOL_CALLS = Counter("proxy_mcp_tool_calls", "MCP tool calls", ["server", "tool", "outcome"])
MCP_TOOL_DURATION = Histogram(
    "proxy_mcp_tool_duration_seconds", "Time an MCP tool ran", ["server"], buckets=_SECONDS
)
MCP_SERVER_UP = Gauge(
    "proxy_mcp_server_up", "1 while connected", ["server"], multiprocess_mode="livemin"
)
QUEUED = Gauge(
    "proxy_queued_requests", "Requests awaiting admission", ["model"], multiprocess_mode="livesum"
)
BODIES_WAITING = Gauge(
    "proxy_waiting_bodies", "Requests awaiting memory for their bodies", multiprocess_mode="livesum"
)
WEBSOCKETS = Gauge("proxy_open_websockets", "Open WebSockets", multiprocess_mode="livesum")
QUEUE_WAIT = Histogram(
    "proxy_queue_wait_seconds", "Waits of the rounds that queued", ["model"], buckets=_SECONDS[1:]
)
WORKER_HEALTHY = Gauge(
    "proxy_worker_healthy", "1 while in rotation", ["model", "worker"], multiprocess_mode="livemin"
)
WORKER_ACTIVE = Level("proxy_worker_active_requests", "Generations under way", ["model", "worker"])
REUSED_TOKENS = Counter(
    "proxy_prompt_reused_tokens", "Prompt tokens that an earlier round saw or wrote", ["model"]
)
PROMPT_MISSES = Counter(
    "proxy_prompt_misses", "Prompts that did not extend their last reply", ["model", "cause"]
)
CONTINUATIONS = Counter(
    "proxy_continuations", "Rounds that went on in a new lease", ["model", "cause"]
)
WORKER_RETRIES = Counter("proxy_worker_retries", "Rounds sent to another worker", ["model"])
RELOADS = Counter("proxy_reloads", "Reloads of the configuration", ["outcome"])
CONFIG_APPLIED = Gauge(
    "proxy_config_applied", "0 while the last reload stands refused", multiprocess_mode="livemin"
)
RESTART_NEEDED = Gauge(
    "proxy_config_restart_needed", "Changed keys that await a restart", multiprocess_mode="livemax"
)
CONFIG_APPLIED.set(1)


class _Combined(MultiProcessCollector):
    def collect(self) -> Iterator[Metric]:
        for family in super().collect():  # type: ignore[no-untyped-call]
            family.samples = [sample for sample in family.samples if sample.value != GONE]
            yield family


def registry() -> CollectorRegistry:
    """The metrics of the whole server, summed over its processes if it has several."""
    if _SHARED not in os.environ:
        return REGISTRY
    combined = CollectorRegistry()
    _Combined(combined)  # type: ignore[no-untyped-call]
    return combined
