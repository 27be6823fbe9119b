"""Self-typed arguments that are not JSON: Python's literals, and Gemma's.

One translator reads both, and JSON too. It keeps its own stack, so nesting cannot overflow it. What
is no literal, such as a variable's name, is written as it is and leaves the JSON invalid.
"""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from proxy.core.request import Json
from proxy.formats.pattern import exact, pattern
from proxy.formats.reader import Reader, Search, Sink, Step, ignore
from proxy.formats.shape import Shape
from proxy.formats.syntax.base import Bounds, dump, escape

CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_KEY_STOP = re.compile(r"[:=,(){}\[\]<\"']").search
_WORD_STOP = re.compile(r"[\s:=,(){}\[\]<\"']").search
_TEXT_STOP = re.compile(r"[,{}\[\]<]").search
_STRING_STOP = re.compile(r"[\\\"']").search
_ESCAPES = {"\n": "", "'": "'", "a": r"\u0007", "v": r"\u000b"} | {x: "\\" + x for x in '"\\/bfnrt'}
_CODE_LENGTHS = {"x": 2, "u": 4, "U": 8}
_AFTER_STRING = (",", ":", "]", "}", "{end}", *(")" + x for x in (*",)]}<", "{newline}", "{end}")))


@dataclass(frozen=True, slots=True)
class PythonSyntax:
    keywords: bool = True
    """`(k=1)`, as in a call. Otherwise `{'k': 1}`."""
    templates = ()

    @property
    def starts(self) -> tuple[str, ...]:
        return ("( )", "( {name} =") if self.keywords else ("{",)

    def read(self, reader: Reader, write: Sink, shape: Shape, bounds: Bounds) -> Step[None]:
        return translate(reader, write, bounds.markers, keywords=self.keywords)

    def write(self, arguments: Json) -> str:
        if self.keywords:
            return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
        return repr(arguments)


@dataclass(frozen=True, slots=True)
class GemmaSyntax:
    """Bare keys, and strings without escapes between two `quote` tokens."""

    quote: str
    starts = ("{", "( )", "( {word} =", "( {word} :")
    """In long conversations the model drifts to round brackets."""

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.quote,)

    def read(self, reader: Reader, write: Sink, shape: Shape, bounds: Bounds) -> Step[None]:
        return translate(reader, write, bounds.markers, keywords=True, quote=self.quote)

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{key}:{self.write(x)}" for key, x in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        if isinstance(arguments, str):
            return self.quote + arguments + self.quote
        return dump(arguments)


def translate(
    reader: Reader, write: Sink, markers: tuple[str, ...], keywords: bool = False, quote: str = ""
) -> Step[None]:
    """Write one bracketed literal as JSON, ending early at a marker that is not in a string."""
    stop = exact(*markers)
    closers: list[str] = []
    gap = ""  # Written only once a value follows, so that a trailing comma is dropped.
    at_key = False
    # Gemma's bare values are text, and may have spaces and round brackets in them.
    bare_text = quote and (yield from reader.skip_space()) == "{"
    reader.drift.note("other_syntax", quote and not bare_text)
    stop_of_value = _TEXT_STOP if bare_text else _WORD_STOP
    while char := (yield from reader.skip_space()):
        if (yield from reader.look(stop)):
            return
        if char in ",:=":
            reader.step()
            gap, at_key = (", ", closers[-1] == "}") if char == "," else (": ", False)
            continue
        if char in ")]}":
            reader.step()
            write((gap if gap == ": " else "") + closers.pop())
            if not closers:
                return
        elif char in "([{":
            reader.step()
            at_key = char == "{" or (keywords and not closers)
            write(gap + ("{" if at_key else "["))
            closers.append("}" if at_key else "]")
            gap = ""
            continue
        else:
            write(gap)
            if (yield from reader.take(exact(quote))):
                yield from _token_string(reader, write, quote, markers)
            else:
                ends = _KEY_STOP if at_key else stop_of_value
                yield from _scalar(reader, write, ends, quote, joins=keywords and not quote)
        gap = " "


def _scalar(reader: Reader, write: Sink, stop: Search, quote: str, joins: bool) -> Step[None]:
    start, at_key = reader.offset, stop is _KEY_STOP
    char = yield from reader.peek()
    if char not in "\"'":
        char = yield from reader.flow(stop, ignore)
    word = reader.since(start).strip()
    if char in ('"', "'") and word.lower() in ("", "r", "u"):
        reader.drift.note("other_syntax", quote)
        yield from _quoted_string(reader, write, word.lower() == "r", joins)
    elif not char:
        write('"' + escape(word) if at_key else word)
    elif not word:
        if not (reader.ends_in(exact(quote))):
            write(reader.step())
    elif at_key:
        write(dump(word))
    else:
        literal = CONSTANTS.get(word.lower()) or number(word)
        reader.drift.note("other_syntax", quote and not literal)
        write(literal or (dump(word) if quote else word))


def number(word: str) -> str | None:
    """A number as Python writes it, in JSON."""
    if _NUMBER.fullmatch(word):
        return word
    with suppress(ValueError):
        return str(int(word, 0))
    with suppress(ValueError):
        if not word.isdigit() and math.isfinite(value := float(word)):
            return repr(value)
    return None


def _token_string(reader: Reader, write: Sink, quote: str, markers: tuple[str, ...]) -> Step[None]:
    write('"')
    closes = [f"{quote} {after}" for after in (",", ":", "]", "}", ") <", "{end}", *markers[:1])]
    # If the model forgets the last quote, the string ends where the call and the turn do.
    closes += ["} " + marker + "{end}" for marker in markers[:1]]
    end, stop = exact(*closes), exact(*closes, quote)
    odd = False
    while (yield from reader.until(stop, lambda text: write(escape(text)), torn=True)):
        if not (yield from reader.look(end)):
            odd = not odd
        elif (closed := (yield from reader.take(exact(quote)))) or not reader.cut:
            reader.drift.note("unclosed_value", not closed)
            reader.unpaired |= odd or not closed
            write('"')
            return
        write(escape(reader.step()))


def _quoted_string(reader: Reader, write: Sink, raw: bool, joins: bool) -> Step[None]:
    """With `joins`, strings that stand side by side are one, as in Python."""
    mark = reader.step()
    triple, odd = (yield from _repeats(reader, mark)), False
    write('"')
    while char := (yield from reader.flow(_STRING_STOP, lambda text: write(escape(text)))):
        reader.step()
        if char == "\\":
            write((yield from _escaped(reader, raw)))
        elif char == mark and (yield from _closes(reader, mark, triple)):
            if joins and not triple and (yield from reader.skip_space()) == mark:
                reader.step()
                continue
            reader.unpaired |= odd
            write('"')
            return
        else:
            odd ^= char == mark and not triple
            write(escape(char))


def _repeats(reader: Reader, mark: str) -> Step[bool]:
    """Take two more of a quotation mark, or none."""
    start = reader.offset
    for _ in range(2):
        if (yield from reader.peek()) != mark:
            reader.seek(start)
            return False
        reader.step()
    return True


def _closes(reader: Reader, mark: str, triple: bool) -> Step[bool]:
    if triple:
        return (yield from _repeats(reader, mark))
    # Some templates put text between apostrophes without escaping those inside it.
    return mark == '"' or bool((yield from reader.look(pattern(*_AFTER_STRING))))


def _escaped(reader: Reader, raw: bool) -> Step[str]:
    """Read what follows a backslash, and return it as JSON."""
    start = reader.offset
    if not (char := (yield from reader.peek())):
        return ""
    reader.step()
    if raw:
        return escape("\\" + char)
    if char in _ESCAPES:
        return _ESCAPES[char]
    code = None
    if char in _CODE_LENGTHS:
        digits = yield from _some(reader, "0123456789abcdefABCDEF", _CODE_LENGTHS[char])
        code = int(digits, 16) if len(digits) == _CODE_LENGTHS[char] else None
    elif char in "01234567":
        code = int(char + (yield from _some(reader, "01234567", 2)), 8)
    elif char == "N" and (name := (yield from reader.take(exact("{{key}}")))):
        with suppress(KeyError, TypeError):
            code = ord(unicodedata.lookup(name["key"]))
    if code is not None and code <= 0x10FFFF:
        return rf"\u{code:04x}" if code <= 0xFFFF else chr(code)
    reader.seek(start)
    return "\\\\"


def _some(reader: Reader, allowed: str, most: int) -> Step[str]:
    text = ""
    while len(text) < most and (char := (yield from reader.peek())) and char in allowed:
        text += reader.step()
    return text
