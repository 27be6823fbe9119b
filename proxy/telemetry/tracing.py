"""The spans that other layers open, and the context that they pass on.

Until an exporter is set up no span is made, but a caller's `traceparent` still travels on. Baggage
is never read, so a caller's cannot reach an MCP server. The GenAI attribute names are our own
strings because their convention is unstable.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.core.items import Call
from proxy.telemetry.account import account

MAX_CONTENT = 64 * 1024

_propagator = TraceContextTextMapPropagator()


tracer: trace.Tracer | None = None
"""Set, with `capture_content`, once traces are exported."""
capture_content = False


def caller_context(headers: Mapping[str, str]) -> context.Context | None:
    return _propagator.extract(headers) if "traceparent" in headers else None


def trace_headers() -> dict[str, str]:
    """The current trace context, for a worker."""
    headers: dict[str, str] = {}
    if current := context.get_current():
        _propagator.inject(headers, current)
    return headers


def note(name: str, **attributes: str | int | bool) -> None:
    """Add an event to the current span. Its attributes hold no user content."""
    trace.get_current_span().add_event(name, attributes)


def describe(name: str, value: str | float) -> None:
    """Set an attribute of the current span. It holds no user content."""
    if tracer:
        trace.get_current_span().set_attribute(name, value)


def mark_failed(span: trace.Span, error: str) -> None:
    """Only the kind of error is recorded: a message may quote what a user wrote."""
    span.set_attribute("error.type", error)
    span.set_status(trace.StatusCode.ERROR)


@contextmanager
def current(span: trace.Span, *, end: bool = False) -> Iterator[None]:
    """Make `span` the parent of what a block does, and mark it if the block raises."""
    with trace.use_span(span, end, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except BaseException as error:
            mark_failed(span, error_type(error))
            raise


def error_type(error: BaseException) -> str:
    return str(getattr(error, "code", type(error).__name__))


def record_result(span: trace.Span, result: str, error: str | None) -> None:
    """Note what a tool returned; `error` is a short, stable word such as `timeout`."""
    if capture_content:
        span.set_attribute("gen_ai.tool.call.result", result[:MAX_CONTENT])
    if error:
        mark_failed(span, error)


@contextmanager
def tool_span(server: str, call: Call) -> Iterator[trace.Span]:
    """Around each MCP call, whose time also goes on the request's account."""
    (clock := account().tools).start()
    try:
        with _tool_span(server, call) as span:
            yield span
    finally:
        clock.stop()


@contextmanager
def _tool_span(server: str, call: Call) -> Iterator[trace.Span]:
    if tracer is None:
        yield trace.INVALID_SPAN
        return
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "extension",
        "proxy.mcp.server": server,
    }
    if capture_content:
        attributes["gen_ai.tool.call.arguments"] = call.arguments[:MAX_CONTENT]
    span = tracer.start_span(f"execute_tool {call.name}", attributes=attributes)
    with current(span, end=True):
        yield span
