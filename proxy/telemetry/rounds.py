"""The span of one round with a model, in the GenAI conventions. In the chain only when tracing."""

from collections.abc import Iterable
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
from opentelemetry import trace

from proxy.core.events import Event, Finish
from proxy.core.items import Call, Item, Result, Text, Thought, Turn, turns
from proxy.core.request import Json, Request
from proxy.core.stream import Middleware, Next, Stream, Transform
from proxy.core.written import Written
from proxy.telemetry import tracing
from proxy.telemetry.account import account

_PENALTIES = ("frequency_penalty", "presence_penalty")


def trace_rounds(provider: str) -> Middleware | None:
    return partial(_trace, tracing.tracer, provider) if tracing.tracer else None


async def _trace(tracer: trace.Tracer, provider: str, request: Request, call_next: Next) -> Stream:
    operation = "chat" if request.raw is None else "text_completion"
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": request.model,
        "gen_ai.request.stream": True,
        "gen_ai.response.model": request.model,
        "gen_ai.response.id": request.id,
    }
    for name in ("max_tokens", "temperature", "top_p", "top_k", "seed", *_PENALTIES):
        if (value := getattr(request.sampling, name)) is not None:
            attributes[f"gen_ai.request.{name}"] = value
    name = f"{operation} {request.model}"
    span = tracer.start_span(name, kind=trace.SpanKind.CLIENT, attributes=attributes)
    recorder, began = _Recorder(span, request), perf_counter()
    try:
        with tracing.current(span):
            stream = await call_next(request)
    except BaseException:
        recorder.end()
        raise
    span.set_attribute("gen_ai.response.time_to_first_chunk", perf_counter() - began)
    if recorder.captures:
        stream.pipe(Written(recorder.capture))
    return stream.pipe(recorder).on_close(recorder.close)


class _Recorder(Transform):
    def __init__(self, span: trace.Span, request: Request) -> None:
        self._span = span
        self._account = account()
        self._failures = self._account.failures
        self.captures = tracing.capture_content and span.is_recording()
        if self.captures:
            items = request.items or [Text("user", str(request.raw))]
            span.set_attribute("gen_ai.input.messages", _json(_messages(items)))

    def capture(self, finish: Finish, reply: Turn) -> None:
        message = _message(reply) | {"finish_reason": finish.reason}
        self._span.set_attribute("gen_ai.output.messages", _json([message]))

    def feed(self, events: list[Event]) -> list[Event]:
        if type(events[-1]) is Finish:
            self._record(events[-1])
        return events

    def _record(self, finish: Finish) -> None:
        usage = finish.usage
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [finish.reason],
                "gen_ai.usage.input_tokens": usage.prompt,
                "gen_ai.usage.output_tokens": usage.completion,
                "gen_ai.usage.cache_read.input_tokens": usage.cached,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
            }
        )
        self.end()

    def end(self) -> None:
        if self._account.failures > self._failures:
            self._span.set_attribute("proxy.failed_worker", str(self._account.failed_worker))
            self._span.set_attribute("proxy.engine_error", str(self._account.engine_error))
        self._span.end()

    async def close(self) -> None:
        if self._span.is_recording():
            tracing.mark_failed(self._span, "unfinished")
            self.end()


def _messages(items: Iterable[Item]) -> list[Json]:
    """The latest messages that fit, each cut short, so that the attribute stays valid JSON."""
    kept, room = [], 4 * tracing.MAX_CONTENT
    for entry in reversed(list(turns(items))):
        kept.append(_message(entry))
        if (room := room - len(_json(kept[-1]))) < 0:
            break
    return kept[::-1]


def _message(entry: Text | Result | Turn) -> Json:
    if isinstance(entry, Turn):
        written: tuple[Thought | Text, ...] = Thought(entry.thought), Text("assistant", entry.text)
        parts = [_part(item) for item in written if item.text] + [*map(_part, entry.calls)]
        return {"role": "assistant", "parts": parts}
    return {"role": entry.role if isinstance(entry, Text) else "tool", "parts": [_part(entry)]}


def _part(item: Item) -> Json:
    limit = tracing.MAX_CONTENT
    match item:
        case Call(id, name, arguments):
            return {"type": "tool_call", "id": id, "name": name, "arguments": arguments[:limit]}
        case Result(id, text):
            return {"type": "tool_call_response", "id": id, "response": text[:limit]}
    return {"type": "reasoning" if type(item) is Thought else "text", "content": item.text[:limit]}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
