"""Stop strings, matched on content alone: never on a thought, a call or their markup.

The match that ends first wins, so the result does not depend on how the text was cut.
"""

from collections.abc import Sequence

from proxy.core.events import Event, Span, TextDelta


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self.position = 0
        """How many characters of output were read; after a match, up to its end."""
        self.armed_from = 0.0
        """A match must end beyond this position."""
        self._stops = stops
        self._held = ""

    def feed(self, events: list[Event]) -> list[Event]:
        """Pass on the scanner's events, up to a match. Text that may begin one is held."""
        passed: list[Event] = []
        for event in events:
            if type(event) is TextDelta:
                if text := self._read(event.text):
                    passed.append(TextDelta(text))
                if self.matched is not None:
                    break
            else:
                passed += self.flush()
                passed.append(event)
                if type(event) is Span:
                    self.position += len(event.raw)
        return passed

    def flush(self) -> list[Event]:
        held, self._held = self._held, ""
        return [TextDelta(held)] if held else []

    def _read(self, new: str) -> str:
        text = self._held + new
        start = self.position - len(self._held)
        self.position += len(new)
        unarmed = int(min(max(self.armed_from - start, 0), len(text)))
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(unarmed - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, at, self.matched = min(matches)
            self.position, self._held = start + end, ""
            return text[:at]
        safe = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts, or the length of `text`."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
