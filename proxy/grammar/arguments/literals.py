"""Arguments as Python's literals, or Gemma's.

A tag cannot refer to itself, so deep or recursive values are held to JSON, which the scanner reads
in their place. So are the values that only xgrammar's JSON knows how to restrict.
"""

import re
from collections.abc import Collection

from proxy.core.request import Json
from proxy.formats.syntax import GemmaSyntax, PythonSyntax
from proxy.formats.syntax.base import dump
from proxy.grammar import tags
from proxy.grammar.arguments.parts import branches, constants, raw_string, undeclared
from proxy.grammar.tags import Piece
from proxy.schema.document import Node
from proxy.schema.fit import Fitted

_DEPTH = 4
_BARE_KEY = r"[A-Za-z0-9_$@-]+"
_APOSTROPHES = r"""'(?:[^'\\\n]|\\['"\\nrt])*'"""
_ANY_VALUE = """
root ::= constant | "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? | string | list | dict
list ::= "[" (root (comma root)*)? "]"
dict ::= "{" (key root (comma key root)*)? "}"
"""
_PYTHON_RULES = r"""
constant ::= "True" | "False" | "None" | "true" | "false" | "null"
string ::= "'" ([^'\\\n] | escape)* "'" | "\"" ([^"\\\n] | escape)* "\""
escape ::= "\\" ['"\\nrt]
comma ::= ", "
key ::= string ": "
"""
_GEMMA_RULES = """
constant ::= "true" | "false" | "null"
string ::= {quote} ({text})* {quote}
comma ::= ","
key ::= {key} ":"
"""


class Literals:
    def __init__(self, syntax: PythonSyntax | GemmaSyntax, schema: Fitted, sort: bool) -> None:
        """`sort` puts keys in alphabetical order, in place of the schema's."""
        self._schema = schema
        self._sort = sort
        self._keywords = isinstance(syntax, PythonSyntax) and syntax.keywords
        self._gemma = syntax if isinstance(syntax, GemmaSyntax) else None
        self._comma = "," if self._gemma else ", "

    def arguments(self, node: Json) -> Piece:
        if self._keywords:
            return tags.sequence("(", self._members(node, "=", r"[A-Za-z_]\w*", 0), ")")
        return self._object(node, 0)

    def _object(self, node: Json, depth: int) -> Piece:
        colon = ":" if self._gemma else ": "
        return tags.sequence("{", self._members(node, colon, _BARE_KEY, depth), "}")

    def _members(self, node: Json, colon: str, any_key: str, depth: int) -> Piece:
        marks = ("'", '"') if colon == ": " else ("",)

        def member(key: Piece, value: Node) -> Json:
            return tags.sequence(key, colon, self._value(value, depth + 1))

        declared = node.get("properties", {})
        members = {
            key: member(tags.either([repr(key), dump(key)]) if marks[0] else key, declared[key])
            for key in (sorted(declared, key=str.lower) if self._sort else declared)
        }
        more: Piece = ""
        if others := undeclared(node, r"[^'\"\\\n]*" if marks[0] else any_key):
            more = member(tags.either(tags.sequence(x, others[0], x) for x in marks), others[1])
        return _listed(members, node.get("required", ()), more, self._comma)

    def _value(self, node: Node, depth: int) -> Piece:
        return tags.either(self._literal(one, depth) for one in branches(self._schema, node))

    def _literal(self, node: Json, depth: int) -> Piece:
        gemma = self._gemma
        if values := constants(node):
            spellings = [gemma.write] if gemma else [repr, dump]
            return tags.either(dict.fromkeys(spell(x) for spell in spellings for x in values))
        if not node:
            rules = _gemma_rules(gemma.quote) if gemma else _PYTHON_RULES
            return {"type": "grammar", "grammar": _ANY_VALUE + rules}
        kind, keywords = node["type"], node.keys() - {"type"}
        if kind == "string" and gemma:
            text = raw_string(self._schema, node, gemma.quote, "a string")
            return tags.sequence(gemma.quote, text, gemma.quote)
        if depth < _DEPTH and kind == "array" and "prefixItems" not in node:
            item = self._value(node["items"], depth + 1)
            items = tags.separated(item, self._comma, node.get("minItems", 0), node.get("maxItems"))
            return tags.sequence("[", items, "]")
        plain = keywords <= {"properties", "required", "additionalProperties"}
        if depth < _DEPTH and kind == "object" and plain:
            return self._object(node, depth)
        as_json = tags.json_value(self._schema.document(node))
        free_text = kind == "string" and not keywords
        return tags.either([tags.regex(_APOSTROPHES), as_json]) if free_text else as_json


def _gemma_rules(quote: str) -> str:
    text = (f"{dump(quote[:at])} [^{re.escape(char)}]" for at, char in enumerate(quote))
    return _GEMMA_RULES.format(quote=dump(quote), text=" | ".join(text), key=_BARE_KEY)


def _listed(members: dict[str, Json], required: Collection[str], more: Piece, comma: str) -> Piece:
    """Members with commas between them. One that is required tells which side a comma goes on."""
    if not required:
        choices = [*members.values(), *filter(None, [more])]
        most = None if more else len(members)
        return tags.separated(tags.either(choices), comma, 0, most)
    pieces: list[Piece] = []
    begun = False
    for name, piece in members.items():
        if name in required:
            pieces += [comma * begun, piece]
            begun = True
        else:
            pieces.append(tags.optional(comma, piece) if begun else tags.optional(piece, comma))
    return tags.sequence(*pieces, more and tags.repeat(tags.sequence(comma, more)))
