"""What one HTTP request leaves behind: the root of its trace, its counts and a log line."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import cache
from time import perf_counter
from typing import Any, Self

import structlog
from opentelemetry import context, trace

from proxy.core.errors import ProxyError
from proxy.core.events import Usage
from proxy.telemetry import logs, metrics, tracing
from proxy.telemetry.account import ACCOUNT, Account

log = structlog.get_logger("proxy.api")

_SANE_ID = re.compile(r"\w[\w.:/+=@-]{0,127}", re.ASCII)


class Visit(Account):
    """Enter it in a task of the request's own: it leaves its ids in the context."""

    caller: str | None = None
    """The caller's name, if it has one."""
    error: ProxyError | None = None
    model: str | None = None
    """As the client named it."""

    def __init__(self, own_id: str, method: str, route: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        given = headers.get("x-request-id")
        self.id = given if given and _SANE_ID.fullmatch(given) else own_id
        """For the log, the trace and the reply's header. It never names a record or a round."""
        self._own_id = own_id
        self._route = route
        self._context = tracing.caller_context(headers)
        self._span: trace.Span | None = None
        if tracer := tracing.tracer:
            attributes = {
                "http.request.method": method,
                "http.route": route,
                "proxy.request.id": self.id,
            }
            name = f"{method} {route}"
            self._span = tracer.start_span(name, self._context, trace.SpanKind.SERVER, attributes)
            self._context = trace.set_span_in_context(self._span, self._context)
        self.usages: list[Usage] = []

    def __enter__(self) -> Self:
        ids = {"request_id": self.id}
        if self._context:
            context.attach(self._context)
            if trace_id := trace.get_current_span().get_span_context().trace_id:
                ids["trace_id"] = f"{trace_id:032x}"
        logs.IDS.set(ids)
        ACCOUNT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        error = self.error
        status = error.status if error else 200
        for count in _counters(self._route, status, self.served):
            count()
        if span := self._span:
            span.set_attributes({f"proxy.{key}": value for key, value in self._facts().items()})
            span.set_attribute("http.response.status_code", status)
            if error and status >= 500:
                tracing.mark_failed(span, error.code)
            elif error:
                span.set_attribute("error.type", error.code)
            span.end()
        level = logging.WARNING if status >= 500 else logging.INFO
        if log.bind().is_enabled_for(level):  # The lazy logger is slow to pass an attribute on.
            fields: dict[str, Any] = {"route": self._route, "status": status}
            if error:
                fields["error"] = error.code
            seconds = round(perf_counter() - self.began, 4)
            log.log(level, "request", **fields, **self._facts(), seconds=seconds)

    def _facts(self) -> dict[str, Any]:
        """What the log line and the span share. What does not apply is left out."""
        facts: dict[str, Any] = {}
        if self.id is not self._own_id:
            facts["own_id"] = self._own_id
        if self.caller:
            facts["caller"] = self.caller
        if self.error and self.error.param:
            facts["param"] = self.error.param[:200]
        if (model := self.model or self.served) is not None:
            facts["model"] = model[:200]
            if self.served not in (None, model):
                facts["served_by"] = self.served
            usage = self.usages[0] if len(self.usages) == 1 else sum(self.usages, Usage())
            facts["input_tokens"], facts["output_tokens"] = usage.prompt, usage.completion
            facts["cached_tokens"], facts["reasoning_tokens"] = usage.cached, usage.reasoning
            facts["rounds"], facts["queue"] = self.rounds, round(self.queue.seconds, 3)
        if self.worker:
            facts["worker"] = self.worker
        if self.first_token is not None:
            facts["first_token"] = round(self.first_token, 4)
        if seconds := self.tools.seconds:
            facts["tools"] = round(seconds, 4)
        if self.failures:
            facts["worker_failures"], facts["failed_worker"] = self.failures, self.failed_worker
            facts["engine_error"] = self.engine_error
        return facts


@cache
def _counters(route: str, status: int, model: str | None) -> list[Callable[[], None]]:
    """Finding a series costs more than counting in it. The keys are as few as the series."""
    by_model = [metrics.MODEL_REQUESTS.labels(model, route, status).inc] if model else []
    return [metrics.REQUESTS.labels(route, status).inc, *by_model]
