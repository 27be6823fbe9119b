"""Arguments as nested elements: a key is a tag's name, and a list's members are `<item>`s."""

from dataclasses import dataclass
from typing import Any

from proxy.formats.pattern import exact, pattern
from proxy.formats.reader import Reader, Sink, Step
from proxy.formats.shape import Shape
from proxy.formats.syntax.base import Bounds, dump
from proxy.formats.syntax.values import Value


@dataclass(frozen=True, slots=True)
class ElementSyntax:
    prefix: str
    """The token before every tag, which tells tags from text."""

    @property
    def starts(self) -> tuple[str, ...]:
        return (self.prefix + "<{key}>",)

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.prefix + "<{key}>", self.prefix + "</{key}>")

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            members = list(arguments.items())
        elif isinstance(arguments, list):
            members = [("item", member) for member in arguments]
        else:
            return arguments if isinstance(arguments, str) else dump(arguments)
        prefix = self.prefix
        return "".join(f"{prefix}<{key}>{self.write(x)}{prefix}</{key}>" for key, x in members)

    def read(self, reader: Reader, write: Sink, shape: Shape, bounds: Bounds) -> Step[None]:
        tag = pattern(self.prefix + "<{key}>")
        ends = pattern(*bounds.closers, bounds.again)
        write("{")
        gap, stack = "", [(shape, "}", "")]
        while found := (yield from reader.look(tag)):
            key = found["key"]
            parent, closer, opened = stack[-1]
            over = key != "/" + opened and (yield from reader.look(ends))
            if over or (key.startswith("/") and len(stack) == 1):
                write("}" * (len(stack) == 1))
                return
            yield from reader.take(tag)
            if key.startswith("/"):
                write(stack.pop()[1])
                gap = ", "
                continue
            write(gap + (f"{dump(key)}: " if closer == "}" else ""))
            shape = parent.member(key) if closer == "}" else parent.item()
            inner = yield from reader.look(tag)
            if brackets := _brackets(shape.kinds(), inner["key"] if inner else None):
                write(brackets[0])
                gap = ""
                stack.append((shape, brackets[1], key))
            elif (yield from self._leaf(reader, write, key, shape)):
                gap = ", "
            else:
                return
        if reader.cut or len(stack) > 1:
            reader.ends_in(tag)
        elif (yield from reader.look(pattern("{end}"))):
            write("}")

    def _leaf(self, reader: Reader, write: Sink, key: str, shape: Shape) -> Step[bool]:
        value = Value(write, shape.kinds(), shape)
        close, tag = exact(self.prefix + "</{key}>"), pattern(self.prefix + "<{key}>")
        closed = False
        while not closed and (yield from reader.until(close, value.add, torn=True)):
            start = reader.offset
            if (found := (yield from reader.take(close))) and found["key"] == key:
                closed = bool((yield from reader.look(tag))) or reader.ends_in(tag)
            if not closed:
                value.add(reader.since(start))
        value.end(closed)
        return closed


def _brackets(kinds: frozenset[str], inner: str | None) -> str | None:
    """The brackets of an element whose content starts with the tag `inner`; None for a leaf."""
    if inner is None or kinds == {"string"}:
        return None
    if inner.startswith("/"):
        empty = "[]" if "array" in kinds else "{}" if "object" in kinds else None
        return None if "string" in kinds else empty
    return "[]" if inner == "item" and ("array" in kinds or "object" not in kinds) else "{}"
