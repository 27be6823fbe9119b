"""The spans that other layers open, and the context that they pass on."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.core.items import Call

_tracer = trace.get_tracer("proxy")
_propagator = TraceContextTextMapPropagator()


def trace_headers() -> dict[str, str]:
    """The current trace context, for a worker."""
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return headers


def note(name: str, **attributes: str | int | bool) -> None:
    """Add an event to the current span. Its attributes hold no user content."""
    trace.get_current_span().add_event(name, attributes)


class ToolSpan:
    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def record(self, result: str, error: str | None) -> None:
        """Note what the tool returned; `error` is a short, stable word such as `timeout`."""
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)


@contextmanager
def tool_span(server: str, call: Call) -> Iterator[ToolSpan]:
    with _tracer.start_as_current_span(f"execute_tool {call.name}") as span:
        yield ToolSpan(span)
