"""String formats as patterns.

xgrammar knows formats only between JSON's quotes, and its own refuse such values as `s3://a` and
`Example.com`, or any absolute `uri-reference`.
"""

_HEX = "[0-9a-fA-F]"
_LEAP = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_DAY})|{_LEAP})"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_HOST = r"[A-Za-z0-9]+((\.|-+)[A-Za-z0-9]+)*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_POINTER = "(/([^/~]|~[01])*)*"
_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"


def _ipv6() -> str:
    def groups(most: int) -> str:
        return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""

    short = (f"{groups(before)}::{groups(7 - before)}" for before in range(8))
    return "|".join([f"({_GROUP}:){{7}}{_GROUP}", *short, f"::([fF]{{4}}:)?{_IPV4}"])


def _uri_char(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_SEGMENTS = f"(/{_uri_char(':@/')}*)?"
_NETWORK = rf"//({_uri_char(':')}*@)?({_uri_char('')}*|\[[0-9a-fA-F:.]+\])(:\d*)?"
_AFTER_PATH = rf"(\?{_uri_char(':@/?')}*)?(#{_uri_char(':@/?')}*)?"
_ROOTED = f"({_NETWORK}|/{_uri_char(':@')}+){_SEGMENTS}|/?"
_ROOTLESS = f"({_SCHEME}{_uri_char(':@')}+|{_uri_char('@')}+){_SEGMENTS}"

PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": f"{_SCHEME}({_ROOTED}|{_uri_char(':@')}+{_SEGMENTS}){_AFTER_PATH}",
    "uri-reference": f"(({_SCHEME})?({_ROOTED})|{_ROOTLESS}){_AFTER_PATH}",
    "uri-template": rf"({_uri_char(':@/?#')}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
DEFINED = frozenset([*PATTERNS, "iri", "iri-reference", "idn-email", "idn-hostname", "regex"])
"""By JSON Schema. The final check knows these, and no others."""
