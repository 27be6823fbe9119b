"""A regular expression as a tree, and the sets of characters that its atoms stand for."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

Chars: TypeAlias = tuple[tuple[int, int], ...]
"""Ranges of code points, sorted and apart."""

LAST = 0x10FFFF
EVERY: Chars = ((0, LAST),)
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]{1,5}\}|c[A-Za-z]|.)"
_OPENER = r"\(\?<?[=!]|\(\?P=|\(\?[a-z-]+[):]|\(\?P?<\w+>|\(\?:"
_COUNT = re.compile(r"(?:[*+?]|\{(\d{1,9})(,?)(\d{0,9})\})\??")
TOKEN = re.compile(rf"{_ESCAPE}|\[\^?(?:\\.|[^\]\\])*+\]?|{_OPENER}|{_COUNT.pattern}|.", re.DOTALL)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CONTROLS = dict(zip("0btnvfr", "\0\b\t\n\v\f\r", strict=True))
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": "\t-\r \xa0"}


@dataclass(frozen=True, slots=True)
class Term:
    part: "str | Regex"
    """An anchor, an atom for one character, or a group."""
    least: int = 1
    most: int | None = 1


Regex: TypeAlias = list[list[Term]]
"""Alternatives."""


def parse(pattern: str, depth: int = 100) -> Regex:
    """For a pattern without lookaround or flags. Raises `ValueError`."""
    groups: list[Regex] = [[[]]]
    for match in TOKEN.finditer(pattern):
        token, terms = match[0], groups[-1][-1]
        if token == "|":
            groups[-1].append([])
        elif token[0] == "(" and len(groups) < depth:
            groups.append([[]])
        elif token == ")" and len(groups) > 1:
            group = groups.pop()
            groups[-1][-1].append(Term(group))
        elif not (count := _COUNT.fullmatch(token)):
            if token[0] in "()" or token == "\\" or (token[0] == "[" and token[-1] != "]"):
                raise ValueError(token[:20])
            terms.append(Term(_portable(token)))
        elif not terms or terms[-1] != Term(terms[-1].part):
            raise ValueError(token)
        elif count[1]:
            most = count[3] if count[2] else count[1]
            terms[-1] = Term(terms[-1].part, int(count[1]), int(most) if most else None)
        else:
            terms[-1] = Term(terms[-1].part, *_SIGNS[token[0]])
    if len(groups) > 1:
        raise ValueError("(")
    return groups[0]


def _portable(token: str) -> str:
    if token.startswith("[\\^"):
        return atom_for(chars(token))
    return "\\" + token if token in "{}]" else token


def write(regex: Regex, atom: Callable[[str], str] = str, gap: str = "") -> str:
    """With other atoms, and a `gap` between terms, it is EBNF."""

    def written(term: Term) -> str:
        part = atom(term.part) if isinstance(term.part, str) else f"({write(term.part, atom, gap)})"
        return part + times(term.least, term.most)

    return "|".join(gap.join(map(written, terms)) or atom("") for terms in regex)


def times(least: int, most: int | None) -> str:
    signs = {(1, 1): ""} | {counts: sign for sign, counts in _SIGNS.items()}
    exact = f"{{{least}}}" if least == most else f"{{{least},{'' if most is None else most}}}"
    return signs.get((least, most), exact)


def walk(regex: Regex) -> Iterator[Term]:
    for term in (term for terms in regex for term in terms):
        yield term
        if not isinstance(term.part, str):
            yield from walk(term.part)


def rewrite(regex: Regex, change: Callable[[Term, Chars], Term]) -> Regex:
    """`change` is given each atom, and its characters."""

    def changed(term: Term) -> Term:
        if not isinstance(term.part, str):
            return replace(term, part=rewrite(term.part, change))
        return term if term.part in "^$" else change(term, chars(term.part))

    return [list(map(changed, terms)) for terms in regex]


@lru_cache(1024)
def chars(atom: str) -> Chars:
    if atom == ".":
        return chars(r"[^\n\r]")
    if atom[0] == "[":
        ranges: list[tuple[int, int]] = []
        for first, last in _MEMBER.findall(atom[1:-1].removeprefix("^")):
            low, high = _member(first), _member(last or first)
            ranges += [(low[0][0], high[-1][1])] if last else low
        return _others(ranges) if atom[1] == "^" else _others(_others(ranges))
    return _member(atom)


def _member(text: str) -> Chars:
    kind = text[1:2]
    if kind.lower() in _CLASSES:
        return chars(f"[{'^' * kind.isupper()}{_CLASSES[kind.lower()]}]")
    if len(text) > 2:
        code = ord(text[2]) % 32 if kind == "c" else int(text[2:].strip("{}"), 16)
    else:
        code = ord(_CONTROLS.get(kind, text[-1]))
    return ((code, code),)


def _others(ranges: Chars | list[tuple[int, int]]) -> Chars:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (LAST + 1, LAST + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def has(given: Chars, char: str) -> bool:
    return any(low <= ord(char) <= high for low, high in given)


def minus(given: Chars, text: str) -> Chars:
    return _others([*_others(given), *((ord(char), ord(char)) for char in text)])


def common(one: Chars, other: Chars) -> Chars:
    return _others([*_others(one), *_others(other)])


def atom_for(given: Chars) -> str:
    """A class, written so that xgrammar reads it alike in a regex and in EBNF."""

    def spelled(code: int) -> str:
        plain = chr(code).isalnum() and code < 128
        return chr(code) if plain or code > 0xFFFF else f"\\u{code:04x}"

    others = _others(given)
    negated = bool(others) and (not given or given[-1][1] == LAST)
    if not negated and given[0][0] == ord("^"):  # xgrammar takes it for a negation, even escaped.
        rest = minus(given, "^")
        return atom_for(rest)[:-1] + "^]" if rest else r"\^"
    members = (
        spelled(low) if low == high else f"{spelled(low)}-{spelled(high)}"
        for low, high in (others if negated else given)
    )
    return f"[{'^' * negated}{''.join(members)}]"
