"""Rewriting a schema so that a backend enforces all of what it is given.

Compilers skip keywords silently, and most of all those beside `$ref`, `enum`, `anyOf` or `allOf`.
So each subschema becomes one of: a `$ref`, an `enum`, an `anyOf`, or a single type with keywords
that the backend knows. What does not fit is an error when strict, and is otherwise left out, in a
way that only lets more through.
"""

import re
from dataclasses import dataclass
from math import ceil, floor

import msgspec

from proxy.core.request import Json
from proxy.schema import patterns
from proxy.schema.algebra import (
    admits,
    all_of,
    any_of,
    disjoint,
    join,
    member,
    opened,
    own_keys,
    type_of,
    without,
)
from proxy.schema.compilers import BOUNDS, GUIDANCE, OUTLINES, XGRAMMAR, Compiler
from proxy.schema.document import MAX_DEPTH, TYPES, Node, SchemaError, export, levels, read
from proxy.schema.validation import fitting

MAX_STEPS = 50_000

_LENGTHS = ("minLength", "maxLength")
_COUNTS = ("minProperties", "maxProperties")
_NUMERIC = (*BOUNDS, "multipleOf")
_KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", *_COUNTS),
    ),
    "array": (
        *("prefixItems", "items", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains"),
    ),
    "string": ("pattern", "format", *_LENGTHS),
    "number": _NUMERIC,
    "integer": _NUMERIC,
}
_LABELS = frozenset(["path", "file-path", "directory-path", "binary", "password"])
"""pydantic's formats for strings that may be anything."""
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
"""How the pattern starts that some versions of pydantic write for a `Decimal` in a string."""
_URL_LENGTH = 2083
"""pydantic bounds every URL by this, which no real value of any format comes near."""
_LINE_LENGTH = 256
_INT64 = 2**63 - 1024


@dataclass(slots=True)
class Budget:
    """The work left for one request. Joining branches can multiply a small schema."""

    steps: int = MAX_STEPS

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise SchemaError(f"takes the request past {MAX_STEPS} subschemas, once expanded")


class Fitted:
    """One schema, fitted to a backend. Its methods raise `SchemaError`."""

    def __init__(
        self, document: Node, backend: Compiler, budget: Budget, *, strict: bool, kind: str = ""
    ) -> None:
        """`kind` is a type that the value must have in any case."""
        schema = read(document)
        if strict and schema.faults:
            raise SchemaError(schema.faults[0])
        self._given = dict(schema.defs)
        self._backend = backend
        self.budget = budget
        self._strict = strict
        self._defs: dict[str, Node] = {}
        self._loops: dict[bytes, str] = {}
        self._open: list[tuple[Node, str]] = []
        root = self._fit(all_of({"type": kind} if kind else True, schema.root), "#")
        if root is False and strict:
            raise SchemaError(f"allows no {kind or 'value'} at all")
        self.root = root or ({"type": kind} if kind else {})

    def document(self, node: Node | None = None, prefix: str = "d") -> Json:
        """A fitted subschema, or the whole, with the definitions that it needs."""
        document = export(self.root if node is None else node, self.definition, prefix)
        self.budget.spend(sum(map(len, levels(document.get("$defs")))))
        return document

    def definition(self, pointer: str) -> Node:
        if pointer not in self._defs:
            self._defs[pointer] = self._fit(self._given[pointer], pointer)
            if self._defs[pointer] is False:
                self.cannot("a `$ref` to a schema that no value fits", pointer)
        self.budget.spend()
        return self._defs[pointer] or {}

    def cannot(self, what: str, path: str) -> None:
        if self._strict:
            raise SchemaError(f"uses {what} at {path}, which {self._backend.name} cannot enforce")

    def _fit(self, node: Node, path: str) -> Node:
        """False if no value fits."""
        if isinstance(node, dict) and node.keys() == {"$ref"}:
            return node
        if isinstance(node, dict) and node.keys() & {"$ref", "allOf"}:
            for outer, start in self._open:
                if outer == node:  # Folding a recursive `$ref` in would never end.
                    name = f"{start}/{len(self._loops)}"
                    pointer = self._loops.setdefault(msgspec.json.encode(node), name)
                    self._given[pointer] = node
                    return {"$ref": pointer}
        if len(self._open) > MAX_DEPTH:
            raise SchemaError(f"nests more than {MAX_DEPTH} levels deep, once expanded")
        self._open.append((node, path))
        fitted = self._choose(self._flatten(node, path), path)
        self._open.pop()
        return fitted

    def _flatten(self, node: Node, path: str) -> Node:
        self.budget.spend()
        if isinstance(node, bool):
            return node
        if node.get("not") in (True, {}):
            return False
        parts = list(node.get("allOf", ()))
        if "$ref" in node:
            parts.append(self._given[node["$ref"]])
        if "const" in node:
            parts.append({"enum": [node["const"]]})
        own = without(node, "allOf", "$ref", "const")
        if isinstance(own.get("type"), str):
            own["type"] = [own["type"]]
        flat: Node = own
        for part in parts:
            flat = join(
                flat,
                self._flatten(part, path),
                lambda key: self.cannot(f"two `{key}` for one value, as with `allOf`,", path),
            )
        return flat

    def _choose(self, node: Node, path: str) -> Node:
        if isinstance(node, bool):
            return {} if node else False
        if "enum" in node:
            return self._values(node)
        for key in ("not", "if"):
            if self._drop(node, key, path):
                node = opened(node)
        node = without(node, "then", "else")
        for key in ("anyOf", "oneOf"):
            if key in node:
                branches = [all_of(without(node, key), branch) for branch in _usable(node[key])]
                if key == "oneOf" and len(branches) > 1:
                    branches = self._exclusive(branches, path)
                return any_of(self._fit(b, f"{path}/{key}/{at}") for at, b in enumerate(branches))
        kinds = node.get("type") or [k for k in _KEYWORDS if node.keys() & _KEYWORDS[k]][:1]
        return any_of(self._typed(kind, node, path) for kind in kinds) if kinds else {}

    def _values(self, node: Json) -> Node:
        self.budget.spend(len(node["enum"]) // 10)
        values = [value for value in node["enum"] if admits(node, type_of(value))]
        if rest := without(node, "enum", "type"):
            others = export(rest, self._given.__getitem__)
            self.budget.spend(len(msgspec.json.encode(others)) // 10)
            values = fitting(others, values)
        # Some compilers want the type too.
        kinds = set(map(type_of, values))
        return bool(values) and ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {
            "enum": values
        }

    def _exclusive(self, branches: list[Node], path: str) -> list[Node]:
        """`oneOf` is `anyOf` where no value fits two branches."""
        flat = [self._flatten(branch, path) for branch in branches]
        if disjoint(flat):
            return branches
        tagged = [isinstance(node, dict) and "properties" in node for node in flat]
        objects = [node for node in flat if isinstance(node, dict) and "properties" in node]
        kinds = {"type": [kind for kind in TYPES if any(admits(node, kind) for node in objects)]}
        if objects and disjoint([kinds, *(n for n, t in zip(flat, tagged, strict=True) if not t)]):
            if own_keys(objects):
                return branches
            for name in objects[0]["properties"]:
                if disjoint(self._flatten(member(node, name), path) for node in objects):
                    # pydantic leaves a discriminator optional when it has a default.
                    return [
                        all_of(branch, {"required": [name]} if tag else True)
                        for branch, tag in zip(branches, tagged, strict=True)
                    ]
        self.cannot("`oneOf` with branches that may overlap", path)
        return branches

    def _typed(self, kind: str, given: Json, path: str) -> Node:
        node = {"type": kind} | {key: given[key] for key in _KEYWORDS.get(kind, ()) if key in given}
        match kind:
            case "object":
                return self._object(node, path)
            case "array":
                return self._array(node, path)
            case "string":
                return self._string(node, path)
            case "integer" | "number":
                return self._number(node, path)
        return node

    def _drop(self, node: Json, key: str, path: str, where: str = "") -> bool:
        if key not in node:
            return False
        self.cannot(f"`{key}`{where}", path)
        del node[key]
        return True

    def _drop_unknown(self, node: Json, keys: tuple[str, ...], path: str) -> None:
        for key in keys:
            if f"{node['type']}.{key}" not in self._backend.keywords:
                self._drop(node, key, path)

    def _number(self, node: Json, path: str) -> Node:
        if node["type"] == "integer":
            _whole_bounds(node)
            if node.get("multipleOf") == 1:
                del node["multipleOf"]
            if not self._backend.keywords:
                # zod writes JavaScript's safe range on every integer.
                node = {k: v for k, v in node.items() if k not in BOUNDS or abs(v) < 2**53 - 1}
        self._drop_unknown(node, _NUMERIC, path)
        lows = [node[key] for key in ("minimum", "exclusiveMinimum") if key in node]
        highs = [node[key] for key in ("maximum", "exclusiveMaximum") if key in node]
        if self._backend is XGRAMMAR:
            step = node.get("multipleOf", 1)
            if lows or highs or step > 1024 or step % 1:
                self._drop(node, "multipleOf", path, " beside a bound, or above 1024,")
        if lows and highs:
            if max(lows) > min(highs):
                return False
            if max(lows) == min(highs):
                return False if node.keys() & BOUNDS[2:] else {"enum": [max(lows)]}
            if min(highs) - max(lows) < 1e-5:  # xgrammar writes six decimals.
                self.cannot("a `minimum` and a `maximum` this close", path)
                return without(node, *BOUNDS)
        return node

    def _string(self, node: Json, path: str) -> Node:
        if node.get("minLength", 0) > node.get("maxLength", _INT64):
            return False
        full = self._backend.full_patterns
        name = node.pop("format", None)
        if "pattern" not in node and re.fullmatch(r"uuid[1-8]", name or ""):
            node["pattern"] = _UUID.replace("V", name[-1])
        if "pattern" in node:
            piece = patterns.obstacle(node["pattern"], unicode_classes=full, in_json=not full)
            # zod spells out each format as a pattern beside it, so either of the two will do.
            if piece and name in self._backend.formats:
                del node["pattern"]
            elif piece:
                self._drop(node, "pattern", path, f" with {piece}")
            elif not full:
                node["pattern"] = patterns.anchored(node["pattern"])
        if name and "pattern" not in node and name not in _LABELS:
            if name in self._backend.formats:
                node["format"] = name
            else:
                self.cannot(f"`format` {name!r}", path)
        least, most = node.get("minLength", 0), node.get("maxLength", _URL_LENGTH)
        if not least:
            node.pop("minLength", None)
        if "format" in node and least <= 1 and most >= _URL_LENGTH:
            return without(node, *_LENGTHS)
        # In xgrammar a string with a length can hold no escape, so no quote and no line break.
        prose = not self._strict and most > _LINE_LENGTH
        if not full and (prose or node.keys() & {"pattern", "format"}):
            for key in _LENGTHS:
                self._drop(node, key, path, " beside `pattern` or `format`")
        return node

    def _array(self, node: Json, path: str) -> Node:
        if node.get("maxItems", 2) < 2:
            node.pop("uniqueItems", None)
        self._drop(node, "uniqueItems", path)
        rest = node.pop("unevaluatedItems", True)
        rest = node.pop("items", self._drop(node, "contains", path) or rest)
        first: list[Node] = []
        for at, given in enumerate(node.pop("prefixItems", [])[: node.get("maxItems")]):
            first.append(self._fit(given, f"{path}/prefixItems/{at}"))
            if first[-1] is False:
                rest = first.pop()
                break
        items = self._fit(rest, f"{path}/items")
        if items is False:
            node["maxItems"] = min(len(first), node.get("maxItems", _INT64))
        if node.get("minItems", 0) > node.get("maxItems", _INT64):
            return False
        if first:
            node["prefixItems"] = first
        if not first or node.get("maxItems") != len(first):
            node["items"] = items or {}
        if first and "array.rest" not in self._backend.keywords:
            if node.get("minItems", 0) > len(first):
                self._drop(node, "prefixItems", path, " with more items after them")
                return node | {"items": {}}
            return without(node, "items")
        return node

    def _object(self, node: Json, path: str) -> Node:
        for key in ("dependentRequired", "dependentSchemas"):
            if self._drop(node, key, path):
                node = opened(node)
        if "unevaluatedProperties" in node:
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        self._keys(node, path)
        declared, required = node.get("properties", {}), node.get("required", ())
        members = {
            name: self._fit(member(node, name), f"{path}/properties/{name}")
            for name in dict.fromkeys([*declared, *required])
        }
        least: int = max(len(required), node.get("minProperties", 0))
        if least > node.get("maxProperties", least) or any(members[x] is False for x in required):
            return False
        node["properties"] = {name: value for name, value in members.items() if value is not False}
        # xgrammar allows no other keys unless it is told to, which would leave a map empty.
        if not declared or node.get("minProperties", 0) > len(members):
            node.setdefault("additionalProperties", "patternProperties" not in node)
        if isinstance(node.get("additionalProperties"), dict):
            others = self._fit(node["additionalProperties"], f"{path}/additionalProperties")
            node["additionalProperties"] = others or others is not False
        shut = node.get("additionalProperties") is False and "patternProperties" not in node
        if shut:
            node.pop("propertyNames", None)
            if least > len(node["properties"]):
                return False
        elif not node["properties"]:
            node.setdefault("additionalProperties", False)
        self._drop_unknown(node, _COUNTS, path)
        if len(members) > 100:  # The compiler's work grows with their product.
            for key in _COUNTS:
                self._drop(node, key, path, " beside over 100 properties")
        if self._backend is GUIDANCE and len(members) > len(required):
            for key in _COUNTS:
                self._drop(node, key, path, " beside optional properties")
        if self._backend is OUTLINES:  # It forgets to bracket the alternatives of an empty schema.
            node["properties"] = {k: v or {"anyOf": [v]} for k, v in node["properties"].items()}
        # outlines takes `properties`, even empty, for all the keys there are.
        return node if shut or node["properties"] else without(node, "properties")

    def _keys(self, node: Json, path: str) -> None:
        named = bool(node.get("properties") or node.get("required"))
        keys = self._flatten(node.pop("propertyNames", True), path)
        if isinstance(keys, dict) and "enum" in keys and "patternProperties" not in node:
            node["properties"] = {
                key: member(node, key) for key in keys["enum"] if type(key) is str
            }
            node["additionalProperties"] = False
        elif keys not in (True, {}, {"type": ["string"]}):
            node["propertyNames"] = self._fit(all_of(keys, {"type": "string"}), path)
            if named or "patternProperties" in node or node["propertyNames"] is False:
                self._drop(node, "propertyNames", path, " beside other rules for keys")
            self._drop_unknown(node, ("propertyNames",), path)
        if given := node.pop("patternProperties", None):
            (pattern, value), *more = given.items()
            piece = patterns.obstacle(pattern, unicode_classes=False, in_json=True)
            known = "object.patternProperties" in self._backend.keywords
            value = self._fit(value, f"{path}/patternProperties/{pattern}")
            if more or named or piece or not known or value is False:
                self.cannot("`patternProperties`", path)
                node["additionalProperties"] = True
            else:
                node["patternProperties"] = {patterns.anchored(pattern): value}


def _usable(branches: list[Node]) -> list[Node]:
    """A `Decimal` is a number or a string with lookahead, and the number can say it all."""
    nodes = [branch if isinstance(branch, dict) else {} for branch in branches]
    if not any(node.get("type") == "number" for node in nodes):
        return branches
    spelled = [node for node in nodes if node.get("pattern", "").startswith(_DECIMAL)]
    return [False if branch in spelled else branch for branch in branches]


def _whole_bounds(node: Json) -> None:
    """Compilers want an integer's bounds whole, and within 64 bits."""
    if "exclusiveMinimum" in node:
        least = floor(node.pop("exclusiveMinimum")) + 1
        node["minimum"] = max(least, node.get("minimum", least))
    if "exclusiveMaximum" in node:
        most = ceil(node.pop("exclusiveMaximum")) - 1
        node["maximum"] = min(most, node.get("maximum", most))
    for key, whole in (("minimum", ceil), ("maximum", floor)):
        if key in node:
            node[key] = max(-_INT64, min(_INT64, whole(node[key])))
