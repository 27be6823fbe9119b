"""Models write `null` for an argument that they mean to leave out, and most schemas forbid it.

Such a member is removed, at any depth. One that any of its schemas lets be null stays.
"""

from typing import Any, TypeAlias

import msgspec

from proxy.schema.document import Node, SchemaError, export, read
from proxy.schema.validation import fitting, violation

Json: TypeAlias = dict[str, Any]

_FUEL = 100_000
"""Visits to subschemas. What lies beyond them stays as it was written."""


def without_nulls(schema: Json | None, arguments: str) -> str:
    """Arguments that fit already, or that are no JSON object, come back as they are."""
    if not schema or "null" not in arguments or violation(None, arguments):
        return arguments
    if violation(schema, arguments) is None:
        return arguments
    try:
        pruner = _Pruner(schema)
    except SchemaError:
        return arguments
    return msgspec.json.encode(pruner.prune(msgspec.json.decode(arguments))).decode()


class _Pruner:
    def __init__(self, document: Json) -> None:
        self._schema = read(document)
        self._nullable: dict[int, bool] = {}
        self._fuel = _FUEL

    def prune(self, value: Any, given: list[Node] | None = None) -> Any:
        if not isinstance(value, dict | list):
            return value
        nodes = self._applying([self._schema.root] if given is None else given)
        if isinstance(value, list):
            return [self.prune(item, self._items(nodes, at)) for at, item in enumerate(value)]
        kept = {}
        for key, member in value.items():
            declared = [node["properties"][key] for node in nodes if key in _properties(node)]
            self._fuel -= len(nodes)
            if member is not None or not declared or self._keeps_null(key, nodes, declared):
                others = [node.get("additionalProperties", True) for node in nodes]
                kept[key] = self.prune(member, declared or others)
        return kept

    def _applying(self, given: list[Node]) -> list[Json]:
        """These subschemas, and those that they refer to or branch into."""
        found: dict[int, Json] = {}
        pending = list(given)
        while pending and self._fuel > 0:
            self._fuel -= 1
            if isinstance(node := pending.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                pending += [x for key in ("allOf", "anyOf", "oneOf") for x in node.get(key, ())]
                pending += [self._schema.defs[node["$ref"]]] if "$ref" in node else []
        return [] if pending else list(found.values())

    def _items(self, nodes: list[Json], at: int) -> list[Node]:
        self._fuel -= len(nodes)
        leading = [node["prefixItems"][at] for node in nodes if node.get("prefixItems", ())[at:]]
        return leading or [node.get("items", True) for node in nodes]

    def _keeps_null(self, key: str, nodes: list[Json], declared: list[Node]) -> bool:
        """A required member stays too, so that the model is told of what it wrote."""
        if all(key in node.get("required", ()) for node in nodes if key in _properties(node)):
            return True
        for node in declared:
            if id(node) not in self._nullable:
                alone = export(node, self._schema.defs.__getitem__)
                self._nullable[id(node)] = bool(fitting(alone, [None]))
        return any(self._nullable[id(node)] for node in declared)


def _properties(node: Json) -> Json:
    properties: Json = node.get("properties", {})
    return properties
