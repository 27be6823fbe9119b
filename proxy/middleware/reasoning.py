"""The reasoning splitter: thought spans become reasoning, unless the client wants them inline."""

from proxy import Event, Next, Request, Span, Stream, TextDelta, Transform


async def split_reasoning(request: Request, call_next: Next) -> Stream:
    return (await call_next(request)).pipe(_Splitter(request.thinking.separate))


class _Splitter(Transform):
    def __init__(self, separate: bool) -> None:
        self._separate = separate

    def feed(self, events: list[Event]) -> list[Event]:
        out: list[Event] = []
        for event in events:
            if type(event) is not Span or event.owner != "thought":
                out.append(event)
            elif self._separate:
                out += event.events
            elif event.raw:
                out.append(TextDelta(event.raw))
        return out
