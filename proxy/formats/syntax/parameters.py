"""Arguments as one pair of tags for each parameter. It looks like XML, but nothing is escaped.

So a value may hold any markup, even a whole call. A closing tag ends the value only if what follows
fits, and no later closing tag would be left over.
"""

from dataclasses import dataclass

from proxy.core.request import Json
from proxy.formats.pattern import exact, fill, pattern
from proxy.formats.reader import Reader, Sink, Step, ignore
from proxy.formats.shape import KINDS, Shape, kind_of
from proxy.formats.syntax.base import Bounds, dump
from proxy.formats.syntax.json import copy_json
from proxy.formats.syntax.literals import translate
from proxy.formats.syntax.values import Value

_SHORT = 1024
"""A list or object of up to this length is held, so that a malformed one can become a string."""


@dataclass(frozen=True, slots=True)
class ParameterSyntax:
    open: str
    """With `{key}`, and `{type}` if each value carries one. A last newline is framing."""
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
        return (self.open, "{")

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.open, self.close + self.after)

    @property
    def _closes(self) -> tuple[str, str]:
        """The closing tag with its framing newline, and without."""
        return self.close.replace("\n", "{newline}", 1), self.close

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
            return (yield from copy_json(reader, write, exact(*bounds.markers)))
        write("{")
        gap, missing = "", shape.keys()
        while found := (yield from reader.take(pattern(self.open))):
            key = found["key"].strip()
            if self.escapes_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            missing.discard(key)
            reader.in_arguments = True
            write(f"{gap}{dump(key)}: ")
            gap = ", "
            member = shape.member(key)
            kinds = member.kinds()
            if self.types:
                is_raw = found["type"] == self.types[0]
                kinds = frozenset({"string"}) if is_raw else KINDS - {"string"}
            if self.open.endswith("\n"):
                yield from reader.take(exact("{newline}"))
            nested = kinds and "string" not in kinds and (yield from reader.look(pattern("{", "[")))
            if nested and not (yield from reader.near(self.close.strip(), _SHORT)):
                yield from translate(reader, write, exact(self.close, *bounds.markers))
                # Anything but whitespace after the brackets must break the JSON, not vanish.
                closed = yield from self._text(
                    reader, lambda text: write("".join(text.split())), missing, bounds
                )
            else:
                value = Value(write, kinds, () if self.types else member.choices())
                closed = yield from self._text(reader, value.add, missing, bounds)
                value.end(closed)
            if not closed:
                return
        if (yield from reader.look(pattern(*bounds.closers, bounds.again))):
            write("}")
        elif reader.cut:
            reader.ends_in(pattern(self.open, *bounds.closers))
        elif (yield from reader.look(pattern("{end}"))):
            write("}")

    def _text(self, reader: Reader, sink: Sink, missing: set[str], bounds: Bounds) -> Step[bool]:
        """Pass on a value's text and take its closing tag. False if the output ended first."""
        if self.cdata and (yield from reader.take(exact("<![CDATA["))):
            end = exact("]]>" + self.close)
            yield from reader.until(end, sink, torn=True)
            return bool((yield from reader.take(end)))
        line = "{newline}" if self.after == "\n" else ""
        endings = [line + text for text in bounds.endings if text != "{end}"]
        stop = exact(*self._closes, line + self.open, self.open, *endings, *bounds.markers)
        quoted = 0  # Opening tags inside the value that are not closed yet.
        while (yield from reader.until(stop, sink, torn=True)):
            start = reader.offset
            reader.in_arguments = False  # Deciding may take a look beyond the call.
            if (yield from reader.take(exact(*self._closes))):
                if not (yield from self._fits(reader, bounds)):
                    quoted = max(quoted - 1, 0)
                elif (yield from self._to_spare_closer(reader, quoted, bounds)):
                    quoted = 0
                else:
                    return True
            elif (yield from reader.look(pattern(self.open))):
                found = yield from reader.look(exact(line + self.open))
                if found and found["key"] in missing and not quoted:
                    return True  # The model forgot the closing tag.
                yield from reader.take(pattern(self.open))
                quoted += 1
            elif (yield from reader.look(pattern(*bounds.endings))) and not (quoted or reader.cut):
                return True  # Likewise.
            else:
                missing = set()  # The value is about calls, so its tags are not this call's.
                reader.step()
            reader.in_arguments = True
            sink(reader.since(start))
        return False

    def _to_spare_closer(self, reader: Reader, quoted: int, bounds: Bounds) -> Step[bool]:
        """Move to a later closing tag that would close nothing if the value ended here."""
        start, depth = reader.offset, 0
        usual = not quoted and (yield from reader.look(pattern(self.open, *bounds.endings)))
        if usual or start < reader.explored:
            return False
        while (yield from reader.until(exact(self.open, *self._closes), ignore)):
            at = reader.offset
            if not (yield from reader.take(exact(*self._closes))):
                if not quoted:
                    break
                depth += 1
                reader.step()
            elif depth:
                depth -= 1
            elif (yield from self._fits(reader, bounds)):
                reader.seek(at)
                return True
        reader.explored = reader.offset
        reader.seek(start)
        return False

    def _fits(self, reader: Reader, bounds: Bounds) -> Step[bool]:
        follower, start = pattern(self.open, *bounds.closers, bounds.again), reader.offset
        fits = bool((yield from reader.look(follower))) or reader.ends_in(follower)
        reader.seek(start)
        return fits
