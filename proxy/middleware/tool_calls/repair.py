"""Holds each call until it is whole, and has a broken one written again under a grammar.

All that came before the call is kept, and has been passed on. Nothing of a held call has, so the
client never sees the attempt. When no attempt is left, or none can be made, the call is passed on
as it is.
"""

import re
from collections.abc import AsyncIterator
from dataclasses import replace

import structlog

from proxy import (
    CallDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    ProxyError,
    Request,
    Span,
    Steering,
    Stream,
    TextDelta,
)
from proxy.formats import ToolFormat
from proxy.grammar.wanted import Wanted, callees
from proxy.middleware.constraints import Constrainer
from proxy.schema.validation import violation

log = structlog.get_logger(__name__)


def repaired(request: Request, stream: Stream, model: Constrainer, attempts: int) -> Stream:
    if stream.steering is None:
        stream.warnings.append("calls are not repaired with a chat upstream")
    elif request.sampling.logprobs is not None:
        # Those of a call's first tokens have gone out by the time that it is known to be one.
        stream.warnings.append("calls are not repaired when logprobs are asked for")
    elif request.purpose == "generate":
        return stream.wrap(_Repair(request, stream.steering, model, attempts).batches(stream))
    return stream


class _Repair:
    def __init__(
        self, request: Request, round: Steering, model: Constrainer, attempts: int
    ) -> None:
        self._request, self._round, self._model, self._attempts = request, round, model, attempts
        self._schemas = {tool.name: tool.parameters for tool in request.tools}
        tool = model.formats.tool
        self._tool = tool if isinstance(tool, ToolFormat) else None
        openers = "|".join(map(re.escape, self._tool.openers if self._tool else ())) or "(?!)"
        self._torn = re.compile(rf"(?:{openers})\s*[{{\[<]")
        """The start of a call that the scanner could not read, and so left in the text."""
        self._held: list[Event] = []
        self._calls = self._backticks = 0
        self._after_call = self._cut = False
        self._place: tuple[int, bool] | None = None
        """Where the call under way is being written again, and whether that is inside a run."""

    async def batches(self, stream: Stream) -> AsyncIterator[list[Event]]:
        async for events in stream:
            self._cut = isinstance(last := events[-1], Finish) and last.reason == "length"
            passed: list[Event] = []
            for event in events:
                if await self._take(event, passed):
                    break  # The rest of the batch followed the broken call.
            yield passed

    async def _take(self, event: Event, passed: list[Event]) -> bool:
        """Hold the event or pass it on. True if the output was taken back to before it."""
        inner = event.events if type(event) is Span and event.owner == "call" else ()
        if self._held or any(type(each) is CallStart for each in inner):
            self._held.append(event)
            if end := next((each for each in inner if type(each) is CallEnd), None):
                held, self._held = self._held, []
                if self._is_broken(end) and await self._rewrite(end.source):
                    return True
                passed += (_without_deltas(each) for each in held)
                self._calls, self._after_call, self._place = self._calls + 1, True, None
            return False
        if type(event) is TextDelta:
            torn = None if self._cut else self._torn.search(event.text)
            before = event.text[: torn.start()] if torn else event.text
            self._backticks += before.count("`")  # Between them, markup is only quoted.
            if before.strip():
                self._after_call, self._place = False, None
            if torn and self._backticks % 2 == 0 and await self._rewrite(event.text[len(before) :]):
                passed += [TextDelta(before)] if before.strip() else []
                return True
            self._backticks += event.text.count("`", len(before))
        passed.append(event)
        return False

    def _is_broken(self, end: CallEnd) -> bool:
        if self._cut and end.ending == "cut":
            return False
        if not end.complete or end.call.name not in self._schemas:
            return True
        return violation(self._schemas[end.call.name], end.call.arguments) is not None

    async def _rewrite(self, source: str) -> bool:
        """Have the call that was written as `source` written again, if that can be done."""
        request, choice = self._request, self._request.tool_choice
        allowed, surplus = callees(request, "parameter"), self._calls and not choice.parallel
        if surplus or not (
            self._attempts and allowed and (place := self._place or self._find(source))
        ):
            return False
        self._attempts -= 1
        keep, in_run = place
        free = choice.mode != "required" and request.constraint is None
        wanted = Wanted(allowed, (), True, choice.parallel, None, "closed", False, in_run, free)
        try:
            grammar = await self._model.grammar_for(wanted)
            assert grammar
            await self._round.go_on(
                "repair",
                keep=keep,
                grammar=replace(grammar, rest=_checked_here),
                within=self._tool.opening if self._tool and in_run else "",
                calls=self._calls,
            )
        except ProxyError as error:
            log.warning("call not repaired", model=request.model, cause=error.code)
            self._attempts = 0
            return False
        self._place = place
        return True

    def _find(self, source: str) -> tuple[int, bool] | None:
        """A call's source starts with what parts it from the text or the call before."""
        if not source.strip() or (start := self._round.output().rfind(source)) < 0:
            return None
        tool = self._tool if self._after_call else None
        call = source.lstrip().removeprefix(tool.separator.strip() if tool else "").lstrip()
        opening = tool.opening.strip() if tool and self._model.native else ""
        return start + len(source) - len(call), not call.startswith(opening)


def _without_deltas(event: Event) -> Event:
    """A held call's arguments go out in one piece, before its end."""
    if type(event) is not Span or event.owner != "call":
        return event
    inner: list[Event] = []
    for each in event.events:
        if type(each) is CallEnd and each.call.arguments:
            inner.append(CallDelta(each.call.arguments))
        if type(each) is not CallDelta:
            inner.append(each)
    return Span("call", event.raw, tuple(inner))


async def _checked_here(output: str) -> None:
    """If its worker dies, the call goes on without a grammar. It is still held and checked."""
