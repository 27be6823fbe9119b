"""Regular expressions as grammar compilers take them: with no lookaround, and on whole strings."""

import re

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\(\?P=|\(\?[a-z]+\)|.", re.DOTALL)
_IRREGULAR = re.compile(r"\(\?.*[=!]|\\[1-9bBkAzZG]|\x00")
_UNICODE_CLASS = re.compile(r"(?<!\\)(?:\\\\)*+\\[pP]")
_BREAKS_JSON = re.compile(r'["\n\r\t]|\\["\\nrt]|\(\?[a-z]+\)')
_FALSE_RANGE = re.compile(r"(?<!\\)((?:\\\\)*+\\[dswDSW])-")
_ANYTHING = r'[^"\\\n]*'


def portable(pattern: str) -> str:
    r"""JavaScript takes the hyphen in `[\w-.]` for itself, where others see a bad range."""
    return _FALSE_RANGE.sub(r"\1\\-", pattern)


def obstacle(pattern: str, *, unicode_classes: bool, in_json: bool = False) -> str | None:
    """The piece of `pattern` that a compiler would skip, refuse or get wrong, if there is one.

    With `in_json`, that includes a literal that JSON escapes, which they write out unescaped,
    and a flag, which `anchored` would displace.
    """
    for token in _TOKEN.findall(pattern):
        if _IRREGULAR.fullmatch(token) or (in_json and _BREAKS_JSON.fullmatch(token)):
            return repr(token)
        if not unicode_classes and _UNICODE_CLASS.search(token):
            return "a Unicode class"
    return None


def anchored(pattern: str) -> str:
    """A schema's pattern matches anywhere. Taken whole, `^https://` would allow just one string."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token[0] == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    whole = [
        ("" if "^" in tokens else _ANYTHING)
        + "".join(token for token in tokens if token not in ("^", "$"))
        + ("" if "$" in tokens or not tokens else _ANYTHING)
        for tokens in branches
    ]
    return f"^{whole[0]}$" if len(whole) == 1 else f"^(?:{'|'.join(whole)})$"


def escape(text: str) -> str:
    """Unlike `re.escape`, it leaves alone the characters whose escapes other dialects refuse."""
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)
