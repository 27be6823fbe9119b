"""Queues spans for export, and holds the MCP SDK's own spans to the proxy's rules."""

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Status

from proxy.telemetry import tracing


class SpanQueue(BatchSpanProcessor):
    def on_end(self, span: ReadableSpan) -> None:
        scope = span.instrumentation_scope
        if scope and scope.name == "mcp-python-sdk":
            if span.parent is None:  # Each periodic listing would be a trace of its own.
                return
            if not tracing.capture_content:
                span = _without_words(span)
        super().on_end(span)


def _without_words(span: ReadableSpan) -> ReadableSpan:
    """The SDK records a server's error message, which may quote the call's arguments."""
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        span.attributes,
        kind=span.kind,
        status=Status(span.status.status_code),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
