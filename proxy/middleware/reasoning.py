"""The reasoning splitter: thought spans become reasoning."""

from proxy.core.events import Event, Span
from proxy.core.request import Request
from proxy.core.stream import Next, Stream
from proxy.middleware.plumbing import Verbatim


async def split_reasoning(request: Request, call_next: Next) -> Stream:
    stream = await call_next(request)
    return stream.pipe(_Thoughts() if request.thinking.separate else Verbatim("thought"))


class _Thoughts:
    def feed(self, events: list[Event]) -> list[Event]:
        out: list[Event] = []
        for event in events:
            if type(event) is Span and event.owner == "thought":
                out += event.events
            else:
                out.append(event)
        return out

    def finish(self) -> list[Event]:
        return []
