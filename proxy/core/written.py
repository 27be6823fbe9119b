"""Adds a stream's events up to the turn that the model wrote."""

from collections.abc import Callable

from proxy.core.events import CallEnd, Event, Finish, TextDelta, ThoughtDelta
from proxy.core.items import Call, Turn
from proxy.core.stream import Transform


class Written(Transform):
    """It keeps the text and not the events, of which a long reply has thousands."""

    def __init__(self, at_end: Callable[[Finish, Turn], object] | None = None) -> None:
        self._at_end = at_end
        self._thought: list[str] = []
        self._text: list[str] = []
        self._calls: list[Call] = []

    def feed(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is TextDelta:
                self._text.append(event.text)
            elif type(event) is ThoughtDelta:
                self._thought.append(event.text)
            elif type(event) is CallEnd:
                self._calls.append(event.call)
            elif type(event) is Finish and self._at_end:
                self._at_end(event, self.turn())
        return events

    def turn(self) -> Turn:
        return Turn("".join(self._thought), "".join(self._text), tuple(self._calls))
