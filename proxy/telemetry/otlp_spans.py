"""Queues spans for export, and holds the MCP SDK's own spans to the proxy's rules."""

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Status

from proxy.telemetry import tracing

_WORDLESS = ("context", "parent", "resource", "attributes", "kind", "start_time", "end_time")


class SpanQueue(BatchSpanProcessor):
    def on_end(self, span: ReadableSpan) -> None:
        scope = span.instrumentation_scope
        if scope and scope.name == "mcp-python-sdk":
            if span.parent is None:  # Each periodic listing would be a trace of its own.
                return
            if not tracing.capture_content:
                # The SDK records a server's error message, which may quote the call's arguments.
                kept = {name: getattr(span, name) for name in _WORDLESS}
                status = Status(span.status.status_code)
                span = ReadableSpan(span.name, status=status, instrumentation_scope=scope, **kept)
        super().on_end(span)
