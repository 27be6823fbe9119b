"""Joining subschemas and telling them apart.

A flat node has no `$ref`, `allOf` or `const` of its own, and its `type` is a list.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import msgspec

from proxy.core.request import Json
from proxy.schema.compilers import BOUNDS
from proxy.schema.document import TYPES, Node
from proxy.schema.validation import fitting

LENGTHS = ("minLength", "maxLength")
COUNTS = ("minProperties", "maxProperties")
NUMERIC = (*BOUNDS, "multipleOf")
KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", *COUNTS),
    ),
    "array": (
        *("prefixItems", "items", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains"),
    ),
    "string": ("pattern", "format", *LENGTHS),
    "number": NUMERIC,
}
_LEAST = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_MOST = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def without(node: Json, *keys: str) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


def all_of(first: Node, second: Node) -> Node:
    if first is False or second is False:
        return False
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


def kinds_of(node: Json) -> list[str]:
    """The types that are written for a flat node: without `type`, those that it has rules for."""
    return node.get("type") or [kind for kind in KEYWORDS if node.keys() & KEYWORDS[kind]]


def matches(pattern: str, name: str) -> bool:
    return bool(fitting({"pattern": pattern}, [name]))


def member(node: Json, name: str) -> Node:
    """What an object's schema asks of one key's value. Patterns do not add to a key's own rule."""
    if name in node.get("properties", ()):
        rules = [node["properties"][name]]
    else:
        rules = [x for key, x in node.get("patternProperties", {}).items() if matches(key, name)]
    found: Node = reduce(all_of, rules) if rules else node.get("additionalProperties", True)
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
        elif key not in ("properties", "prefixItems"):
            clash(key)
            both = opened(both)
            if key == "patternProperties":
                both["additionalProperties"] = True
    if "properties" in both:
        names = first.get("properties", {}) | second.get("properties", {})
        one, other = _without_patterned(first), _without_patterned(second)
        both["properties"] = {n: all_of(member(one, n), member(other, n)) for n in names}
    if "prefixItems" in both:
        places = range(max(len(node.get("prefixItems", ())) for node in (first, second)))
        both["prefixItems"] = [all_of(_item(first, at), _item(second, at)) for at in places]
    for one, other in ((first, second), (second, first)):
        if "patternProperties" in one and "patternProperties" not in other:
            rest, keyed = other.get("additionalProperties", True), one["patternProperties"]
            both["patternProperties"] = {key: all_of(keyed[key], rest) for key in keyed}
    return False if [] in (both.get("type"), both.get("enum")) else both


def _without_patterned(node: Json) -> Json:
    """Patterns often lead back to a whole schema, so joining their rules in may never end."""
    return node | {"patternProperties": dict.fromkeys(node.get("patternProperties", ()), True)}


def _item(node: Json, at: int) -> Node:
    first = node.get("prefixItems", ())
    found: Node = first[at] if at < len(first) else node.get("items", True)
    return found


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
