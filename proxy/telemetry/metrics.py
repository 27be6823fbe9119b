"""Every metric. Label values come from the configuration or a fixed set, never from a request."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

PARSE_FAILURES = Counter(
    "proxy_parse_failures", "Output that began as a call and could not be read", ["format"]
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
WORKER_HEALTHY = Gauge(
    "proxy_worker_healthy", "1 while in rotation", ["model", "worker"], multiprocess_mode="livemin"
)
WORKER_ACTIVE = Gauge(
    "proxy_worker_active_requests",
    "Generations under way",
    ["model", "worker"],
    multiprocess_mode="livesum",
)
WORKER_RETRIES = Counter("proxy_worker_retries", "Rounds sent to another worker", ["model"])
