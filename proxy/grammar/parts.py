"""What the notations for a value share: a fitted schema's alternatives and keys, and raw text."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from proxy.core.request import Json
from proxy.grammar import tags
from proxy.grammar.tags import Piece
from proxy.schema.algebra import any_of
from proxy.schema.document import Node
from proxy.schema.fit import Fitted
from proxy.schema.patterns import escape
from proxy.schema.regex import (
    Chars,
    Term,
    atom_for,
    chars,
    common,
    has,
    minus,
    parse,
    rewrite,
    write,
)

_KEY_RULES = ("minProperties", "maxProperties", "propertyNames", "patternProperties")


def branches(schema: Fitted, node: Node) -> Iterator[Json]:
    if isinstance(node, bool):
        yield {}
    elif "$ref" in node:
        yield from branches(schema, schema.definition(node["$ref"]))
    elif "anyOf" in node:
        for branch in node["anyOf"]:
            yield from branches(schema, branch)
    else:
        schema.budget.spend(1 + len(node.get("enum", ())) // 10)
        yield node


def roots(schema: Fitted) -> Iterator[Json]:
    """The alternatives for the arguments as a whole, with only keys and their values to hold."""
    for node in branches(schema, schema.root):
        if "enum" in node:
            schema.cannot("`enum`, in this model's call syntax,", "#")
        yield without_key_rules(schema, node, "#")


def without_key_rules(schema: Fitted, node: Json, path: str) -> Json:
    """For a syntax that can neither count keys nor match them to a pattern."""
    for key in (key for key in _KEY_RULES if key in node):
        schema.defer(f"`{key}`, in this model's call syntax,", path)
    values = list(node.get("patternProperties", {}).values())
    if values and (others := node.get("additionalProperties", False)) is not True:
        return node | {"additionalProperties": any_of([*values, others])}
    return node


def constants(node: Json) -> list[object]:
    by_type: dict[object, list[object]] = {"boolean": [True, False], "null": [None]}
    return node.get("enum") or by_type.get(node.get("type"), [])


def undeclared(node: Json, any_key: str, character: str) -> tuple[str, Node] | None:
    """A regex for the key of any further member, and the schema of its value.

    That is `any_key` if the node names none, and else any other row of the class `character`.
    """
    others = node.get("additionalProperties", "properties" not in node)
    if others is False:
        return None
    names = [name for name in node.get("properties", ()) if len(name) <= 64]
    return _other_key(names, chars(character)) if names else any_key, others


def _other_key(names: Collection[str], allowed: Chars, first: bool = True) -> str:
    """Any key but `names`, which must keep to their own types."""
    taken = sorted({name[0] for name in names if name and has(allowed, name[0])})
    options = [
        escape(char) + _other_key([x[1:] for x in names if x[:1] == char], allowed, False)
        for char in taken
    ]
    if free := minus(allowed, "".join(taken)):
        options.append(f"{atom_for(free)}{atom_for(allowed)}*")
    return f"({'|'.join(options)})" + ("" if first or "" in names else "?")


def confined(pattern: str, character: str) -> str:
    """A pattern with each of its classes cut down to what it shares with another."""

    def cut(term: Term, given: Chars) -> Term:
        return replace(term, part=atom_for(common(given, chars(character)) or given))

    return write(rewrite(parse(pattern), cut))


def raw_pattern(pattern: str, closer: str) -> str:
    """A pattern for text without escapes, whose endless runs stop short of `closer`."""

    def guarded(term: Term, given: Chars) -> Term:
        if term.most is not None or not all(has(given, char) for char in closer):
            return term
        starts = [
            [*map(Term, map(escape, closer[:at])), Term(atom_for(minus(given, char)))]
            for at, char in enumerate(closer)
        ]
        return Term([[replace(term, part=starts), Term(escape(closer[0]), 0, 1)]])

    return write(rewrite(parse(pattern), guarded))


def raw_string(node: Json, closer: str) -> Piece:
    """A string that has no escapes, and runs up to `closer`."""
    if "pattern" in node:
        return tags.regex(raw_pattern(node["pattern"], closer))
    least, rest = node.get("minLength", 0), tags.text([closer])
    if "maxLength" in node:
        rest["max_chars"] = min(node["maxLength"] - least, 2**31 - 1)
    if not least:
        return rest
    # The closer must not count towards the length.
    first, second = map(escape, closer.ljust(2)[:2])
    char = f"[^{first}]" if "maxLength" in node else f"(?:[^{first}]|{first}[^{second}])"
    return tags.sequence(tags.regex(f"{char}{{{least}}}"), rest)
