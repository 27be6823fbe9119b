"""The tool-call extractor: call spans become tool calls.

A call that breaks its tool's schema is counted and traced, and still goes to the client as written,
which can then correct the model. With `repair`, the model first writes it again.
"""

from collections.abc import Awaitable
from dataclasses import replace

import structlog

from proxy import (
    Call,
    CallEnd,
    ConfigError,
    Context,
    Event,
    Finish,
    Next,
    Request,
    Span,
    Stream,
    Transform,
)
from proxy.config.middleware import ToolCallsSettings
from proxy.middleware.constraints import Constrainer, Constraints
from proxy.middleware.tool_calls.ask_again import AskAgain
from proxy.middleware.tool_calls.hold import Holder
from proxy.middleware.tool_calls.repair import Repair
from proxy.schema.validation import violation
from proxy.telemetry import metrics, tracing

log = structlog.get_logger(__name__)


class ToolCalls:
    Settings = ToolCallsSettings

    def __init__(self, settings: ToolCallsSettings, context: Context) -> None:
        self._attempts = settings.repair_attempts
        self._models = context.models
        self._grammars = None
        if settings.repair:
            if not (constraints := context.config.middleware.constraints).enabled:
                raise ConfigError("middleware.tool_calls.repair needs middleware.constraints")
            self._grammars = Constraints(constraints, context)

    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]:
        # Only a chat upstream makes calls when no tool is on offer.
        if request.tools or self._models[request.model].chat:
            return self._extract(request, call_next)
        return call_next(request)

    async def _extract(self, request: Request, call_next: Next) -> Stream:
        stream = await call_next(request)
        if self._grammars and request.tools and request.purpose == "generate":
            model = self._grammars.models[request.model]
            stream = self._repaired(request, stream, model, call_next)
        return stream.pipe(_Extractor(request))

    def _repaired(self, request: Request, stream: Stream, model: Constrainer, ask: Next) -> Stream:
        if request.sampling.logprobs is not None:
            # Those of a call's first tokens have gone out by the time that it is known to be one.
            stream.warnings.append("calls are not repaired when logprobs are asked for")
            return stream
        holder: Holder
        if stream.steering:
            holder = Repair(request, self._attempts, model, stream.steering)
        else:
            holder = AskAgain(request, self._attempts, model, ask)
            stream.warnings.append("with a chat upstream, only a reply's first call is repaired")
        return stream.wrap(holder.batches(stream))


class _Extractor(Transform):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._called = False
        self._unfinished = False

    def feed(self, events: list[Event]) -> list[Event]:
        out: list[Event] = []
        for event in events:
            if type(event) is Span and event.owner == "call":
                for each in event.events:
                    if type(each) is CallEnd:
                        self._note(each)
                out += event.events
            elif type(event) is Finish and event.reason == "stop" and self._called:
                out.append(replace(event, reason="length" if self._unfinished else "tool_calls"))
            else:
                out.append(event)
        return out

    def _note(self, end: CallEnd) -> None:
        self._called = True
        self._unfinished = end.ending == "cut"
        if not self._unfinished:
            self._validate(end.call)

    def _validate(self, call: Call) -> None:
        tool = next((tool for tool in self._request.tools if tool.name == call.name), None)
        if tool is not None and violation(tool.parameters, call.arguments) is None:
            return
        # The violation quotes the arguments, so it stays out of logs and traces.
        kind = "undeclared_tool" if tool is None else "arguments"
        metrics.VALIDATION_FAILURES.labels(self._request.model, kind).inc()
        tracing.note("invalid tool call", kind=kind, tool=call.name[:128])
        log.info("invalid tool call", kind=kind, tool=call.name[:128])
