"""Reading a client's JSON Schema into one bounded, well-formed shape.

A `Schema` is draft 2020-12, holds only keywords that restrict values, and refers to nothing but its
own `defs`. Native compilers and validators see nothing else, since some schemas crash or hang them.
Nothing is ever fetched.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

from proxy.core.request import Json
from proxy.schema.patterns import portable

Node: TypeAlias = Json | bool

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 60
"""Levels of JSON. vLLM refuses more than 64, and forced calls add a few."""
MAX_NODES = 10_000
MAX_PROPERTIES = 1000
MAX_VALUES = 5000
MAX_PATTERNS = 256
MAX_REFS = 500
MAX_CHAIN = 32

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ONE = {"items", "contains", "unevaluatedItems", "not", "if", "then", "else"}
_ONE |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_LISTED = {"allOf", "anyOf", "oneOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}


class SchemaError(Exception):
    """Why a schema cannot be used. The message completes "The schema ..."."""


@dataclass(frozen=True, slots=True)
class Schema:
    root: Node
    defs: dict[str, Node]
    """By the pointer that the client wrote, which is also what a `$ref` holds."""
    faults: tuple[str, ...]
    """What could not be read and was left out, in the words of a `SchemaError`."""


def read(document: Node) -> Schema:
    """Raises `SchemaError` for a schema that is over a limit."""
    if deeper_than(document, MAX_DEPTH):
        raise SchemaError(f"nests more than {MAX_DEPTH} levels deep")
    reader = _Reader(document)
    root = reader.visit(document, "#")
    defs: dict[str, Node] = {}
    while reader.pending:
        pointer, target = reader.pending.pop()
        defs[pointer] = reader.visit(target, pointer)
    lengths: dict[str, int] = {}
    for pointer in defs:
        _chain({"$ref": pointer}, defs, lengths, ())
    return Schema(root, defs, tuple(reader.faults))


def export(root: Node, definition: Callable[[str], Node], prefix: str = "d") -> Json:
    """One document: `root` and the definitions that it reaches, numbered after `prefix`."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def rename(node: Node, _: str = "") -> Node:
        if isinstance(node, bool):
            return node
        node = map_children(node, "", rename)
        if pointer := node.get("$ref"):
            if pointer not in names:
                names[pointer] = f"{prefix}{len(names)}"
                pending.append(pointer)
            node["$ref"] = f"#/$defs/{names[pointer]}"
        return node

    document = rename(root)
    if isinstance(document, bool):
        return {} if document else {"not": {}}
    for pointer in pending:
        document.setdefault("$defs", {})[names[pointer]] = rename(definition(pointer))
    return document


def map_children(node: Json, path: str, change: Callable[[Any, str], Node]) -> Json:
    """A copy of `node` with each of its subschemas changed."""
    copy = dict(node)
    for key, value in node.items():
        if key in _ONE:
            copy[key] = change(value, f"{path}/{key}")
        elif key in _LISTED:
            copy[key] = [change(child, f"{path}/{key}/{at}") for at, child in enumerate(value)]
        elif key in _NAMED:
            copy[key] = {name: change(value[name], f"{path}/{key}/{name}") for name in value}
    return copy


def deeper_than(value: Any, limit: int) -> bool:
    return any(depth >= limit for depth, _ in enumerate(levels(value)))


def levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays of a JSON value, one level of nesting at a time."""
    level = [value]
    while level := [member for member in level if isinstance(member, (dict, list))]:
        yield level
        level = [x for held in level for x in (held.values() if isinstance(held, dict) else held)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return value in TYPES or (_is_names(value) and bool(value) and set(value) <= set(TYPES))


_SHAPES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys([*_ONE, "const"], lambda value: True),
    **dict.fromkeys([*_LISTED, "enum"], lambda value: isinstance(value, list) and bool(value)),
    **dict.fromkeys(_NAMED, lambda value: isinstance(value, dict)),
    **dict.fromkeys(["$ref", "pattern", "format"], lambda value: isinstance(value, str)),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _is_number),
    **dict.fromkeys(["minLength", "maxLength", "minProperties", "maxProperties"], _is_count),
    **dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], _is_count),
    **dict.fromkeys(["$dynamicRef", "$recursiveRef"], lambda value: False),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _is_names,
    "dependentRequired": lambda value: (
        isinstance(value, dict) and all(map(_is_names, value.values()))
    ),
    "type": _is_type,
}


class _Reader:
    def __init__(self, document: Node) -> None:
        self.pending: list[tuple[str, Any]] = []
        self.faults: list[str] = []
        self._document = document
        self._anchors: dict[str, Json] | None = None
        self._seen: set[str] = set()
        self._counts: dict[str, int] = {}

    def visit(self, given: Any, path: str) -> Node:
        self._count("subschemas", 1, MAX_NODES)
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self.faults.append(f"has something other than a schema at {path}")
            return True
        node: Json = {}
        for key, value in _modern(given).items():
            if key in _SHAPES and _SHAPES[key](value):
                node[key] = list(dict.fromkeys(value)) if key == "required" else value
            elif key in _SHAPES:
                self.faults.append(f"has an unusable `{key}` at {path}")
        if len({*node.get("properties", ()), *node.get("required", ())}) > MAX_PROPERTIES:
            raise SchemaError(f"has more than {MAX_PROPERTIES} properties at {path}")
        self._count("enum values", len(node.get("enum", ())), MAX_VALUES)
        patterns = ("pattern" in node) + len(node.get("patternProperties", ()))
        self._count("patterns", patterns, MAX_PATTERNS)
        if "$ref" in node and not self._refer(node["$ref"]):
            why = "points to nothing" if node.pop("$ref").startswith("#") else "is not local"
            self.faults.append(f"has a `$ref` at {path} that {why}")
        node = map_children(node, path, self.visit)
        # OpenAPI's spelling, which schemas made from API descriptions keep.
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node

    def _count(self, what: str, more: int, limit: int) -> None:
        self._counts[what] = self._counts.get(what, 0) + more
        if self._counts[what] > limit:
            raise SchemaError(f"has more than {limit} {what}")

    def _refer(self, pointer: str) -> bool:
        if pointer not in self._seen:
            target = self._find(pointer)
            if target is None:
                return False
            self._count("`$ref` targets", 1, MAX_REFS)
            self._seen.add(pointer)
            self.pending.append((pointer, target))
        return True

    def _find(self, pointer: str) -> Any:
        if pointer != "#" and not pointer.startswith("#/"):
            if self._anchors is None:
                self._anchors = _anchors(self._document)
            return self._anchors.get(pointer)
        target: Any = self._document
        for step in unquote(pointer).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def _anchors(document: Node) -> dict[str, Json]:
    """Subschemas by their own names. TypeBox writes recursion this way."""
    return {
        prefix + node[key]: node
        for level in levels(document)
        for node in level
        for key, prefix in (("$id", ""), ("$anchor", "#"))
        if isinstance(node, dict) and isinstance(node.get(key), str) and node[key]
    }


def _modern(given: Json) -> Json:
    """The same schema without the spellings of older drafts, and without idle keywords."""
    node = dict(given)
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if members := node.pop("items"):
            node["prefixItems"] = members
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    if isinstance(dependencies := node.get("dependencies"), dict):
        for key, listed in (("dependentRequired", True), ("dependentSchemas", False)):
            if part := {k: v for k, v in dependencies.items() if isinstance(v, list) == listed}:
                node[key] = part
    for key, value in node.items():
        if type(value) is float and value.is_integer() and _SHAPES.get(key) is _is_count:
            node[key] = int(value)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = portable(pattern)
        # zod's pattern says whether a time has seconds and an offset, which the format demands.
        if node.get("format") in ("time", "date-time") and pattern[:1] + pattern[-1:] == "^$":
            del node["format"]
    # Serializers of typed languages write null for what is unset.
    return {key: value for key, value in node.items() if value is not None or key == "const"}


def _chain(node: Node, defs: dict[str, Node], known: dict[str, int], trail: tuple[str, ...]) -> int:
    """How many subschemas in a row apply to one value. `trail` has a member for each so far."""
    if isinstance(node, bool):
        return 0
    below = [0]

    def measure(child: Node, _: str) -> Node:
        below.append(1 + _chain(child, defs, known, (*trail, "")))
        return child

    if len(trail) <= MAX_CHAIN:
        map_children({key: node[key] for key in _IN_PLACE & node.keys()}, "", measure)
        if pointer := node.get("$ref"):
            if pointer in trail:
                raise SchemaError(f"has a `$ref` to {pointer} that only leads back to itself")
            if pointer not in known:
                known[pointer] = _chain(defs[pointer], defs, known, (*trail, pointer))
            below.append(1 + known[pointer])
    if len(trail) + max(below) > MAX_CHAIN:
        raise SchemaError(f"has a `$ref` chain of more than {MAX_CHAIN} steps")
    return max(below)
