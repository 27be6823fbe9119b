"""The pieces of an xgrammar structural tag, as plain JSON."""

from collections.abc import Iterable
from typing import TypeAlias

from proxy.core.request import Json

Piece: TypeAlias = Json | str
"""A string stands for itself."""

MAX_WHITESPACE = 20
"""In a row, between JSON tokens. Unbounded, a small model can fill its budget with it."""


def sequence(*pieces: Piece) -> Json:
    elements: list[Json] = []
    for piece in filter(None, pieces):
        if isinstance(piece, str):
            elements.append({"type": "const_string", "value": piece})
        else:
            elements += piece["elements"] if piece["type"] == "sequence" else [piece]
    if len(elements) > 1:
        return {"type": "sequence", "elements": elements}
    return elements[0] if elements else {"type": "const_string", "value": ""}


def either(pieces: Iterable[Piece]) -> Json:
    elements = [sequence(piece) for piece in pieces]
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def opaque(piece: Json) -> Json:
    """A client's own piece, so wrapped that nothing here takes it for one of ours."""
    return {"type": "or", "elements": [piece]}


def optional(*pieces: Piece) -> Piece:
    return {"type": "optional", "content": sequence(*pieces)} if any(pieces) else ""


def repeat(piece: Piece, least: int = 0, most: int | None = None) -> Piece:
    if most == 0:
        return ""
    if most and most >= 2**31:
        most = None
    if not least and most is None:
        return {"type": "star", "content": sequence(piece)}
    return {"type": "repeat", "min": least, "max": most or -1, "content": sequence(piece)}


def separated(piece: Piece, separator: Piece, least: int = 1, most: int | None = None) -> Piece:
    if most == 0:
        return ""
    rest = repeat(sequence(separator, piece), max(least - 1, 0), most and most - 1)
    return sequence(piece, rest) if least else optional(piece, rest)


def regex(pattern: str) -> Json:
    return {"type": "regex", "pattern": pattern}


def text(excludes: Iterable[str]) -> Json:
    given = dict.fromkeys(filter(None, excludes))
    # One that starts with another says nothing more, and xgrammar 0.1.32 cannot compile the pair.
    needed = [x for x in given if not any(x[:cut] in given for cut in range(1, len(x)))]
    return {"type": "any_text", "excludes": needed}


def json_value(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MAX_WHITESPACE}
