"""The values of a fitted schema as EBNF, in JSON or in a notation like it.

Each subschema and each `$ref` is one rule, so a grammar is as large as its schema, at any depth.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from proxy.core.request import Json
from proxy.formats.syntax.base import dump
from proxy.grammar.ebnf import EMPTY, Rules
from proxy.grammar.numbers import numbers
from proxy.grammar.parts import confined, constants, undeclared
from proxy.schema.algebra import any_of
from proxy.schema.document import TYPES, Node
from proxy.schema.enforcement import Budget
from proxy.schema.regex import atom_for, chars, times

_ANY: list[Node] = [{"type": kind} for kind in TYPES if kind != "integer"]
_PLAIN = r'[^"\\\x00-\x1f]'
_ESCAPE = r'\\(["\\/bfnrt]|u[0-9a-fA-F][0-9a-fA-F][0-9a-fA-F][0-9a-fA-F])'


@dataclass(frozen=True, slots=True)
class Keys:
    """How an object's keys are written."""

    colon: str
    quotes: tuple[str, ...]
    character: str
    """A regex for one, in a key that the schema does not name."""


class Values:
    """JSON, for a schema that is spelled for it. A subclass is another notation."""

    comma = ","
    keys = Keys(":", ('"',), _PLAIN)

    def __init__(
        self, rules: Rules, definition: Callable[[str], Node], budget: Budget, spaces: int = 0
    ) -> None:
        """Up to `spaces` whitespace characters may stand between tokens."""
        self._rules = rules
        self._definition = definition
        self._budget = budget
        self._space = rules.rule(rules.repeat(r"[ \n\t]", 0, spaces)) if spaces else ""
        self._comma = self._spaced(self.comma)

    def value(self, node: Node) -> str:
        rules = self._rules
        self._budget.spend()
        if isinstance(node, bool) or not node.keys() - {"$defs"}:
            return rules.later((self, ""), lambda: self.value(any_of(_ANY)))
        if pointer := node.get("$ref"):
            return rules.later((self, pointer), lambda: self.value(self._definition(pointer)))
        if "anyOf" in node:
            return rules.either(map(self.value, node["anyOf"]))
        if values := constants(node):
            return rules.either(dump(text) for value in values for text in self._constant(value))
        match node["type"]:
            case "object":
                return self._bracketed("{", self._members(node, self.keys), "}")
            case "array":
                return self._bracketed("[", self._items(node), "]")
            case "string":
                return self._string(node)
        if "multipleOf" in node:
            return self._multiples(node["multipleOf"])
        return rules.pattern(numbers(node))

    def _constant(self, value: Any) -> list[str]:
        return [dump(value)]

    def _string(self, node: Json) -> str:
        rules, quote = self._rules, dump('"')
        if "pattern" in node:
            return rules.rule(f"{quote} {rules.pattern(node['pattern'])} {quote}")
        plain = atom_for(chars(_PLAIN))
        if node.keys() & {"minLength", "maxLength"}:
            text = rules.repeat(plain, node.get("minLength", 0), node.get("maxLength"))
            return rules.rule(f"{quote} {text} {quote}")
        return rules.rule(f"{quote} {rules.pattern(f'{_PLAIN}*({_ESCAPE}{_PLAIN}*)*')} {quote}")

    def _key(self, name: str, keys: Keys) -> str:
        forms = {"": name, "'": repr(name), '"': dump(name)}
        return self._rules.either(dump(forms[quote]) for quote in keys.quotes)

    def _keys_like(self, node: Json, keys: Keys) -> str:
        """The keys that fit a schema for strings."""
        if any(keys.quotes):
            return self.value(node)
        if "anyOf" in node or "$ref" in node:
            inner = node.get("anyOf") or [self._definition(node["$ref"])]
            return self._rules.either(self._keys_like(x, keys) for x in inner)
        if "enum" in node:
            return self._rules.either(map(dump, node["enum"]))
        any_key = keys.character + times(node.get("minLength", 1), node.get("maxLength"))
        return self._rules.pattern(confined(node.get("pattern", any_key), keys.character))

    def _orders(self, names: list[str]) -> list[list[str]]:
        return [names]

    def _spaced(self, mark: str) -> str:
        return f"{self._space} {dump(mark)} {self._space}".strip()

    def _bracketed(self, opener: str, inside: str, closer: str) -> str:
        return self._rules.rule(f"{dump(opener)} {inside} {self._space} {dump(closer)}")

    def _members(self, node: Json, keys: Keys) -> str:
        def member(name: str, value: Node) -> str:
            return self._rules.rule(f"{name} {self._spaced(keys.colon)} {self.value(value)}")

        declared = node.get("properties", {})
        named = {name: member(self._key(name, keys), declared[name]) for name in declared}
        further = [member(name, rule) for name, rule in self._further(node, keys)]
        more = self._rules.either(further) if further else ""
        counts = node.get("minProperties", 0), node.get("maxProperties")
        required = set(node.get("required", ()))
        return self._rules.either(
            self._listed([(named[name], name in required) for name in order], more, *counts)
            for order in self._orders(list(named))
        )

    def _further(self, node: Json, keys: Keys) -> Iterator[tuple[str, Node]]:
        """The keys that an object does not name, with the schemas of their values."""
        for pattern, rule in node.get("patternProperties", {}).items():
            yield self._keys_like({"type": "string", "pattern": pattern}, keys), rule
        any_key = keys.character + ("*" if any(keys.quotes) else "+")
        if (others := undeclared(node, any_key, keys.character)) and "propertyNames" in node:
            yield self._keys_like(node["propertyNames"], keys), others[1]
        elif others:
            name = self._rules.pattern(others[0])
            yield self._rules.either(f"{dump(x)} {name} {dump(x)}" for x in keys.quotes), others[1]

    def _listed(
        self, members: Sequence[tuple[str, bool]], more: str, least: int, most: int | None
    ) -> str:
        """Members in order, each with whether it is required, and then any number `more`."""
        top = min(len(members), max(least, 1) if most is None else most)
        self._budget.spend(len(members) * top // 10)
        # What may follow, by how many members were written, which is counted up to `top`.
        tails = {
            count: tail
            for count in range(top + 1)
            if (tail := self._tail(more, count, least, most))
        }
        for at, (member, required) in reversed(list(enumerate(members))):
            after, tails = tails, {}
            for count in range(min(at, top) + 1):
                options = [after[count]] if count in after and not required else []
                if (then := count + 1 if most is not None else min(count + 1, top)) in after:
                    options.append(f"{self._before(count)} {member} {after[then]}")
                if options:
                    tails[count] = self._rules.either(options)
        return tails.get(0, EMPTY)

    def _items(self, node: Json) -> str:
        first, least = node.get("prefixItems", ()), node.get("minItems", 0)
        item = self.value(node.get("items", {})) if "items" in node or not first else ""
        tail = self._tail(item, len(first), least, node.get("maxItems"))
        for at, given in reversed(list(enumerate(first))):
            written = f"{self._before(at)} {self.value(given)} {tail}"
            tail = self._rules.either([written, EMPTY] if at >= least else [written])
        return tail

    def _tail(self, more: str, count: int, least: int, most: int | None) -> str:
        """What may follow `count` members of a list. Nothing, if the list cannot be finished."""
        if not more or count == most:
            return EMPTY if count >= least else ""
        if count:
            fewest = max(least - count, 0)
            return self._rules.repeat(f"{self._comma} {more}", fewest, most and most - count)
        some = f"{self._space} {more} {self._tail(more, 1, least, most)}"
        return self._rules.either([some] if least else [some, EMPTY])

    def _before(self, count: int) -> str:
        return self._comma if count else self._space

    def _multiples(self, step: int) -> str:
        def after(remainder: int) -> str:
            end = [] if remainder else [EMPTY]
            key = step, remainder
            return self._rules.later(key, lambda: " | ".join([*digits(remainder, 0), *end]))

        def digits(remainder: int, first: int) -> list[str]:
            return [f'"{x}" {after((remainder * 10 + x) % step)}' for x in range(first, 10)]

        return self._rules.rule(f'"0" | "-"? {self._rules.either(digits(0, 1))}')
