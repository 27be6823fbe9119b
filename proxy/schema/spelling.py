"""A fitted schema as xgrammar has to be given it, so that its JSON can spell every valid value.

xgrammar matches a pattern against a string's JSON text and not its value, allows no escape in a
string with a length, wants every one of the `prefixItems`, and allows no space in a constant.

Counting characters that may be escapes takes it up to a second for each token. So a count holds up
to a string's first escape, and the final check holds it from there.
"""

from dataclasses import replace
from typing import Any

from proxy.core.request import Json
from proxy.schema.algebra import any_of, without
from proxy.schema.document import Node, map_children
from proxy.schema.patterns import ANYTHING
from proxy.schema.regex import (
    EVERY,
    LAST,
    Chars,
    Term,
    atom_for,
    has,
    minus,
    parse,
    rewrite,
    walk,
    write,
)

_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_SHORT = dict(zip('"\\\b\f\n\r\t', ['"', r"\\", *"bfnrt"], strict=True))
_KEEP_ESCAPES = "\x7f{0}"
"""It matches nothing. xgrammar 0.2 takes the backslashes out of a pattern that is all printable."""
_BACKSLASH = Term(r"\\")
_MAX_PREFIX = 64


def spelled(node: Node, checked: bool = True) -> Node:
    """Unless the output will be `checked`, a string whose characters are counted has no escapes."""
    if isinstance(node, bool):
        return node
    node = map_children(node, "", lambda child, _: spelled(child, checked))
    if "$defs" in node:
        node["$defs"] = {name: spelled(body, checked) for name, body in node["$defs"].items()}
    if keyed := node.get("patternProperties"):
        node["patternProperties"] = {_pattern(key, checked): keyed[key] for key in keyed}
    if "pattern" in node:
        return node | {"pattern": _pattern(node["pattern"], checked)}
    if "enum" in node:
        forms = _constants(node["enum"])
    else:
        forms = _strings(node, checked) if node.get("type") == "string" else _arrays(node)
    if not forms:
        return node
    shared = {"$defs": node["$defs"]} if "$defs" in node else {}
    either = any_of(without(form, "$defs") for form in forms)
    assert isinstance(either, dict)
    return either | shared


def _constants(values: list[Any]) -> list[Json]:
    plain = [value for value in values if not isinstance(value, (dict, list))]
    compound = [_exactly(value) for value in values if isinstance(value, (dict, list))]
    return compound and compound + [{"enum": plain}] * bool(plain)


def _exactly(value: Any) -> Json:
    if isinstance(value, dict):
        members = {"properties": {key: _exactly(value[key]) for key in value}}
        return {"type": "object", **members, "required": [*value], "additionalProperties": False}
    return _tuple(list(map(_exactly, value))) if isinstance(value, list) else {"enum": [value]}


def _tuple(items: list[Json]) -> Json:
    counts = {"type": "array", "minItems": len(items), "maxItems": len(items)}
    return {**counts, "prefixItems": items} if items else {**counts, "items": {}}


def _strings(node: Json, checked: bool) -> list[Json]:
    least, most = node.get("minLength", 0), node.get("maxLength")
    if least == 1 and most is None:
        return [{"type": "string", "pattern": _pattern(f"^{ANYTHING}+$", checked)}]
    if not (checked and (least or most)):
        return []
    escaped = write([_escaping(EVERY, most)])
    return [node, {"type": "string", "pattern": f"^{escaped}{_KEEP_ESCAPES}$"}]


def _arrays(node: Json) -> list[Json]:
    first = node.get("prefixItems", [])
    sizes = range(node.get("minItems", 0), len(first) if len(first) <= _MAX_PREFIX else 0)
    shorter = [_tuple(first[:size]) for size in sizes]
    return [node, *shorter] if shorter else []


def _pattern(pattern: str, checked: bool) -> str:
    regex = parse(pattern)
    # Escapes put the whole pattern on xgrammar's slow path, where a counted group crawls.
    slow = any(isinstance(term.part, list) and _counted(term) for term in walk(regex))

    def spell(term: Term, given: Chars) -> Term:
        if (plain := minus(given, _ESCAPED)) == given:
            return term
        if plain and (slow or (_counted(term) and not checked)):
            return replace(term, part=atom_for(plain))
        if plain and _counted(term):
            return Term([[replace(term, part=atom_for(plain))], _escaping(given, term.most)])
        if plain and term.most is None:
            return Term([_run(given, term.least)])
        return replace(term, part=[[Term(atom_for(plain))]] * bool(plain) + [_escape(given)])

    regex = rewrite(regex, spell)
    return write(regex)[:-1] + _KEEP_ESCAPES * (_BACKSLASH in walk(regex)) + "$"


def _counted(term: Term) -> bool:
    return (term.most or term.least) > 1


def _run(given: Chars, least: int) -> list[Term]:
    """At least none or one of them. xgrammar is quick only where a star has a single class."""
    one = Term(atom_for(minus(given, _ESCAPED)))
    more = replace(one, least=0, most=None)
    escaped = [*_escape(given), more]
    return [Term([[one, more], escaped]) if least else more, Term([escaped], 0, None)]


def _escape(given: Chars) -> list[Term]:
    ends = [letter for char, letter in _SHORT.items() if has(given, char)]
    if given and given[-1][1] == LAST:
        ends.append("u" + "[0-9a-fA-F]" * 4)
    else:
        ends += [f"u{ord(x):04x}" for x in _ESCAPED if x not in _SHORT and has(given, x)]
    return [_BACKSLASH, Term([[Term(end)] for end in ends])]


def _escaping(given: Chars, most: int | None) -> list[Term]:
    """A run of these characters that has an escape among its first `most`."""
    before = Term(atom_for(minus(given, _ESCAPED)), 0, most and most - 1)
    return [before, *_escape(given), *_run(given, 0)]
