"""What the chain measures: each stage, each run, and each round of a run."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

from msgspec import Struct
from opentelemetry.trace import Tracer

from proxy.core.events import Usage
from proxy.core.request import Request
from proxy.core.stream import Middleware, Next, Stream
from proxy.telemetry import metrics, tracing


def timed(name: str, stage: Middleware, call_next: Next) -> Next:
    """Time `stage` from its start until it first passes the request on, or ends without."""
    observe = metrics.STAGE_DURATION.labels(name).observe
    if tracing.tracer:
        stage = partial(_traced, tracing.tracer, name, stage)

    def call(request: Request) -> Awaitable[Stream]:
        lap = _Lap(observe, call_next, perf_counter())
        try:
            answer = stage(request, lap.onward)
        except BaseException:
            lap.stop()
            raise
        # A stage that has nothing to do has passed the request on already, and adds no coroutine.
        return lap.around(answer) if lap.began else answer

    return call


class _Lap(Struct):
    observe: Callable[[float], None]
    call_next: Next
    began: float
    """0 once it has stopped."""

    def stop(self) -> None:
        if self.began:
            self.observe(perf_counter() - self.began)
            self.began = 0

    def onward(self, request: Request) -> Awaitable[Stream]:
        self.stop()
        return self.call_next(request)

    async def around(self, answer: Awaitable[Stream]) -> Stream:
        try:
            return await answer
        finally:
            self.stop()


async def _traced(
    tracer: Tracer, name: str, stage: Middleware, request: Request, call_next: Next
) -> Stream:
    span = tracer.start_span(f"stage {name}")

    def onward(request: Request) -> Awaitable[Stream]:
        if span.is_recording():
            span.end()
        return call_next(request)

    try:
        return await stage(request, onward)
    except BaseException as error:
        if span.is_recording():
            tracing.mark_failed(span, tracing.error_type(error))
        raise
    finally:
        if span.is_recording():
            span.end()


class Meter:
    """Latency and token metrics for one model.

    `run` goes above the MCP loop and times what a client sees. `round` goes below it, so that the
    time per token leaves out the time in tools.
    """

    def __init__(self, model: str) -> None:
        self._first_token = metrics.TIME_TO_FIRST_TOKEN.labels(model)
        self._duration = metrics.REQUEST_DURATION.labels(model)
        self._per_token = metrics.TIME_PER_TOKEN.labels(model)
        self._input, self._cached, self._output, self._reasoning = (
            metrics.TOKENS.labels(model, x) for x in ("input", "cached", "output", "reasoning")
        )

    async def run(self, request: Request, call_next: Next) -> Stream:
        began = perf_counter()
        stream = await call_next(request)  # It returns with the worker's first output.
        self._first_token.observe(perf_counter() - began)
        return stream.on_finish(lambda _: self._duration.observe(perf_counter() - began))

    async def round(self, request: Request, call_next: Next) -> Stream:
        stream = await call_next(request)
        began = perf_counter()
        return stream.on_finish(lambda finish: self._count(finish.usage, perf_counter() - began))

    def _count(self, usage: Usage, seconds: float) -> None:
        self._input.inc(usage.prompt)
        self._output.inc(usage.completion)
        if usage.cached:
            self._cached.inc(usage.cached)
        if usage.reasoning:
            self._reasoning.inc(usage.reasoning)
        if usage.completion > 1:
            self._per_token.observe(seconds / (usage.completion - 1))
