"""A call's arguments on their way out, as JSON, whatever syntax they were written in.

The tool's schema has the last word on a value's type. Text streams until it meets a value with two
readings. The rest waits for the call's end, since only the whole schema can choose between them,
and so the values of a valid call are never changed.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from proxy.core.request import Json
from proxy.formats.drift import Drift
from proxy.formats.pattern import exact
from proxy.formats.reader import Reader, Sink, Step
from proxy.formats.shape import Shape, kind_of
from proxy.formats.syntax.base import dump, load, load_object, unquote
from proxy.formats.syntax.json import copy_json
from proxy.formats.syntax.values import Guess, Judge, readings, typed

_WRAPPER = "arguments"
_WRAPPED = re.compile(rf'\{{\s*"{_WRAPPER}"\s*:(.*)\}}', re.DOTALL).fullmatch
_TOKEN = re.compile(r"[^\s:]").search
_WORD_END = re.compile(r'[\s:,"{}\[\]]').search
_NUMBERS = frozenset({"integer", "number"})


class Arguments:
    def __init__(
        self, schema: Json, judge: Judge | None, drift: Drift, send: Sink, unwrap: bool = True
    ) -> None:
        self._schema, self._judge, self._drift, self._send = schema, judge, drift, send
        self._shape = Shape(schema)
        self._may_unwrap = unwrap
        self._written: list[str] = []
        self._parts: list[str] = []
        self._sent: int | None = None
        """How many of the parts were sent before the rest had to wait."""
        self._retyped = False
        self._reader = Reader()
        self._steps = self._walk()

    def write(self, text: str) -> None:
        self._written.append(text)
        if type(text) is Guess:
            self._wait(text)
        elif not self._reader.add(text):
            next(self._steps, None)

    def close(self) -> None:
        self._reader.ended = True
        self.write("")
        if self._sent is None:
            return
        written, sent = "".join(self._written), "".join(self._parts[: self._sent])
        if self._may_unwrap and (inner := self._unwrapped(written)):
            self._drift.note("wrapped_arguments")
            parts: list[str] = []
            again = Arguments(self._schema, self._judge, self._drift, parts.append, unwrap=False)
            again.write(inner)
            again.close()
            self._send("".join(parts)[1:])  # Its opening brace has gone out already.
            return
        options: Iterable[str] = readings([sent, *self._parts[self._sent :]])
        options = chain([written], options) if self._retyped else options
        chosen = (self._judge and self._judge(self._schema, options)) or "".join(self._parts)
        self._drift.note("wrong_type", self._retyped and chosen != written)
        self._send(chosen[len(sent) :])

    def _pass(self, text: str) -> None:
        self._parts.append(text)
        if self._sent is None:
            self._send(text)

    def _wait(self, text: str) -> None:
        if self._sent is None:
            self._sent = len(self._parts)
        self._parts.append(text)

    def _walk(self) -> Step[None]:
        """Pass on any text, JSON or not, and follow the schema through it."""
        reader, shape = self._reader, self._shape
        inside: list[tuple[str, Shape]] = []
        """Each open bracket, with the shape of its object or of its list's items."""
        at_key, first = False, True
        while char := (yield from reader.flow(_TOKEN, self._pass)):
            if char in "{[" and not shape.says_nothing():
                inside.append((char, shape if char == "{" else shape.item()))
            elif char in "}]":
                del inside[-1:]
            elif char == '"' and at_key:
                key = yield from self._token(char)
                self._may_unwrap &= not first or self._is_wrapper(key)
                (self._wait if first and self._may_unwrap else self._pass)(key)
                shape, at_key, first = inside[-1][1].member(unquote(key)), False, False
                continue
            elif char != ",":
                yield from self._value(char, shape.kinds())
                continue
            self._pass(reader.step())
            bracket, shape = inside[-1] if inside else ("", shape)
            at_key = bracket == "{"

    def _value(self, char: str, kinds: frozenset[str]) -> Step[None]:
        textual = "string" in kinds
        if not kinds or char in "{[" or textual == (char == '"'):
            yield from self._copy(char, self._pass)
        elif other := _retype(written := (yield from self._token(char)), kinds):
            self._retyped = True
            self._wait(Guess.between(other, written))
        else:
            self._pass(written)

    def _token(self, char: str) -> Step[str]:
        parts: list[str] = []
        yield from self._copy(char, parts.append)
        return "".join(parts)

    def _copy(self, char: str, sink: Sink) -> Step[object]:
        if char in '{["':
            return copy_json(self._reader, sink, exact())
        return self._reader.flow(_WORD_END, sink)

    def _is_wrapper(self, key: str) -> bool:
        return key == f'"{_WRAPPER}"' and self._shape.member(_WRAPPER).says_nothing()

    def _unwrapped(self, written: str) -> str | None:
        """The arguments that a model put inside a lone parameter named for them."""
        if _WRAPPER in self._shape.keys() or not (found := _WRAPPED(written)):  # noqa: SIM118
            return None
        with suppress(ValueError):
            inner = found[1].strip()
            inner = unquote(inner) if isinstance(load(inner), str) else inner
            arguments = load_object(inner)
            # A tool that declares no parameters at all may take any.
            if arguments is not None and (self._shape.keys() or not arguments):
                return inner
        return None


def _retype(written: str, kinds: frozenset[str]) -> str | None:
    """A scalar as the type that is wanted, if it spells one. Null is never taken for text."""
    kinds |= _NUMBERS if kinds & _NUMBERS else frozenset()
    with suppress(ValueError):
        if isinstance(value := load(written), str):
            literal = typed(unquote(written), kinds)
            return literal if literal and kind_of(load(literal)) in kinds else None
        if value is not None and kind_of(value) not in kinds:
            return dump(written)
    return None
