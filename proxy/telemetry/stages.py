"""What the chain measures: each stage, each run, and each round of a run."""

from functools import cache
from time import perf_counter
from typing import Self

from prometheus_client import Histogram

from proxy.core.events import Usage
from proxy.core.request import Request
from proxy.core.stream import Next, Stream
from proxy.telemetry import metrics, tracing


@cache
def _duration(stage: str) -> Histogram:
    return metrics.STAGE_DURATION.labels(stage)


class Stage:
    """The time from a stage's start until it passes the request on. For the workers, that is until
    the first answer, so it includes any wait in the queue."""

    __slots__ = ("_began", "_name", "_span")

    def __init__(self, name: str) -> None:
        self._name = name
        self._began: float | None = perf_counter()
        tracer = tracing.setup.tracer
        self._span = tracer.start_span(f"stage {name}") if tracer else None

    def end(self, error: BaseException | None = None) -> None:
        if self._began is None:
            return
        _duration(self._name).observe(perf_counter() - self._began)
        self._began = None
        if self._span:
            if error:
                tracing.mark_failed(self._span, tracing.error_type(error))
            self._span.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        self.end(error)


class Meter:
    """Latency and token metrics for one model.

    `run` goes above the MCP loop and times what a client sees. `round` goes below it, so that the
    time per token leaves out the time in tools.
    """

    def __init__(self, model: str) -> None:
        self._first_token = metrics.TIME_TO_FIRST_TOKEN.labels(model)
        self._duration = metrics.REQUEST_DURATION.labels(model)
        self._per_token = metrics.TIME_PER_TOKEN.labels(model)
        kinds = "input", "cached", "output", "reasoning"
        self._tokens = [metrics.TOKENS.labels(model, kind) for kind in kinds]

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
        counts = usage.prompt, usage.cached, usage.completion, usage.reasoning
        for counter, count in zip(self._tokens, counts, strict=True):
            if count:
                counter.inc(count)
        if usage.completion > 1:
            self._per_token.observe(seconds / (usage.completion - 1))
