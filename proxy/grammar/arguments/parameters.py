"""Arguments as one pair of tags for each parameter, in the order that the schema declares."""

from collections.abc import Iterator

from proxy.core.request import Json
from proxy.formats.pattern import fill
from proxy.formats.syntax import ParameterSyntax
from proxy.formats.syntax.base import dump
from proxy.grammar import tags
from proxy.grammar.parts import branches, constants, raw_string, undeclared
from proxy.grammar.tags import Piece
from proxy.schema.algebra import type_of
from proxy.schema.document import Node
from proxy.schema.fit import Fitted

_KEY_CHARACTER = r'[^\s<>"]'
_ANY_KEY = f"{_KEY_CHARACTER}+(?: {_KEY_CHARACTER}+)*"


def parameters(syntax: ParameterSyntax, schema: Fitted, node: Json) -> Piece:
    def parameter(key: Piece, value: Node) -> Json:
        before, _, after = syntax.open.partition("{key}")
        forms = (
            tags.sequence(fill(before, type=kind), key, fill(after, type=kind), written)
            for branch in branches(schema, value)
            for kind, written in _values(syntax, schema, branch)
        )
        return tags.sequence(tags.either(forms), syntax.close + syntax.after)

    pieces: list[Piece] = []
    for name, value in node.get("properties", {}).items():
        key = name.replace("&", "&amp;").replace('"', "&quot;") if syntax.escapes_keys else name
        piece = parameter(key, value)
        pieces.append(piece if name in node.get("required", ()) else tags.optional(piece))
    if others := undeclared(node, _ANY_KEY, _KEY_CHARACTER):
        pieces.append(tags.repeat(parameter(tags.regex(others[0]), others[1])))
    return tags.sequence(*pieces)


def _values(syntax: ParameterSyntax, schema: Fitted, node: Json) -> Iterator[tuple[str, Piece]]:
    """Each way to write a value, with its type attribute."""
    raw, other = syntax.types or ("", "")

    def attribute(kind: str) -> str:
        return raw if kind == "string" else other or kind.replace("integer", "number")

    if values := constants(node):
        for kind in dict.fromkeys(map(type_of, values)):
            alike = [value for value in values if type_of(value) == kind]
            spellings = list(map(str if kind == "string" else dump, alike))
            if kind in ("boolean", "null") and not syntax.types:
                spellings += map(repr, alike)  # As templates print them.
            yield attribute(kind), tags.either(spellings)
    elif node.get("type", "string") != "string":
        yield attribute(node["type"]), tags.json_value(schema.document(node))
    else:
        yield raw, raw_string(node, syntax.close.strip())
        if not node and syntax.types:
            for kind in ("null", "boolean", "number", "array", "object"):
                yield attribute(kind), tags.json_value({"type": kind})
