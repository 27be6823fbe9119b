"""JSON arguments, which pass through byte for byte, valid or not.

The one change: a control character inside a string, usually a real newline, is escaped.
"""

import re
from dataclasses import dataclass

from proxy.core.request import Json
from proxy.formats.pattern import Pattern, exact
from proxy.formats.reader import Reader, Sink, Step
from proxy.formats.shape import Shape
from proxy.formats.syntax.base import Bounds, dump, escape

_STRUCTURE = re.compile(r"[^\w\s,:.+-]").search
_STRING_STOP = re.compile(r'["\\\x00-\x1f]').search


@dataclass(frozen=True, slots=True)
class JsonSyntax:
    starts = ("{",)
    templates = ()

    def read(self, reader: Reader, write: Sink, shape: Shape, bounds: Bounds) -> Step[None]:
        return copy_json(reader, write, exact(*bounds.markers))

    def write(self, arguments: Json) -> str:
        return dump(arguments)


def copy_json(reader: Reader, write: Sink, stop: Pattern) -> Step[None]:
    """Copy an object, array or string to its end, or up to a `stop` that is not in a string."""
    depth = 0
    while char := (yield from reader.flow(_STRUCTURE, write)):
        if char == '"':
            write(reader.step())
            yield from _copy_string(reader, write)
        elif char not in "{}" and (yield from reader.look(stop)):
            return
        else:
            write(reader.step())
            depth += (char in "{[") - (char in "}]")
        if depth <= 0:
            return


def _copy_string(reader: Reader, write: Sink) -> Step[None]:
    while char := (yield from reader.flow(_STRING_STOP, write)):
        reader.drift.note("control_character", char < " ")
        write(escape(reader.step()) if char < " " else reader.step())
        if char == '"':
            return
        if char == "\\" and (yield from reader.peek()):
            write(reader.step())
