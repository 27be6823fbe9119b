"""Holds named callers to their limits. It is imported only if the configuration names one.

Counts are kept by name, apart from the limits that they are held to. So a reload that changes a
limit or a key resets nothing.
"""

import math
from collections.abc import Coroutine
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from proxy.callers.counts import Counts, LocalCounts
from proxy.callers.spending import Spending
from proxy.config.callers import CallerSettings
from proxy.config.parts import Parts
from proxy.config.settings import Settings
from proxy.core.errors import Overloaded
from proxy.core.events import Usage
from proxy.core.request import Caller, Request
from proxy.core.stream import Next, Stream
from proxy.store import Store
from proxy.telemetry import metrics

T = TypeVar("T")


class Callers:
    def __init__(self, settings: Settings, store: Store, parts: Parts) -> None:
        self._limits = {caller.name: caller for caller in settings.callers}
        local = parts.keep("callers' counts", LocalCounts)
        self._counts: Counts = local
        if settings.store.url is not None:
            from proxy.callers.shared import SharedCounts

            build = partial(SharedCounts, store, local)
            self._counts = parts.keep("callers' shared counts", build, store, SharedCounts.aclose)

    async def limit(self, name: str, request_id: str, work: Coroutine[Any, Any, T]) -> T:
        """Do one request's work, or raise `Overloaded`."""
        limits, counts = self._limits[name], self._counts
        with closing(work):
            if (most := limits.tokens_per_minute) and (wait := await counts.spent(name, most)):
                raise _refusal(limits, "tokens_per_minute", wait)
            try:
                if not await counts.enter(name, request_id, limits.concurrent_requests):
                    raise _refusal(limits, "concurrent_requests", 1)
                if (most := limits.requests_per_minute) and (wait := await counts.ask(name, most)):
                    raise _refusal(limits, "requests_per_minute", wait)
                return await work
            finally:
                await counts.leave(name, request_id)

    async def meter(self, request: Request, call_next: Next) -> Stream:
        """The stage that charges each round to its caller."""
        stream = await call_next(request)
        if request.caller.name is None:
            return stream
        spending = Spending(request, stream)
        return stream.on_close(lambda: self.charge(request.caller, request.model, spending.usage()))

    async def charge(self, caller: Caller, model: str, usage: Usage) -> None:
        if (limits := self._limits.get(caller.name or "")) is None:
            return
        counts = usage.prompt, usage.cached, usage.completion, usage.reasoning
        for kind, count in zip(("input", "cached", "output", "reasoning"), counts, strict=True):
            if count:
                metrics.CALLER_TOKENS.labels(limits.name, model, kind).inc(count)
        if limits.tokens_per_minute and (tokens := usage.prompt + usage.completion):
            await self._counts.spend(limits.name, tokens)


def _refusal(limits: CallerSettings, key: str, wait: float) -> Overloaded:
    metrics.CALLER_REFUSALS.labels(limits.name, key).inc()
    seconds = math.ceil(wait)
    error = Overloaded(
        f"The caller {limits.name} has reached its limit, {key} = {getattr(limits, key)}; "
        f"try again in {seconds} s.",
        code="rate_limit_exceeded",
    )
    error.retry_after = seconds
    return error
