"""Tells the end of a thought from a quotation of it, which a model spells in other tokens."""

import re
from collections.abc import Iterable, Iterator

from proxy.formats.pattern import Pattern
from proxy.formats.reader import Reader, Sink, Step


class Spelling:
    def __init__(self, reader: Reader, ends: tuple[str, ...]) -> None:
        self.ends = ends
        """What can end a thought."""
        self.tokens: Iterable[str] = ()
        """The parts of `ends` that count only as one token each. None, if only text is known."""
        self._reader = reader
        self._vouched: set[int] = set()

    def vouch(self, text: str) -> None:
        """Say that `text` is fed next, and that the `tokens` in it came as such."""
        self._vouched.update(self._places(text, self._reader.length))

    def until(self, stop: Pattern, sink: Sink) -> Step[bool]:
        """As `Reader.until`, but a `stop` that is only quoted is passed on."""
        reader = self._reader
        while (yield from reader.until(stop, sink)) and (found := (yield from reader.look(stop))):
            if self._vouched.issuperset(self._places(found[0], reader.offset)):
                return True
            sink(reader.step())
        return False

    def _places(self, text: str, offset: int) -> Iterator[int]:
        return (offset + x.start() for t in self.tokens for x in re.finditer(re.escape(t), text))
