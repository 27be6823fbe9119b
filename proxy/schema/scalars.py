"""Fitting the rules for one string or one number to a backend. False means that no value fits."""

import re
from math import ceil, floor, inf

from proxy.core.request import Json
from proxy.schema import formats, patterns
from proxy.schema.algebra import LENGTHS, without
from proxy.schema.compilers import BOUNDS, XGRAMMAR
from proxy.schema.document import Node
from proxy.schema.enforcement import Enforcement

INT64 = 2**63 - 1024
_MAX_MULTIPLES = 256
_LABELS = frozenset(["path", "file-path", "directory-path", "binary", "password"])
"""pydantic's formats for strings that may be anything."""
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_URL_LENGTH = 2083
"""pydantic bounds every URL by this, which no real value of any format comes near."""
_LINE_LENGTH = 256


def number(rules: Enforcement, node: Json, path: str) -> Node:
    keywords, step = rules.backend.keywords, node.get("multipleOf")
    if step and step % 1 == 0 and "number.multipleOf" not in keywords:
        node |= {"type": "integer", "multipleOf": (step := int(step))}
    if node["type"] == "integer":
        _whole_bounds(node)
        if step and (1 / step) % 1 == 0:
            del node["multipleOf"]
        if not keywords:
            # zod writes JavaScript's safe range on every integer.
            node = {k: v for k, v in node.items() if k not in BOUNDS or abs(v) < 2**53 - 1}
    low = max(node.get(key, -inf) for key in ("minimum", "exclusiveMinimum"))
    high = min(node.get(key, inf) for key in ("maximum", "exclusiveMaximum"))
    if low > high:
        return False
    if step and "multipleOf" in node and not _takes_step(rules, node):
        if type(step) is int and node["type"] == "integer" and high - low < step * _MAX_MULTIPLES:
            values = list(range(low + -low % step, high + 1, step))
            rules.budget.spend(len(values) // 10)
            return bool(values) and {"type": "integer", "enum": values}
        rules.defer("`multipleOf`", path)
        del node["multipleOf"]
    if low == high and "multipleOf" not in node:
        shut_out = low in (node.get("exclusiveMinimum"), node.get("exclusiveMaximum"))
        return not shut_out and {"enum": [low]}
    rules.drop_unknown(node, BOUNDS, path)
    if 0 < high - low < 1e-5:  # xgrammar writes six decimals.
        rules.cannot("a `minimum` and a `maximum` this close", path)
        return without(node, *BOUNDS)
    return node


def _takes_step(rules: Enforcement, node: Json) -> bool:
    step = node["multipleOf"]
    if rules.backend is XGRAMMAR and (node.keys() & BOUNDS or step > 1024 or step % 1):
        return False
    return f"{node['type']}.multipleOf" in rules.backend.keywords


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
            node[key] = max(-INT64, min(INT64, whole(node[key])))


def string(rules: Enforcement, node: Json, path: str) -> Node:
    least, most = node.get("minLength", 0), node.get("maxLength", inf)
    if least > most:
        return False
    if not least:
        node.pop("minLength", None)
    if most >= 2**31:  # More than a compiler can count.
        node.pop("maxLength", None)
    name = node.pop("format", "")
    if "pattern" not in node and re.fullmatch(r"uuid[1-8]", name):
        node["pattern"] = _UUID.replace("V", name[-1])
    elif name and name not in formats.DEFINED | _LABELS:
        rules.note(f"the unknown `format` {name!r}", path, "nothing")
    if "pattern" in node:
        _pattern(rules, node, name, path)
    if name in rules.backend.formats and "pattern" not in node:
        node["format"] = name
        if least <= 1 and most >= _URL_LENGTH:
            node = without(node, *LENGTHS)
    elif name in formats.DEFINED:
        (rules.note if "pattern" in node else rules.defer)(f"`format` {name!r}", path)
    if rules.backend.full_patterns:
        return node
    if rules.backend is XGRAMMAR and "format" in node:
        node["pattern"] = f"^({formats.PATTERNS[node.pop('format')]})$"
    if node.keys() & {"pattern", "format"}:
        return _without_lengths(rules, node, path)
    # Counting up to a long limit takes some compilers seconds.
    return without(node, *LENGTHS) if not rules.strict and most > _LINE_LENGTH else node


def _pattern(rules: Enforcement, node: Json, name: str, path: str) -> None:
    pattern, backend = node["pattern"], rules.backend
    if backend.full_patterns:
        piece = patterns.obstacle(pattern, unicode_classes=True)
    else:
        piece = patterns.obstacle_to_rewriting(pattern, escapes=backend is XGRAMMAR)
    # zod spells out each format as a pattern beside it, so either of the two will do.
    if piece and name in backend.formats:
        rules.note(f"`pattern` with {piece}", path)
        del node["pattern"]
    elif piece:
        rules.drop(node, "pattern", path, f" with {piece}")
    elif not backend.full_patterns:
        node["pattern"] = rules.anchored(pattern)


def _without_lengths(rules: Enforcement, node: Json, path: str) -> Json:
    """A compiler overlooks a length beside a pattern or a format."""
    least, most = node.pop("minLength", 0), node.pop("maxLength", inf)
    fewest, longest = 0.0, inf
    if "pattern" in node and (least or most < inf):
        node["pattern"] = patterns.within(node["pattern"], least, most)
        fewest, longest = patterns.lengths(node["pattern"])
    for key, loose in zip(LENGTHS, (fewest < least, longest > most), strict=True):
        if loose:
            rules.defer(f"`{key}` beside `pattern` or `format`", path)
    return node
