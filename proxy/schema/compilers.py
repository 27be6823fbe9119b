"""What each grammar compiler enforces of a JSON Schema, beyond what all of them do."""

from dataclasses import dataclass, replace

from proxy.schema.formats import PATTERNS


@dataclass(frozen=True, slots=True)
class Compiler:
    name: str
    """As error messages call it."""
    formats: frozenset[str]
    keywords: frozenset[str]
    """Each as `type.keyword`. `array.rest` is `items` after `prefixItems`."""
    full_patterns: bool = False
    """A pattern means what JSON Schema says, may use Unicode classes, and holds beside a length."""


def _keywords(kind: str, *names: str) -> frozenset[str]:
    return frozenset(f"{kind}.{name}" for name in names)


BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_INTEGERS = _keywords("integer", *BOUNDS)
_NUMBERS = _keywords("number", *BOUNDS)
_COUNTS = _keywords("object", "minProperties", "maxProperties")
_TIMES = frozenset(["date", "time", "date-time", "uuid"])
_ADDRESSES = frozenset(["email", "uri", "hostname", "ipv4", "ipv6", "duration"])

XGRAMMAR = Compiler(
    "xgrammar",
    frozenset(PATTERNS),
    _INTEGERS
    | _NUMBERS
    | _COUNTS
    | {"array.rest", "integer.multipleOf", "object.propertyNames", "object.patternProperties"},
)
GUIDANCE = Compiler(
    "guidance",
    _TIMES | _ADDRESSES,
    _INTEGERS | _NUMBERS | _COUNTS | {"array.rest", "integer.multipleOf", "number.multipleOf"},
    full_patterns=True,
)
OUTLINES = Compiler("outlines", _TIMES | {"email", "uri"}, frozenset())
BASIC = replace(OUTLINES, name="this worker", formats=_TIMES, keywords=_INTEGERS)
"""For a worker that takes no structural tag, and so runs no xgrammar, such as llama.cpp."""

COMPILERS = {backend.name: backend for backend in (XGRAMMAR, GUIDANCE, OUTLINES)}
