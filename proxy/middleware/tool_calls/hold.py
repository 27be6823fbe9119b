"""Holds each call until it is whole, so that the client never sees one that could be mended."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator

from proxy import CallDelta, CallEnd, CallStart, Event, Finish, Request, Span, TextDelta
from proxy.schema.validation import violation


class Holder(ABC):
    def __init__(self, request: Request, attempts: int) -> None:
        self.request, self.attempts = request, attempts
        self.calls = 0
        """How many have been passed on."""
        self.cut = False
        """The output has run into its limit."""
        self._batch: list[Event] = []
        self._read = 0
        self._schemas = {tool.name: tool.parameters for tool in request.tools}

    @abstractmethod
    async def settle(self, held: list[Event], end: CallEnd) -> list[Event] | None:
        """What to pass on for a call. None if the output was taken back to before it."""

    async def between(self, event: Event, passed: list[Event]) -> bool:
        """Pass on an event that is no part of a call. True if the output was taken back."""
        passed.append(event)
        return False

    def is_broken(self, end: CallEnd) -> bool:
        if self.cut and end.ending == "cut":
            return False
        if not end.complete or end.call.name not in self._schemas:
            return True
        return violation(self._schemas[end.call.name], end.call.arguments) is not None

    def ahead(self) -> int:
        """About how many characters of output follow the event at hand, and never too many."""
        rest = self._batch[self._read :]
        raw = sum(len(event.raw) for event in rest if type(event) is Span)
        return raw + sum(len(event.text) for event in rest if type(event) is TextDelta)

    async def batches(self, stream: AsyncIterator[list[Event]]) -> AsyncIterator[list[Event]]:
        held: list[Event] = []
        async for events in stream:
            self.cut = isinstance(last := events[-1], Finish) and last.reason == "length"
            passed: list[Event] = []
            # When the output is taken back, the rest of the batch goes with it.
            self._batch, self._read = events, 0
            for event in events:
                self._read += 1
                if not (held or any(type(each) is CallStart for each in of_call(event))):
                    if await self.between(event, passed):
                        break
                    continue
                held.append(event)
                if end := next((each for each in of_call(event) if type(each) is CallEnd), None):
                    settled, held = await self.settle(held, end), []
                    if settled is None:
                        break
                    passed += map(_whole, settled)
                    self.calls += 1
            yield passed


def of_call(event: Event) -> tuple[Event, ...]:
    return event.events if type(event) is Span and event.owner == "call" else ()


def _whole(event: Event) -> Event:
    """A held call's arguments go out in one piece, before its end."""

    def inner() -> Iterator[Event]:
        for each in of_call(event):
            if type(each) is CallEnd and each.call.arguments:
                yield CallDelta(each.call.arguments)
            if type(each) is not CallDelta:
                yield each

    return Span("call", event.raw, (*inner(),)) if type(event) is Span and of_call(event) else event
