"""What one HTTP request leaves behind: the root of its trace, a count and a log line."""

import logging
import time
from collections.abc import Mapping
from typing import Any, Self

import structlog
from opentelemetry import context, trace

from proxy.core.errors import ProxyError
from proxy.core.events import Usage
from proxy.telemetry import logs, metrics, tracing

log = structlog.get_logger("proxy.api")


class Visit:
    def __init__(
        self, request_id: str, method: str, route: str, headers: Mapping[str, str]
    ) -> None:
        self._id = request_id
        self._route = route
        self._began = time.monotonic()
        self._context = tracing.caller_context(headers)
        self._span: trace.Span | None = None
        if tracer := tracing.tracer:
            attributes = {
                "http.request.method": method,
                "http.route": route,
                "proxy.request.id": request_id,
            }
            name = f"{method} {route}"
            self._span = tracer.start_span(name, self._context, trace.SpanKind.SERVER, attributes)
            self._context = trace.set_span_in_context(self._span, self._context)
        self.error: ProxyError | None = None
        self.model: str | None = None
        self.usages: list[Usage] = []

    def __enter__(self) -> Self:
        ids = {"request_id": self._id}
        span = trace.get_current_span(self._context) if self._context else None
        if span and (trace_id := span.get_span_context().trace_id):
            ids["trace_id"] = f"{trace_id:032x}"
        self._tokens = context.attach(self._context), logs.IDS.set(ids)
        return self

    def __exit__(self, *_: object) -> None:
        error = self.error
        status = error.status if error else 200
        metrics.REQUESTS.labels(self._route, status).inc()
        if span := self._span:
            span.set_attribute("http.response.status_code", status)
            if error and status >= 500:
                tracing.mark_failed(span, error.code)
            elif error:
                span.set_attribute("error.type", error.code)
            span.end()
        level = logging.WARNING if status >= 500 else logging.INFO
        if log.is_enabled_for(level):
            fields: dict[str, Any] = {"route": self._route, "status": status}
            if self.model is not None:
                usage = sum(self.usages, Usage())
                fields["model"] = self.model[:200]
                fields |= {"input_tokens": usage.prompt, "output_tokens": usage.completion}
            if error:
                fields["error"] = error.code
            log.log(level, "request", **fields, seconds=round(time.monotonic() - self._began, 4))
        context.detach(self._tokens[0])
        logs.IDS.reset(self._tokens[1])
