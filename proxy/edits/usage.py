"""Adds the summaries' tokens to a reply's usage. It stands above the MCP loop, because a summary
does not use up the reply's `max_tokens`."""

from dataclasses import replace

from proxy.core.events import Compacted, Event, Finish, McpListed, Usage
from proxy.core.request import Request
from proxy.core.stream import Next, Stream, Transform


async def with_summaries(request: Request, call_next: Next) -> Stream:
    stream = await call_next(request)
    edit = request.edits.compact if request.edits else None
    return stream.pipe(_Sum(alone=edit.trigger is None)) if edit else stream


class _Sum(Transform):
    def __init__(self, alone: bool) -> None:
        """`alone` says that the client wants a summary and no list of tools."""
        self._alone = alone
        self._usages: list[Usage] = []

    def feed(self, events: list[Event]) -> list[Event]:
        self._usages += [event.usage for event in events if type(event) is Compacted]
        if self._usages and type(last := events[-1]) is Finish:
            rounds = tuple(x for x in last.rounds or (last.usage,) if x != Usage())
            total = sum(self._usages, last.usage)
            events = [*events[:-1], replace(last, usage=total, rounds=rounds)]
        return [x for x in events if type(x) is not McpListed] if self._alone else events
