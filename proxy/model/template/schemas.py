"""A client's schema, rewritten for a reader. It may be malformed, and keeps its annotations."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from proxy.core.request import Json

_DATA = {"default", "const", "enum", "examples", "example", "dependentRequired"}
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", *_DEFINITIONS}
_IDLE = {"$schema", "$id", "$comment"}
_MAX_INLINED = 32_000
"""Characters, since a few references that repeat one another can stand for gigabytes."""
_MAX_DEPTH = 8


def map_subschemas(schema: Json, change: Callable[[Json, str], Json]) -> Json:
    """A copy with each subschema changed. `change` is also told the key that it stands under."""

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [visit(member, key) for member in value]
        return change(value, key) if isinstance(value, dict) else value

    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: visit(member, name) for name, member in value.items()}
        elif key not in _DATA:
            copy[key] = visit(value, key)
    return copy


def essence(schema: Json, name: str = "") -> Json:
    """Without what generators add to every schema, and a model need not be told."""

    def idle(key: str, value: Any) -> bool:
        if key == "title" and isinstance(value, str):
            # Such a title is the name of a class, or the property's name once more.
            return " " not in value or _letters(value) == _letters(name)
        if key == "additionalProperties":
            return isinstance(value, bool) or value == {}
        return key in _IDLE or value is None or value == "" or (key == "required" and not value)

    kept = {key: value for key, value in schema.items() if key == "const" or not idle(key, value)}
    return map_subschemas(kept, essence)


def inlined(root: Json) -> Json:
    """With each `$ref` replaced by its target, and "this or null" written as `nullable`.

    A reference that leads back to itself stays, as do those past the limits. Then so do `$defs`.
    """
    left, whole = _MAX_INLINED, True

    def visit(schema: Json, trail: tuple[str, ...]) -> Json:
        nonlocal left, whole
        schema = _unwrapped(schema)
        if isinstance(pointer := schema.get("$ref"), str):
            target = _find(root, pointer)
            rest = {key: value for key, value in schema.items() if key != "$ref"}
            if left > 0 and len(trail) < _MAX_DEPTH and pointer not in trail and target is not None:
                left -= len(str(target))
                if (merged := _merged(target, rest)) is not None:
                    return visit(merged, (*trail, pointer))
            whole = False
        return map_subschemas(schema, lambda child, _: visit(child, trail))

    result = visit({key: value for key, value in root.items() if key not in _DEFINITIONS}, ("#",))
    return result if whole else result | {key: root[key] for key in _DEFINITIONS if key in root}


def _unwrapped(schema: Json) -> Json:
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(members := schema.get(key), list):
            real = [member for member in members if key == "allOf" or member != {"type": "null"}]
            if len(real) == 1 and isinstance(real[0], dict):
                rest = {name: value for name, value in schema.items() if name != key}
                rest |= {"nullable": True} if len(members) > 1 else {}
                return _merged(real[0], rest) or schema
    return schema


def _merged(inner: Json, outer: Json) -> Json | None:
    """None if both give one keyword different values."""
    differing = {key for key in inner.keys() & outer.keys() if inner[key] != outer[key]}
    if differing - {"description", "title", "default"}:
        return None
    both = "description" in differing
    words = {"description": f"{outer['description']} {inner['description']}"} if both else {}
    return inner | outer | words


def _find(root: Json, pointer: str) -> Json | None:
    target: Any = root if pointer.startswith("#/") else None
    for step in unquote(pointer).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()
