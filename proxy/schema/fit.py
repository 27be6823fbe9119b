"""Rewriting a schema so that a backend enforces all of what it is given.

Compilers skip keywords silently, and most of all those beside `$ref`, `enum`, `anyOf` or `allOf`.
So each subschema becomes one of: a `$ref`, an `enum`, an `anyOf`, or a single type with keywords
that the backend knows. What does not fit is left out, in a way that only lets more through. When
strict, that is an error, unless the grammar still gives the value its shape and the final check can
hold the rest.
"""

from collections.abc import Callable
from typing import cast

import msgspec

from proxy.core.request import Json
from proxy.schema import patterns, scalars
from proxy.schema.algebra import (
    COUNTS,
    KEYWORDS,
    admits,
    all_of,
    any_of,
    join,
    kinds_of,
    matches,
    member,
    opened,
    type_of,
    without,
)
from proxy.schema.compilers import GUIDANCE, OUTLINES, XGRAMMAR, Compiler
from proxy.schema.document import MAX_DEPTH, Node, SchemaError, export, levels, read
from proxy.schema.enforcement import Budget, Enforcement
from proxy.schema.exclusion import Exclusion
from proxy.schema.spelling import spelled
from proxy.schema.validation import fitting

_KEYED = "patternProperties"
_DEPENDENT = ("dependentRequired", "dependentSchemas")
_MAX_DEPENDENCIES = 4
"""Each one doubles an object's grammar."""
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
"""How the pattern starts that some versions of pydantic write for a `Decimal` in a string."""


class Fitted(Enforcement):
    """One schema, fitted to a backend. Its methods raise `SchemaError`."""

    def __init__(
        self,
        document: Node,
        backend: Compiler,
        budget: Budget,
        *,
        strict: bool,
        kind: str = "",
        warn: Callable[[str], None] | None = None,
    ) -> None:
        """`kind` is a type that the value must have in any case."""
        super().__init__(backend, budget, strict, warn)
        schema = read(document)
        if strict and schema.faults:
            raise SchemaError(schema.faults[0])
        self._given = dict(schema.defs)
        self._defs: dict[str, Node] = {}
        self._loops: dict[bytes, str] = {}
        self._open: list[tuple[Node, str]] = []
        self._cause = ""
        root = self._fit(all_of({"type": kind} if kind else True, schema.root), "#")
        if root is False and strict:
            raise SchemaError(f"allows no {kind or 'value'} at all{self._cause}")
        self.root = root or ({"type": kind} if kind else {})

    def document(self, node: Node | None = None, prefix: str = "d") -> Json:
        """A fitted subschema, or the whole, with the definitions that it needs."""
        document = export(self.root if node is None else node, self.definition, prefix)
        self.budget.spend(sum(map(len, levels(document.get("$defs")))))
        if self.backend is XGRAMMAR:
            document = cast(Json, spelled(document, self.lenient))
            for level in levels(document):
                self.budget.spend(len(level) // 10)
        return document

    def definition(self, pointer: str) -> Node:
        if pointer not in self._defs:
            self._defs[pointer] = self._fit(self._given[pointer], pointer)
            if self._defs[pointer] is False:
                self.defer("a `$ref` to a schema that no value fits", pointer)
        self.budget.spend()
        return self._defs[pointer] or {}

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
        self.budget.spend(len(node.get("properties", ())) * len(node.get(_KEYED, ())) // 10)
        own = without(node, "allOf", "$ref", "const")
        if isinstance(own.get("type"), str):
            own["type"] = [own["type"]]
        parts: list[Node] = []
        for key in node:  # Keys are written in the order in which the schema's text names them.
            if key == "properties":
                parts.append(own)
            elif key == "allOf":
                parts += (self._flatten(part, path) for part in node[key])
            elif key == "$ref":
                parts.append(self._flatten(self._given[node[key]], path))
            elif key == "const":
                parts.append({"enum": [node[key]]})
        flat: Node = True if "properties" in node else own
        for part in parts:
            flat = join(
                flat,
                part,
                lambda key: self.defer(f"two `{key}` for one value, as with `allOf`,", path),
            )
        return flat

    def _choose(self, node: Node, path: str) -> Node:
        if isinstance(node, bool):
            return {} if node else False
        if "enum" in node:
            return self._values(node)
        if "if" in node and node.keys() & {"then", "else"}:
            self.defer("`if`", path)
            node = opened(node)
        node = without(node, "if", "then", "else")
        if key := next((key for key in ("anyOf", "oneOf") if key in node), None):
            return self._branches(node, key, path)
        if self.strict and (expanded := _dependencies(node)):
            return self._fit(expanded, path)
        if "not" in node:
            exclusion, rest = self._exclusion(path), without(node, "not")
            narrowed = exclusion.none_of(rest, node["not"])
            if exclusion.exact:
                return self._fit(narrowed, path)
            self.defer("`not`", path)
            node = opened(rest)
        kinds = kinds_of(node)
        return any_of(self._typed(kind, node, path) for kind in kinds) if kinds else {}

    def _branches(self, node: Json, key: str, path: str) -> Node:
        rest = without(node, key)
        first = "properties" in node and [*node].index(key) < [*node].index("properties")
        branches = [all_of(x, rest) if first else all_of(rest, x) for x in _usable(node[key])]
        if key == "oneOf" and len(branches) > 1:
            branches = (exclusion := self._exclusion(path)).one_of(branches)
            if all(branch is False for branch in branches):
                self._cause = f": what fits one branch of the `oneOf` at {path} fits another"
            if not exclusion.exact:
                self.defer("`oneOf` with branches that may overlap", path)
        return any_of(self._fit(x, f"{path}/{key}/{at}") for at, x in enumerate(branches))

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

    def _exclusion(self, path: str) -> Exclusion:
        return Exclusion(lambda node: self._flatten(node, path), self.budget, self.strict)

    def _typed(self, kind: str, given: Json, path: str) -> Node:
        keys = KEYWORDS.get(kind.replace("integer", "number"), ())
        node = {"type": kind} | {key: given[key] for key in keys if key in given}
        match kind:
            case "object":
                return self._object(node, path)
            case "array":
                return self._array(node, path)
            case "string":
                return scalars.string(self, node, path)
            case "integer" | "number":
                return scalars.number(self, node, path)
        return node

    def _array(self, node: Json, path: str) -> Node:
        if node.get("maxItems", 2) < 2:
            node.pop("uniqueItems", None)
        self.drop(node, "uniqueItems", path)
        rest = node.pop("unevaluatedItems", True)
        rest = node.pop("items", self.drop(node, "contains", path) or rest)
        first: list[Node] = []
        for at, given in enumerate(node.pop("prefixItems", [])[: node.get("maxItems")]):
            first.append(self._fit(given, f"{path}/prefixItems/{at}"))
            if first[-1] is False:
                rest = first.pop()
                break
        items = self._fit(rest, f"{path}/items")
        if items is False:
            node["maxItems"] = min(len(first), node.get("maxItems", scalars.INT64))
        if node.get("minItems", 0) > node.get("maxItems", scalars.INT64):
            return False
        if first:
            node["prefixItems"] = first
        if not first or node.get("maxItems") != len(first):
            node["items"] = items or {}
        if first and "array.rest" not in self.backend.keywords:
            if node.get("minItems", 0) > len(first):
                self.drop(node, "prefixItems", path, " with more items after them")
                return node | {"items": {}}
            return without(node, "items")
        return node

    def _object(self, node: Json, path: str) -> Node:
        for key in _DEPENDENT:
            if node.pop(key, None):
                self.defer(f"`{key}` for more than {_MAX_DEPENDENCIES} keys", path)
                node = opened(node)
        if "unevaluatedProperties" in node:
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        self._names(node, path)
        declared, required = node.get("properties", {}), node.get("required", ())
        members = {
            name: self._fit(member(node, name), f"{path}/properties/{name}")
            for name in dict.fromkeys([*declared, *required])
        }
        least: int = max(len(required), node.get("minProperties", 0))
        if least > node.get("maxProperties", least) or any(members[x] is False for x in required):
            return False
        node["properties"] = {name: value for name, value in members.items() if value is not False}
        keyed = node.pop(_KEYED, None)
        # xgrammar allows no other keys unless it is told to, which would leave a map empty.
        if not node["properties"].keys() & declared or least > len(node["properties"]):
            node.setdefault("additionalProperties", not keyed)
        if isinstance(node.get("additionalProperties"), dict):
            others = self._fit(node["additionalProperties"], f"{path}/additionalProperties")
            node["additionalProperties"] = others or others is not False
        if keyed:
            self._keyed(node, keyed, path)
        if node.get("additionalProperties", False) is False:
            node.pop("propertyNames", None)
        elif len(members) > len(node["properties"]) or (members and "propertyNames" in node):
            self.defer("a rule for a named key beside one for any key", path)
        shut = node.get("additionalProperties") is False and _KEYED not in node
        if shut and least > len(node["properties"]):
            return False
        self.drop_unknown(node, COUNTS, path)
        if len(members) > 100:  # The compiler's work grows with their product.
            for key in COUNTS:
                self.drop(node, key, path, " beside over 100 properties")
        if self.backend is GUIDANCE and len(members) > len(required):
            for key in COUNTS:
                self.drop(node, key, path, " beside optional properties")
        if self.backend is OUTLINES:  # It forgets to bracket the alternatives of an empty schema.
            node["properties"] = {k: v or {"anyOf": [v]} for k, v in node["properties"].items()}
        # outlines takes `properties`, even empty, for all the keys there are.
        return node if shut or node["properties"] else without(node, "properties")

    def _names(self, node: Json, path: str) -> None:
        keys = self._flatten(node.pop("propertyNames", True), path)
        if keys in (True, {}, {"type": ["string"]}):
            return
        listed = keys.get("enum") if isinstance(keys, dict) else None
        named = [*node.get("properties", ()), *node.get("required", ())]
        names = [name for name in listed or named if type(name) is str]
        allowed = fitting(export(keys, self._given.__getitem__), names)
        node["properties"] = {name: member(node, name) for name in allowed}
        node["properties"] |= {name: False for name in named if name not in node["properties"]}
        rule = not listed and self._fit(all_of(keys, {"type": "string"}), path)
        if rule is False:
            if node.pop(_KEYED, None):
                self.defer(f"`{_KEYED}` beside `propertyNames`", path)
            node["additionalProperties"] = False
        elif _KEYED in node or not self._takes("propertyNames", node):
            self.defer("`propertyNames`", path)
        else:
            node["propertyNames"] = rule

    def _keyed(self, node: Json, given: Json, path: str) -> None:
        """A compiler takes a key for any one of the rules that it matches, not for them all."""
        others = node.get("additionalProperties", False)
        rules = {key: self._fit(rule, f"{path}/{_KEYED}/{key}") for key, rule in given.items()}
        usable = {key: rule for key, rule in rules.items() if rule is not False}
        if not self._takes(_KEYED, node) or any(
            patterns.obstacle_to_rewriting(key, escapes=True) for key in usable
        ):
            self.defer(f"`{_KEYED}`", path)
            node["additionalProperties"] = any_of([*usable.values(), _node(others)])
            return
        declared = any(matches(key, name) for key in rules for name in node["properties"])
        if len(rules) > 1 or others is not False or declared:
            self.defer(f"`{_KEYED}` beside other rules for the same keys", path)
        if usable:
            node[_KEYED] = {self.anchored(key): rule for key, rule in usable.items()}
            if others is not False and not node["properties"]:  # xgrammar would overlook it.
                node[_KEYED].setdefault(self.anchored(""), _node(others))

    def _takes(self, key: str, node: Json) -> bool:
        """Before 0.2.1, xgrammar forgets `properties` beside a rule for keys. Only the final check
        would notice."""
        alone = not (node.get("properties") or node.get("required"))
        return f"object.{key}" in self.backend.keywords and (alone or self.checked)


def _node(rule: Node) -> Node:
    return {} if rule is True else rule


def _dependencies(node: Json) -> Node:
    """A node with a few dependencies as alternatives: a key is absent, or has what it needs."""
    needs = [(key, {"required": names}) for key, names in node.get(_DEPENDENT[0], {}).items()]
    needs += node.get(_DEPENDENT[1], {}).items()
    if not 0 < len(needs) <= _MAX_DEPENDENCIES:
        return False
    (key, need), *_ = needs
    kind = next(kind for kind in _DEPENDENT if node.get(kind))
    rest = without(node, kind) | ({kind: others} if (others := without(node[kind], key)) else {})
    present = all_of({"type": "object", "required": [key]}, need)
    absent = {"type": kinds_of(node), "properties": {key: False}}
    return {"anyOf": [all_of(rest, present), all_of(rest, absent)]}


def _usable(branches: list[Node]) -> list[Node]:
    """A `Decimal` is a number or a string with lookahead, and the number can say it all."""
    nodes = [branch if isinstance(branch, dict) else {} for branch in branches]
    if not any(node.get("type") == "number" for node in nodes):
        return branches
    spelled = [node for node in nodes if node.get("pattern", "").startswith(_DECIMAL)]
    return [False if branch in spelled else branch for branch in branches]
