"""Stop strings, matched on content alone: never on a thought, a call or their markup.

The match that ends first wins, so the result does not depend on how the text was cut.
"""

from bisect import bisect_left
from collections.abc import Sequence

from proxy.core.events import Event, Span, TextDelta


class Stops:
    def __init__(self, stops: Sequence[str], min_tokens: int) -> None:
        """No match counts that ends within the first `min_tokens` tokens."""
        self.matched: str | None = None
        self._stops, self._min_tokens = stops, min_tokens
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self._position = 0
        """How many characters of output were read; after a match, up to its end."""
        self._too_early = 0
        # The scanner may hold text back, so a match is traced to its token through these.
        self._lengths, self._counts = [0], [0]

    def track(self, text: str, count: int) -> None:
        """Note that the output grew by `text`, and is now `count` tokens long."""
        self._lengths.append(self._lengths[-1] + len(text))
        self._counts.append(count)
        if count <= self._min_tokens:
            self._too_early = self._lengths[-1]

    def tokens(self) -> int:
        """The length of the output, up to the token that completed the match."""
        return self._counts[bisect_left(self._lengths, self._position, hi=len(self._counts) - 1)]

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
                    self._position += len(event.raw)
        return passed

    def flush(self) -> list[Event]:
        held, self._held = self._held, ""
        return [TextDelta(held)] if held else []

    def _read(self, new: str) -> str:
        text = self._held + new
        start = self._position - len(self._held)
        self._position += len(new)
        if self._initials.isdisjoint(text):
            return text
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(self._too_early - start - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, at, self.matched = min(matches)
            self._position, self._held = start + end, ""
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
