"""Joining subschemas and telling them apart.

A flat node has no `$ref`, `allOf` or `const` of its own, and its `type` is a list.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from proxy.core.request import Json
from proxy.schema.document import TYPES, Node

_LEAST = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_MOST = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def without(node: Json, *keys: str) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


def all_of(first: Node, second: Node) -> Node:
    if first is True or first == {} or first == second:
        return second
    return first if second is True or second == {} else {"allOf": [first, second]}


def any_of(branches: Iterable[Node]) -> Node:
    possible = [branch for branch in branches if branch is not False]
    return {"anyOf": possible} if len(possible) > 1 else possible[0] if possible else False


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value)) or ("number" if value % 1 else "integer")


def admits(node: Json, kind: str) -> bool:
    kinds = node.get("type", TYPES)
    return kind in kinds or (kind == "integer" and "number" in kinds)


def member(node: Json, name: str) -> Node:
    """What an object's schema asks of one key's value."""
    others = True if "patternProperties" in node else node.get("additionalProperties", True)
    found: Node = node.get("properties", {}).get(name, others)
    return found


def opened(node: Json) -> Json:
    """For a node that loses a keyword, and with it any keys that only that keyword declared."""
    node = without(node, "unevaluatedProperties", "unevaluatedItems")
    return {"additionalProperties": True, **node} if "properties" in node else node


def join(first: Node, second: Node, clash: Callable[[str], None]) -> Node:
    """The flat node for what fits two flat nodes. `clash` hears of a keyword that has to go."""
    if isinstance(first, bool) or isinstance(second, bool):
        return second if first is True else first if second is True else False
    both = first | second
    for key in [key for key in first if key in second and first[key] != second[key]]:
        one, other = first[key], second[key]
        if key == "type":
            both[key] = [kind for kind in TYPES if admits(first, kind) and admits(second, kind)]
        elif key == "enum":
            known = set(map(msgspec.json.encode, other))
            both[key] = [value for value in one if msgspec.json.encode(value) in known]
        elif key == "required":
            both[key] = list(dict.fromkeys([*one, *other]))
        elif key in _LEAST or key in _MOST:
            both[key] = (max if key in _LEAST else min)(one, other)
        elif key in ("items", "additionalProperties", "propertyNames"):
            both[key] = all_of(one, other)
        elif key != "properties":
            clash(key)
            both = opened(both)
    if "properties" in both:
        names = first.get("properties", {}) | second.get("properties", {})
        both["properties"] = {n: all_of(member(first, n), member(second, n)) for n in names}
    return False if [] in (both.get("type"), both.get("enum")) else both


def disjoint(nodes: Iterable[Node]) -> bool:
    """Whether `type` and `enum` alone show that no value fits two of these flat nodes."""
    kinds: Counter[str] = Counter()
    values: Counter[tuple[str, bytes]] = Counter()
    for node in nodes:
        if isinstance(node, bool):
            kinds.update(TYPES if node else ())
        elif "enum" in node:
            values.update({(type_of(value), msgspec.json.encode(value)) for value in node["enum"]})
        else:
            kinds.update(kind for kind in TYPES if admits(node, kind))
    once = all(count == 1 for count in (*kinds.values(), *values.values()))
    return once and not any(kind in kinds for kind, _ in values)


def own_keys(objects: Sequence[Json]) -> bool:
    """Whether each of these flat objects requires a key that the others forbid."""
    uses = Counter(name for node in objects for name in node["properties"])
    return all(
        node.get("additionalProperties") is False
        and "patternProperties" not in node
        and any(uses[name] == 1 and name in node["properties"] for name in node.get("required", ()))
        for node in objects
    )
