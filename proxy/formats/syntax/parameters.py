"""Arguments as one pair of tags for each parameter. It looks like XML, but nothing is escaped.

So a value may hold any markup, even a whole call. A closing tag ends the value only if what follows
fits, and no later closing tag would be left over. A tag counts as forgotten only on good evidence,
since a value that is cut short passes for a whole one.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from proxy.core.request import Json
from proxy.formats.pattern import exact, fill, literals, pattern
from proxy.formats.reader import Reader, Sink, Step, ignore
from proxy.formats.shape import KINDS, Shape, kind_of
from proxy.formats.syntax.base import Bounds, dump, load
from proxy.formats.syntax.json import copy_json
from proxy.formats.syntax.literals import translate
from proxy.formats.syntax.values import Value, typed

_CRLF = "{return}{newline}"
_BRACKET = pattern("{", "[")
_SHORT = 1024
"""How much is held to tell a malformed list from a string, or a quoted tag from a parameter."""


@dataclass(frozen=True)
class ParameterSyntax:
    open: str
    """With `{key}`, and `{type}` if each value carries one. A last newline or space is
    framing."""
    close: str
    """A first newline is framing."""
    after: str = ""
    """What follows each parameter."""
    types: tuple[str, str | None] | None = None
    """The `{type}` of raw text, and that of JSON; None for the latter is the JSON type's name."""
    escapes_keys: bool = False
    """Keys have `&amp;` and `&quot;`."""
    cdata: bool = False
    """A value may be wrapped in `<![CDATA[` and `]]>`."""

    @property
    def starts(self) -> tuple[str, ...]:
        return (self.open, "{", *self.opens[1:])

    @cached_property
    def opens(self) -> tuple[str, ...]:
        """Where a key and its value have a tag each, models also leave out the second."""
        first = self.open[: max(self.open.rfind("<"), 0)]
        paired = "{key}" in first and first.rstrip().endswith(">")
        return (self.open, first + " {untagged}") if paired else (self.open,)

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.open, self.close + self.after)

    def write(self, arguments: Json) -> str:
        parts = []
        raw, other = self.types or ("", "")
        for key, value in arguments.items():
            if self.escapes_keys:
                key = key.replace("&", "&amp;").replace('"', "&quot;")
            kind, text = raw, value
            if not isinstance(value, str):
                kind, text = other or kind_of(value).replace("integer", "number"), dump(value)
            elif self.cdata and any(char in value for char in "<&\n"):
                text = f"<![CDATA[{value}]]>"
            parts += [fill(self.open, key=key, type=kind), text, self.close, self.after]
        return "".join(parts)

    def read(self, reader: Reader, write: Sink, shape: Shape, bounds: Bounds) -> Step[None]:
        if (yield from reader.look(pattern("{"))):  # Models fall back on JSON now and then.
            reader.drift.note("other_syntax")
            yield from copy_json(reader, write, exact(*bounds.markers))
        else:
            yield from _Parameters(self, reader, shape, bounds).read(write)


class _Parameters:
    """Reads the parameters of one call."""

    def __init__(
        self, syntax: ParameterSyntax, reader: Reader, shape: Shape, bounds: Bounds
    ) -> None:
        self._syntax, self._reader, self._shape, self._bounds = syntax, reader, shape, bounds
        self._missing = shape.keys()
        self._closes: tuple[str, ...] = ()
        """The closing tag of the present value, with its framing and without."""

    def read(self, write: Sink) -> Step[None]:
        syntax, reader, bounds = self._syntax, self._reader, self._bounds
        write("{")
        gap = ""
        while found := (
            (usual := (yield from reader.take(pattern(syntax.open))))
            or (yield from reader.take(pattern(*syntax.opens[1:])))
        ):
            self._missing.discard(key := self._key(found["key"]))
            reader.drift.note("missing_opener", not usual)
            unquoted = key != found["key"].strip() and not syntax.escapes_keys
            reader.drift.note("other_spelling", unquoted)
            reader.in_arguments = True
            write(f"{gap}{dump(key)}: ")
            gap = ", "
            if not (yield from self._value(write, key, found.groupdict().get("type"))):
                return
        if (yield from reader.look(pattern(*bounds.closers, bounds.again))):
            write("}")
        elif reader.cut:
            reader.ends_in(pattern(*syntax.opens, *bounds.closers))
        elif (yield from reader.look(pattern("{end}"))):
            write("}")

    def _key(self, written: str) -> str:
        key = written.strip()
        if self._syntax.escapes_keys:
            return key.replace("&quot;", '"').replace("&amp;", "&")
        quoted = len(key) > 2 and key[0] + key[-1] in ('""', "''") and key not in self._missing
        return key[1:-1] if quoted else key

    def _value(self, write: Sink, key: str, attribute: str | None) -> Step[bool]:
        """Write a value and take its closing tag. False if the output ended first."""
        syntax, reader = self._syntax, self._reader
        member = self._shape.member(key)
        kinds = member.kinds()
        # Whatever else the attribute gets wrong is set right once the value is JSON.
        if syntax.types and not (kinds == {"string"} and (yield from reader.look(_BRACKET))):
            kinds = frozenset({"string"}) if attribute == syntax.types[0] else KINDS - {"string"}
        if syntax.open.endswith(" ") and (yield from reader.peek()) == " ":
            reader.step()
        breaks = ["{newline}", ""]
        if syntax.open.endswith("\n") and not (yield from reader.take(exact("{newline}"))):
            # A carriage return is framing only where the value opened with one too.
            breaks += [_CRLF] * bool((yield from reader.take(exact(_CRLF))))
        self._closes = tuple(syntax.close.replace("\n", each, 1) for each in breaks)
        tag = syntax.close.strip()
        nested = kinds and "string" not in kinds and (yield from reader.look(_BRACKET))
        if nested and tag not in (yield from reader.ahead(tag, _SHORT)):
            yield from translate(reader, write, (tag, *self._bounds.markers))
            # Anything but whitespace after the brackets must break the JSON, not vanish.
            return (yield from self._text(lambda text: write("".join(text.split()))))
        value = Value(write, kinds, member)
        value.end(closed := (yield from self._text(value.add)))
        return closed

    def _text(self, sink: Sink) -> Step[bool]:
        syntax, reader, bounds = self._syntax, self._reader, self._bounds
        if syntax.cdata and (yield from reader.take(exact("<![CDATA["))):
            end = exact("]]>" + syntax.close)
            yield from reader.until(end, sink, torn=True)
            return bool((yield from reader.take(end)))
        line = "{newline}" if syntax.after == "\n" else ""
        closing = "".join(bounds.closers)
        # An opener with no marker before its key would be found in any text.
        opener = "" if syntax.open.lstrip().startswith("{key}") else syntax.open
        framed = [line + x for x in (opener, closing, *bounds.endings) if x and x != "{end}"]
        stop = exact(*self._closes, opener, *framed, *bounds.markers)
        quoted = 0  # Opening tags inside the value that are not closed yet.
        plain = True  # A value that is about calls does not end at tags that it quotes.
        while (yield from reader.until(stop, sink, torn=True)):
            start = reader.offset
            reader.in_arguments = False  # Deciding may take a look beyond the call.
            if (yield from reader.take(exact(*self._closes))):
                if not (yield from self._fits()):
                    quoted = max(quoted - 1, 0)
                elif (yield from self._to_spare_closer(quoted)):
                    quoted = 0
                elif quoted and not plain and reader.cut:
                    quoted -= 1  # The value's own closer may have been about to come.
                else:
                    return True
            elif found := (yield from reader.take(pattern(opener))):
                placed = not line or found[0].startswith("\n")
                if placed and plain and not quoted and (yield from self._may_open(found)):
                    reader.seek(start)
                    if not (yield from self._to_spare_closer(quoted=1)):
                        break
                else:
                    quoted += 1
            elif (yield from reader.look(pattern(*bounds.endings))) and not (quoted or reader.cut):
                break
            elif plain and not quoted and (yield from self._ends_at(closing)):
                break  # Text follows the call.
            else:
                plain = False
                if reader.offset == start:
                    reader.step()
            reader.in_arguments = True
            sink(reader.since(start))
        else:
            return False
        reader.drift.note("unclosed_value")  # The model forgot the closing tag.
        return True

    def _may_open(self, tag: re.Match[str]) -> Step[bool]:
        """Whether a tag in a value could open the next one."""
        if (key := self._key(tag["key"])) not in self._missing:
            return False
        opener, closer = literals(self._syntax.open)[0], self._syntax.close.strip()
        last = next(iter(self._bounds.closers), opener).strip()
        rest = yield from self._reader.ahead(last, _SHORT)
        if tag[0].strip() in rest:
            return False  # The real parameter comes later.
        end = min((rest.index(x) for x in (closer, opener, last) if x and x in rest), default=None)
        kinds = self._shape.member(key).kinds()
        if end is None or not kinds or "string" in kinds:
            return True
        literal = typed(rest[:end], kinds)
        return literal is not None and kind_of(load(literal)) in kinds

    def _ends_at(self, closing: str) -> Step[bool]:
        """Whether the call's closers are here, and no later tag closes the value."""
        reader, closes = self._reader, self._closes
        start = reader.offset
        if start < reader.explored or not (yield from reader.take(pattern(closing))):
            return False
        closed = yield from reader.until(exact(*closes), ignore)
        reader.explored = max(reader.explored, reader.offset)
        reader.seek(start)
        return not (closed or reader.cut)

    def _to_spare_closer(self, quoted: int) -> Step[bool]:
        """Move to a later closing tag that would close nothing if the value ended here."""
        reader, opens = self._reader, self._syntax.opens
        start, depth = reader.offset, 0
        usual = not quoted and (yield from reader.look(pattern(*opens, *self._bounds.endings)))
        if usual or start < reader.explored:
            return False
        while (yield from reader.until(exact(self._syntax.open, *self._closes), ignore)):
            at = reader.offset
            if not (yield from reader.take(exact(*self._closes))):
                if not quoted:
                    break
                depth += 1
                reader.step()
            elif depth:
                depth -= 1
            elif (yield from self._fits()):
                reader.seek(at)
                return True
        reader.explored = reader.offset
        reader.seek(start)
        return False

    def _fits(self) -> Step[bool]:
        reader, bounds = self._reader, self._bounds
        usual, *untagged = self._syntax.opens
        follower, start = pattern(usual, *bounds.closers, bounds.again), reader.offset
        fits = bool((yield from reader.look(follower))) or reader.ends_in(follower)
        reader.seek(start)
        if not fits and untagged and (found := (yield from reader.look(pattern(*untagged)))):
            return self._key(found["key"]) in self._missing
        return fits
