"""A cursor over text that is still arriving.

Parsers are generators that pause when they need more text. No step here returns until more text
could not change its result, so whatever is built from them reads the same at any chunking.

Consumed text is kept until it is claimed. So none is lost, and a parser can go back over it.
"""

import re
from collections.abc import Callable, Generator
from typing import Protocol, TypeAlias, TypeVar

from proxy.formats.drift import Drift
from proxy.formats.pattern import Pattern

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]
Search: TypeAlias = Callable[[str, int], re.Match[str] | None]

_VISIBLE = re.compile(r"\S").search


def ignore(text: str) -> None:
    """The sink for text that is claimed later."""


class Stop(Protocol):
    """What may end `flow` as the end of the output does."""

    search: Callable[..., re.Match[str] | None]
    """Finds where it might."""

    def holds(self) -> Step[bool]: ...


class Reader:
    def __init__(self, whole: str | None = None) -> None:
        """`whole` is for text that has all arrived."""
        self._text = whole or ""
        self._pos = 0
        self._claimed = 0
        self._base = 0
        """The offset of `_text` in the whole output."""
        self._held: list[str] = []
        """Unclaimed text from before `_text`."""
        self._special: Search | None = None
        """While a parser only waits to pass text to `_sink`: finds what would make it do more."""
        self._sink: Sink = ignore
        self.ended = whole is not None
        self.ran_out = False
        """A parser wanted more text here, and the output had ended."""
        self.cut = False
        """The output was stopped from outside; the model had not finished."""
        self.in_arguments = False
        """Text that comes now is surely part of a call's arguments."""
        self.explored = 0
        """How far an unbounded look ahead went in vain. None may start short of this offset,
        which keeps reading linear."""
        self.unpaired = False
        """A string was read that holds an odd number of its own quotes, or has no end."""
        self.fence: Stop | None = None
        self.drift = Drift()

    def add(self, text: str) -> bool:
        """Append text. True if it was plain and is dealt with, so no parser need be resumed."""
        pos = self._pos
        if self._claimed < pos:
            self._held.append(self._text[self._claimed : pos])
        self._text = self._text[pos:] + text
        self._base += pos
        self._pos = self._claimed = 0
        if text and self.passes(text):
            self._pos = len(text)
            self._sink(text)
            return True
        self._special, self._sink = None, ignore
        return False

    def passes(self, text: str) -> bool:
        """Whether `add` would find it plain."""
        if self._special is None or self._special(text, 0):
            return False
        return not (self.fence and self.fence.search(text))

    def claim(self) -> str:
        """Hand over all that was consumed since the last claim."""
        text = self._text[self._claimed : self._pos]
        self._claimed = self._pos
        if self._held:
            text = "".join(self._held) + text
            self._held.clear()
        return text

    def unclaimed(self, most: int) -> str | None:
        """All that a parser may yet read or go back to, unless it may be longer than `most`."""
        if len(self._held) > most or sum(map(len, self._held)) + len(self._text) > most:
            return None
        return "".join(self._held) + self._text[self._claimed :]

    @property
    def offset(self) -> int:
        return self._base + self._pos

    @property
    def length(self) -> int:
        return self._base + len(self._text)

    def seek(self, offset: int) -> None:
        """Move to any offset that was reached before and is not claimed."""
        if offset < self._base:
            pieces = [self._text]
            while offset < self._base:
                pieces.append(self._held.pop())
                self._base -= len(pieces[-1])
            self._text = "".join(reversed(pieces))
        self._pos, self.ran_out = offset - self._base, False

    def since(self, offset: int) -> str:
        """The text consumed from an unclaimed offset on."""
        end = self.offset
        self.seek(offset)
        return self.step(end - offset)

    def step(self, count: int = 1) -> str:
        """Consume characters that are known to be there."""
        text = self._text[self._pos : self._pos + count]
        self._pos += len(text)
        return text

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self._pos == len(self._text) and not self.ended:
            yield
        return self._text[self._pos : self._pos + 1]

    def look(self, pattern: Pattern) -> Step[re.Match[str] | None]:
        while not self.ended and pattern.undecided(self._text, self._pos):
            yield
        return pattern.match(self._text, self._pos)

    def take(self, pattern: Pattern) -> Step[re.Match[str] | None]:
        if found := (yield from self.look(pattern)):
            self._pos = found.end()
        return found

    def ahead(self, last: str, within: int) -> Step[str]:
        """The next so many characters, or fewer if `last` or the output ends in them."""
        while True:
            text = self._text[self._pos : self._pos + within]
            if last in text:
                return text[: text.index(last) + len(last)]
            if self.ended or len(text) == within:
                return text
            yield

    def ends_in(self, pattern: Pattern) -> bool:
        """After a failed `look`: whether the output ended short of the pattern. If so, go there."""
        if self.ended and pattern.undecided(self._text, self._pos):
            self._pos, self.ran_out = len(self._text), True
            return True
        return False

    def flow(self, search: Search, sink: Sink) -> Step[str]:
        """Pass on text as it arrives, up to where `search` finds something, and peek at that."""
        cleared = 0  # It is 1 where the fence was just asked, and did not hold.
        while True:
            text, pos = self._text, self._pos
            found = search(text, pos)
            end = found.start() if found else len(text)
            while (fence := self.fence) and (near := fence.search(text, pos + cleared, end + 1)):
                sink(self.step(near.start() - pos))
                if (yield from fence.holds()):
                    return ""
                pos, cleared = self._pos, 1
                if text is not self._text:  # More has come meanwhile.
                    break
            else:
                self._pos, cleared = end, 0
                if end > pos:
                    sink(text[pos:end])
                if found or self.ended:
                    self.ran_out = not found
                    return text[end : end + 1]
                self._special, self._sink = search, sink
                yield

    def skip_space(self) -> Step[str]:
        return self.flow(_VISIBLE, ignore)

    def until(self, stop: Pattern, sink: Sink, *, torn: bool = False) -> Step[bool]:
        """Pass on text as it arrives, up to `stop` (true) or the end (false).

        With `torn`, a `stop` that the output was cut in is not passed on.
        """
        while (yield from self.flow(stop.search, sink)):
            if (yield from self.look(stop)):
                return True
            if not (torn and self.cut and self.ends_in(stop)):
                sink(self.step())
        return False
