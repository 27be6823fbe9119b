"""What a tool's schema says about the type of one value.

References and alternatives are followed without recursion, and a schema that is malformed or
circular merely says nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from proxy.core.request import Json

_KINDS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
KINDS = frozenset(_KINDS.values())
_NO_LIMITS = {"type", "nullable", "anyOf", "oneOf", "$ref", "title", "description", "default"}


def kind_of(value: object) -> str:
    return _KINDS[type(value)]


class Shape:
    """Every schema that may apply at one place in the arguments."""

    __slots__ = ("_forked", "_kinds", "_nodes", "_root")

    def __init__(self, root: Json | None, nodes: Iterable[object] | None = None) -> None:
        self._root = root
        found: dict[int, Json] = {}
        waiting: list[object] = [root] if nodes is None else list(nodes)
        self._forked = sum(isinstance(node, dict) for node in waiting) > 1
        """Which of them applies depends on the rest of the arguments."""
        while waiting:
            node = waiting.pop()
            if isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                waiting += self._branches(node)
        self._nodes = list(found.values())
        self._kinds: frozenset[str] | None = None

    def _branches(self, node: Json) -> Iterator[object]:
        for keyword in ("anyOf", "oneOf", "allOf"):
            yield from _listed(node.get(keyword))
        yield from (node.get("then"), node.get("else"))
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            target: Any = self._root
            for step in unquote(reference).split("/")[1:]:
                if isinstance(target, list):
                    target = {str(index): member for index, member in enumerate(target)}
                target = _table(target).get(step.replace("~1", "/").replace("~0", "~"))
            yield target

    def member(self, key: str) -> Shape:
        named = []
        for node in self._nodes:
            if key in (properties := _table(node.get("properties"))):
                named += [properties[key]]
            else:
                named += [node.get("additionalProperties")]
                named += _table(node.get("patternProperties")).values()
        return Shape(self._root, named)

    def item(self) -> Shape:
        items = [node.get(keyword) for node in self._nodes for keyword in ("items", "prefixItems")]
        return Shape(self._root, [schema for item in items for schema in _listed(item)])

    def keys(self) -> set[str]:
        return {key for node in self._nodes for key in _table(node.get("properties"))}

    def says_nothing(self) -> bool:
        return not self._nodes

    def requires_keys(self) -> bool:
        return any(node.get("required") for node in self._nodes)

    def surely_takes(self, literal: str) -> bool:
        """Whether JSON of one of the `kinds` is valid here, whatever else the call holds."""
        unlimited = all(node.keys() <= _NO_LIMITS for node in self._nodes)
        return not self._forked and (unlimited or literal == "null")

    def choices(self) -> list[object]:
        """The values that `enum` and `const` name."""
        listed = [value for node in self._nodes for value in _listed(node.get("enum", []))]
        return listed + [node["const"] for node in self._nodes if "const" in node]

    def kinds(self) -> frozenset[str]:
        """The JSON types allowed here; none if the schema does not say."""
        if self._kinds is None:
            self._kinds = self._find_kinds()
        return self._kinds

    def _find_kinds(self) -> frozenset[str]:
        kinds = {kind_of(value) for value in self.choices()}
        for node in self._nodes:
            kinds.update(kind for kind in _listed(node.get("type")) if isinstance(kind, str))
            if "type" not in node:
                kinds.update(["object"] * ("properties" in node), ["array"] * ("items" in node))
            if node.get("nullable") is True and "type" in node:
                kinds.add("null")
        return KINDS & (kinds | {"integer"} if "number" in kinds else kinds)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}
