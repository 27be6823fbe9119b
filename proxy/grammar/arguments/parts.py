"""What the argument syntaxes share: a fitted schema's alternatives and keys, and unquoted text."""

import string
from collections.abc import Collection, Iterator

from proxy.core.request import Json
from proxy.grammar import tags
from proxy.grammar.tags import Piece
from proxy.schema.document import Node
from proxy.schema.fit import Fitted
from proxy.schema.patterns import escape

_DATE = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_PATH = r"(?:[\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(?:\d+W|(?:\d+[YMD])+|(?:\d+[YMD])*T(?:\d+[HMS])+)",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uri": f"[a-z][a-z0-9+.-]*:{_PATH}(?:#{_PATH})?",
}
"""xgrammar knows formats only between JSON's quotes."""

_KEY_CHARS = string.ascii_letters + string.digits + "_"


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
        for key in ("enum", "minProperties", "maxProperties", "propertyNames", "patternProperties"):
            if key in node:
                schema.cannot(f"`{key}`, in this model's call syntax,", "#")
                node = node | {"additionalProperties": True}
        yield node


def constants(node: Json) -> list[object]:
    by_type: dict[object, list[object]] = {"boolean": [True, False], "null": [None]}
    return node.get("enum") or by_type.get(node.get("type"), [])


def undeclared(node: Json, any_key: str) -> tuple[Json, Node] | None:
    """The key and the schema of any further member. `any_key` is a regex."""
    others = node.get("additionalProperties", "properties" not in node)
    if others is False:
        return None
    names = [name for name in node.get("properties", ()) if len(name) <= 64]
    return tags.regex(_other_key(names) if names else any_key), others


def _other_key(names: Collection[str], first: bool = True) -> str:
    """A regex for any identifier but `names`, which must keep to their own types."""
    chars = [char for char in _KEY_CHARS if not (first and char.isdigit())]
    taken = sorted({name[:1] for name in names}.intersection(chars))
    options = [c + _other_key([n[1:] for n in names if n[:1] == c], False) for c in taken]
    if free := "".join(char for char in chars if char not in taken):
        options.append(rf"[{free}]\w*")
    return f"(?:{'|'.join(options)})" + ("" if first or "" in names else "?")


def raw_string(schema: Fitted, node: Json, closer: str, path: str) -> Piece:
    """A string that has no escapes, and runs up to `closer`."""
    if pattern := node.get("pattern") or _FORMATS.get(node.get("format", "")):
        return tags.regex(pattern)
    if "format" in node:
        schema.cannot(f"`format` {node['format']!r}, in this model's call syntax,", path)
    least, rest = node.get("minLength", 0), tags.text([closer])
    if "maxLength" in node:
        rest["max_chars"] = min(node["maxLength"] - least, 2**31 - 1)
    if not least:
        return rest
    # The closer must not count towards the length.
    first, second = map(escape, closer.ljust(2)[:2])
    char = f"[^{first}]" if "maxLength" in node else f"(?:[^{first}]|{first}[^{second}])"
    return tags.sequence(tags.regex(f"{char}{{{least}}}"), rest)
