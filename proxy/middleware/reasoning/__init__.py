"""The reasoning splitter: thought spans become reasoning, unless the client wants them inline."""

from proxy import Context, Event, Next, Request, Span, Stream, TextDelta, Transform
from proxy.middleware.reasoning.budget import within_budget


class Reasoning:
    def __init__(self, context: Context) -> None:
        self._models = context.models

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        stream = await within_budget(request, self._models[request.model], call_next)
        return stream.pipe(_Splitter(request.thinking.separate))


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
