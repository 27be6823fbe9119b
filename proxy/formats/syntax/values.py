"""Raw text between two tags, which only a schema or an attribute can give a type.

A string is never trimmed or unescaped. Text that fits none of the allowed types stays a string,
for validation to report.
"""

import re
from collections.abc import Collection
from contextlib import suppress

from proxy.formats.pattern import exact
from proxy.formats.reader import Reader, Sink
from proxy.formats.shape import KINDS, kind_of
from proxy.formats.syntax.base import dump, escape, load
from proxy.formats.syntax.literals import CONSTANTS, number, translate

_LONGEST_SCALAR = 64
_PADDING = re.compile(r"^0+(?=[0-9])")
_BRACKETS = {"{": "object", "[": "array"}


class Value:
    """Writes one value as JSON. It holds the text only while that could be other than a string."""

    __slots__ = ("_choices", "_held", "_kinds", "_size", "_streaming", "_write")

    def __init__(
        self, write: Sink, kinds: frozenset[str], choices: Collection[object] = ()
    ) -> None:
        self._write = write
        self._kinds = kinds or KINDS
        self._choices = choices
        self._held: list[str] = []
        self._size = 0
        self._streaming = kinds == {"string"}
        if self._streaming:
            write('"')

    def add(self, text: str) -> None:
        if self._streaming:
            self._write(escape(text))
            return
        self._held.append(text)
        short, self._size = self._size <= _LONGEST_SCALAR, self._size + len(text)
        if short and self._size > _LONGEST_SCALAR and "string" in self._kinds:
            text = "".join(self._held)
            if _BRACKETS.get(text[:_LONGEST_SCALAR].lstrip()[:1]) not in self._kinds:
                self._streaming = True
                self._write('"' + escape(text))

    def end(self, closed: bool) -> None:
        text = "".join(self._held)
        if self._streaming:
            self._write('"' if closed else "")
        elif closed:
            self._write(self._typed(text) or dump(text))
        else:
            self._write('"' + escape(text) if "string" in self._kinds else escape(text))

    def _typed(self, text: str) -> str | None:
        if text in self._choices:
            return None
        text = text.strip()
        may_be_string = "string" in self._kinds
        # Templates print scalars as JSON or as Python does. A lower-case "none" is just a word.
        if not may_be_string or text in ("True", "False", "None"):
            text = CONSTANTS.get(text.lower()) or number(_PADDING.sub("", text)) or text
        for candidate in (text, _from_python(text)):
            with suppress(ValueError):
                kind = kind_of(load(candidate))
                if not may_be_string or (kind != "string" and kind in self._kinds):
                    return candidate
        return None


def _from_python(text: str) -> str:
    """A Python list or dictionary as JSON; nothing if the text is anything else."""
    parts: list[str] = []
    reader = Reader()
    reader.add(text)
    reader.ended = True
    if text.startswith(tuple(_BRACKETS)):
        next(translate(reader, parts.append, exact()), None)
    return "".join(parts) if reader.offset == len(text) else ""
