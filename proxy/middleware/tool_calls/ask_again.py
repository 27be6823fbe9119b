"""Repair for a chat upstream, which cannot go on from the middle of a reply: it is asked again,
with a call forced. That gives a reply's first call, so only a first call can be replaced."""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace

import structlog

from proxy import CallEnd, Event, Next, ProxyError, Request, ToolChoice
from proxy.middleware.constraints import Constrainer
from proxy.middleware.tool_calls.hold import Holder, of_call
from proxy.telemetry import metrics, tracing

log = structlog.get_logger(__name__)


class AskAgain(Holder):
    def __init__(self, request: Request, attempts: int, model: Constrainer, ask: Next) -> None:
        super().__init__(request, attempts)
        self._model, self._ask = model, ask
        self._unread: deque[list[Event]] = deque()

    def batches(self, stream: AsyncIterator[list[Event]]) -> AsyncIterator[list[Event]]:
        async def source() -> AsyncIterator[list[Event]]:
            async for events in stream:
                yield events
            while self._unread:
                yield self._unread.popleft()

        self._stream = stream
        return super().batches(source())

    async def settle(self, held: list[Event], end: CallEnd) -> list[Event]:
        if self.calls or self.request.tool_choice.mode == "none" or not self.is_broken(end):
            return held
        # The first reply must end, since the second may need its place at the upstream.
        self._unread.extend([events async for events in self._stream])
        try:
            for _ in range(self.attempts):
                if call := await self._forced(end.call.name):
                    return call
        except ProxyError as error:
            log.warning("call not repaired", model=self.request.model, cause=error.code)
        return held

    async def _forced(self, name: str) -> list[Event] | None:
        request, allows = self.request, self.request.tool_choice.allows
        names = tuple(tool.name for tool in request.tools if allows(tool.name))
        choice = ToolChoice("required", (name,) if name in names else names, parallel=False)
        request = replace(request, tool_choice=choice, constraint=None, grammar=None)
        request = replace(request, grammar=await self._model.grammar(request))
        metrics.CONTINUATIONS.labels(request.model, "repair").inc()
        tracing.note("continued", cause="repair")
        call: list[Event] = []
        async with await self._ask(request) as stream:
            async for events in stream:
                for event in filter(of_call, events):
                    call.append(event)
                    if end := next((x for x in of_call(event) if type(x) is CallEnd), None):
                        good = end.complete and choice.allows(end.call.name)
                        return call if good and not self.is_broken(end) else None
        return None
