"""llama.cpp's grammars, for its token-level route and its chat route alike."""

import re
from collections.abc import Iterable

from proxy.core.errors import InvalidRequest

_SYNTAX = re.compile(r'["\\\x00-\x1f]')
_ROOT = re.compile(r"(?<![\w-])root(?![\w-])")


def choice(options: Iterable[str]) -> str:
    escaped = (_SYNTAX.sub(lambda match: f"\\x{ord(match[0]):02x}", text) for text in options)
    return "root ::= " + " | ".join(f'"{text}"' for text in escaped)


def trial(grammar: str) -> str:
    """Some builds only log a grammar that they cannot parse, and generate freely. So its rules
    first go under a root that allows one unlikely character. The prompt stays in the cache."""
    rules = _ROOT.sub("root-as-sent", grammar)
    return f'root ::= "~"\nroot-is-defined ::= root-as-sent\n{rules}'


def judge(output: str | None) -> None:
    """Raise unless `output` is the one token that a `trial` allows."""
    if output != "~":
        raise InvalidRequest("llama.cpp cannot parse the grammar as GBNF.", param="constraint")
