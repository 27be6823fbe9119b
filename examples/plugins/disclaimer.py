"""A middleware that gives the model a house rule, and ends each finished answer with a notice."""

from dataclasses import replace

from pydantic import BaseModel

from proxy import Event, Finish, Next, Request, Stream, Text, TextDelta


class Disclaimer:
    class Settings(BaseModel):
        rule: str
        notice: str = "Written by a model. Check it before you rely on it."

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        if request.raw is not None:  # A completion has no conversation to add to.
            return await call_next(request)
        items = (Text("system", self.settings.rule), *request.items)
        stream = await call_next(replace(request, items=items))
        # A notice would break an answer that has to be JSON.
        return stream if request.constraint else stream.pipe(Notice(self.settings.notice))


class Notice:
    def __init__(self, text: str) -> None:
        self.text = text
        self.answered = False

    def feed(self, events: list[Event]) -> list[Event]:
        self.answered = isinstance(events[-1], Finish) and events[-1].reason == "stop"
        return events

    def finish(self) -> list[Event]:
        return [TextDelta(f"\n\n{self.text}")] if self.answered else []
