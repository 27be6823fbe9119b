"""Raw text between two tags, which only a schema or an attribute can give a type.

A string is never trimmed or unescaped. Text that fits none of the allowed types stays a string,
for validation to report. Text that fits two is a `Guess`, for the call's whole schema to decide.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Self, TypeAlias

from proxy.core.request import Json
from proxy.formats.reader import Reader, Sink
from proxy.formats.shape import KINDS, Shape, kind_of
from proxy.formats.syntax.base import dump, escape, load
from proxy.formats.syntax.literals import CONSTANTS, number, translate

_LONGEST_SCALAR = 64
_PADDING = re.compile(r"^0+(?=[0-9])")
_BRACKETS = {"{": "object", "[": "array"}

Judge: TypeAlias = Callable[[Json, Iterable[str]], str | None]
"""Finds the first of some JSON texts that fits a schema."""


class Guess(str):
    """A value as JSON, in the likelier of its two readings."""

    other: str

    @classmethod
    def between(cls, likelier: str, other: str) -> Self:
        guess = cls(likelier)
        guess.other = other
        return guess


def readings(parts: list[str]) -> Iterator[str]:
    """Every way to read arguments that have guesses among their parts, the likeliest first."""
    options = [(part, part.other) if type(part) is Guess else (part,) for part in parts]
    for tried, chosen in enumerate(product(*options)):
        yield "".join(chosen)
        if not tried:  # Guesses tend to be wrong together.
            yield "".join(option[-1] for option in options)


class Value:
    """Writes one value as JSON. It holds the text only while that could be other than a string."""

    __slots__ = ("_held", "_kinds", "_shape", "_size", "_streaming", "_write")

    def __init__(self, write: Sink, kinds: frozenset[str], shape: Shape) -> None:
        self._write = write
        self._kinds = kinds or KINDS
        self._shape = shape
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
            self._write(self._read(text))
        else:
            self._write('"' + escape(text) if "string" in self._kinds else escape(text))

    def _read(self, text: str) -> str:
        if not (literal := typed(text, self._kinds)):
            return dump(text)
        named = text in self._shape.choices()
        if "string" not in self._kinds or (not named and self._shape.surely_takes(literal)):
            return literal
        return Guess.between(dump(text), literal) if named else Guess.between(literal, dump(text))


def typed(text: str, kinds: frozenset[str]) -> str | None:
    """The text as JSON, if it can be read as more than raw text."""
    text = text.strip()
    may_be_string = "string" in kinds
    # Templates print scalars as JSON or as Python does. A lower-case "none" is just a word.
    if not may_be_string or text in ("True", "False", "None"):
        text = CONSTANTS.get(text.lower()) or number(_PADDING.sub("", text)) or text
    for candidate in (text, _from_python(text)):
        with suppress(ValueError):
            kind = kind_of(load(candidate))
            if not may_be_string or (kind != "string" and kind in kinds):
                return candidate
    return None


def _from_python(text: str) -> str:
    """A Python list or dictionary as JSON; nothing if the text is anything else."""
    parts: list[str] = []
    reader = Reader(text)
    if text.startswith(tuple(_BRACKETS)):
        next(translate(reader, parts.append, ()), None)
    return "".join(parts) if reader.offset == len(text) else ""
