"""`oneOf` and `not`: keeping a subschema from the values that others take.

It is narrowed only by what is known to be all that sets it apart, so no valid value is lost.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from proxy.core.request import Json
from proxy.schema.algebra import admits, all_of, any_of, disjoint, kinds_of, member, without
from proxy.schema.document import TYPES, Node
from proxy.schema.enforcement import Budget

Way: TypeAlias = tuple[str, bool]
"""A key, and whether an object has it."""

_MAX_COMPARISONS = 100_000
_MAX_FORMS = 8
_OPENING = {"enum", "anyOf", "oneOf", "patternProperties", "propertyNames", "minProperties"}
_OPENING |= {"dependentRequired", "dependentSchemas"}
_UNNAMED = ("additionalProperties", "patternProperties")
_PLAIN = ("type", "properties", "required", "additionalProperties")


class Exclusion:
    def __init__(self, flatten: Callable[[Node], Node], budget: Budget, strict: bool) -> None:
        """Unless `strict`, no branch is dropped or split: `oneOf` is often meant as `anyOf`."""
        self._forms = range(_MAX_FORMS + 1) if strict else range(1, 2)
        self._flatten = flatten
        self._budget = budget
        self._members: dict[tuple[int, str], Node] = {}
        self.exact = True
        """Nothing that should be kept out fits what was narrowed."""

    def one_of(self, branches: list[Node]) -> list[Node]:
        """Branches for `anyOf`."""
        flat = list(map(self._flatten, branches))
        if disjoint(flat) or self._tagged(flat) or not self._affordable(flat, len(flat)):
            return branches
        return [
            all_of(branch, self._rule(flat[at], [*flat[:at], *flat[at + 1 :]]))
            for at, branch in enumerate(branches)
        ]

    def none_of(self, node: Json, barred: Node) -> Node:
        """A flat node, less what fits `barred`."""
        others = [flat := self._flatten(barred)]
        if isinstance(flat, dict) and "anyOf" in flat:
            others = [self._flatten(all_of(without(flat, "anyOf"), x)) for x in flat["anyOf"]]
        affordable = self._affordable([node, *others], len(others))
        return all_of(node, self._rule(node, others) if affordable else True)

    def _affordable(self, nodes: list[Node], times: int) -> bool:
        comparisons = times * sum(1 + len(_keys(x)) for x in nodes if isinstance(x, dict))
        if comparisons > _MAX_COMPARISONS:
            self.exact = False
        else:
            self._budget.spend(comparisons // 20)
        return self.exact

    def _tagged(self, flat: list[Node]) -> bool:
        """The usual case needs no look at each pair: all require one key, with own values."""
        objects = [x for x in flat if isinstance(x, dict) and x.get("type") == ["object"]]
        if len(objects) < len(flat):
            return False
        shared = set.intersection(*(set(node.get("required", ())) for node in objects))
        return any(disjoint(self._member(node, key) for node in objects) for key in sorted(shared))

    def _member(self, node: Json, key: str) -> Node:
        if (id(node), key) not in self._members:
            self._members[id(node), key] = self._flatten(member(node, key))
        return self._members[id(node), key]

    def _rule(self, one: Node, others: list[Node]) -> Node:
        """The keys that a value of `one` must have or lack, to fit none of the `others`."""
        forms: list[frozenset[Way]] = [frozenset()]
        for other in others:
            if self._apart(one, other):
                continue
            ways = self._ways(one, other)
            more = [
                form if form.intersection(ways or ()) else form | {(key, there)}
                for form in forms
                for key, there in ways or ()
                if (key, not there) not in form
            ]
            if ways is None or len(set(more)) not in self._forms:
                self.exact = False
            else:
                forms = list(dict.fromkeys(more))
        if forms == [frozenset()] or isinstance(one, bool):
            return True
        rest = [kind for kind in _written(one) if kind != "object"]
        return any_of([*map(_schema, forms), bool(rest) and {"type": rest}])

    def _apart(self, one: Node, other: Node) -> bool:
        """Whether nothing that is written for `one` fits `other`."""
        if isinstance(one, bool) or isinstance(other, bool):
            return one is False or other is False
        if disjoint([one | {"type": _written(one)}, other]):
            return True
        needs = other.get("required", ())
        return _meet_as_objects(one, other) and (
            any(not _may_write(one, key) for key in needs)
            or any(
                disjoint([self._member(one, key), self._member(other, key)])
                for key in [*one.get("required", ()), *needs]
            )
        )

    def _ways(self, one: Node, other: Node) -> list[Way] | None:
        """Every way for an object of `one` not to fit `other`. None if keys alone cannot say."""
        if isinstance(one, bool) or isinstance(other, bool) or not _meet_as_objects(one, other):
            return None
        if any(one.get(key) != value for key, value in without(other, *_PLAIN).items()):
            return None
        ways = [(x, False) for x in other.get("required", ()) if x not in one.get("required", ())]
        alike = all(one.get(key) == other.get(key) for key in _UNNAMED)
        free = other.get("additionalProperties", True) in (True, {})
        if "anyOf" in one or (_is_open(one) and not (alike or free)):
            return None
        for key in dict.fromkeys([*_keys(one), *_keys(other)]):
            mine, theirs = self._member(one, key), self._member(other, key)
            if _may_write(one, key) and theirs not in (True, {}, mine):
                if not disjoint([mine, theirs]):
                    return None
                ways.append((key, True))
        return ways


def _keys(node: Json) -> list[str]:
    return [*node.get("properties", ()), *node.get("required", ())]


def _meet_as_objects(one: Json, other: Json) -> bool:
    """Whether all that is written for `one`, and whose type `other` admits, is objects."""
    written = {"type": _written(one)}
    return [kind for kind in TYPES if admits(written, kind) and admits(other, kind)] == ["object"]


def _written(node: Json) -> Sequence[str]:
    undecided = "type" not in node and node.keys() & {"enum", "anyOf", "oneOf"}
    return TYPES if undecided else kinds_of(node) or TYPES


def _is_open(node: Json) -> bool:
    """Whether keys are written that the node does not name."""
    if node.keys() & _OPENING:
        return True
    declares = any(value is not False for value in node.get("properties", {}).values())
    others = node.get("additionalProperties", node.get("unevaluatedProperties", not declares))
    return others is not False


def _may_write(node: Json, key: str) -> bool:
    named = key in node.get("properties", ()) or key in node.get("required", ())
    return (named or _is_open(node)) and member(node, key) is not False


def _schema(form: frozenset[Way]) -> Node:
    absent = {key: False for key, there in sorted(form) if not there}
    present = [key for key, there in sorted(form) if there]
    return {"type": "object", "required": present, "properties": absent}
