"""Arguments as nested elements. xgrammar's own style for them refuses any object that is open."""

from proxy.core.request import Json
from proxy.formats.syntax import ElementSyntax
from proxy.grammar import tags
from proxy.grammar.parts import branches, constants, raw_string, undeclared, without_key_rules
from proxy.grammar.tags import Piece
from proxy.schema.document import Node
from proxy.schema.fit import Fitted

_DEPTH = 8
_KEY_CHARACTER = r"[^\s<>/]"


class Elements:
    def __init__(self, syntax: ElementSyntax, schema: Fitted) -> None:
        self._syntax = syntax
        self._open, self._close = syntax.prefix + "<", syntax.prefix + "</"
        self._schema = schema

    def members(self, node: Json, closer: str, path: str = "#", depth: int = 0) -> Piece:
        """An object's elements, which run up to `closer`."""
        declared = node.get("properties", {})
        others = undeclared(node, _KEY_CHARACTER + "+", _KEY_CHARACTER)
        if others and others[1] is True and not declared:
            return tags.optional(self._open, tags.regex(others[0]), ">", tags.text([closer]))
        pieces: list[Piece] = []
        for name, value in declared.items():
            piece = self._element(name, value, f"{path}/properties/{name}", depth)
            pieces.append(piece if name in node.get("required", ()) else tags.optional(piece))
        if others:
            further = self._element(
                tags.regex(others[0]), others[1], f"{path}/additionalProperties", depth
            )
            pieces.append(tags.repeat(further))
        return tags.sequence(*pieces)

    def _element(self, key: Piece, node: Node, path: str, depth: int) -> Json:
        closer = f"{self._close}{key}>" if isinstance(key, str) else self._close
        forms = (self._value(one, closer, path, depth + 1) for one in branches(self._schema, node))
        return tags.sequence(self._open, key, ">", tags.either(forms), self._close, key, ">")

    def _value(self, node: Json, closer: str, path: str, depth: int) -> Piece:
        kind = node.get("type")
        if values := constants(node):
            return tags.either(map(self._syntax.write, values))
        if kind == "string":
            return raw_string(node, self._syntax.prefix)
        if kind in ("integer", "number"):
            return tags.json_value(node)
        if node and depth > _DEPTH:
            self._schema.cannot(f"recursion or over {_DEPTH} levels, in this model's calls,", path)
        elif kind == "object":
            return self.members(without_key_rules(self._schema, node, path), closer, path, depth)
        elif kind == "array":
            return self._items(node, f"{path}/items", depth)
        return tags.text([closer])

    def _items(self, node: Json, path: str, depth: int) -> Piece:
        first, least = node.get("prefixItems", ()), node.get("minItems", 0)
        tail: Piece = ""
        if "items" in node:
            item, most = self._element("item", node["items"], path, depth), node.get("maxItems")
            tail = tags.repeat(item, max(least - len(first), 0), most and most - len(first))
        for at, given in reversed(list(enumerate(first))):
            pieces = self._element("item", given, path, depth), tail
            tail = tags.optional(*pieces) if at >= least else tags.sequence(*pieces)
        return tail
