"""xgrammar's EBNF, for what a tag cannot say: a rule is written once, and may refer to itself.

Only syntax that xgrammar 0.1.32 knows is written.
"""

import re
from collections.abc import Callable, Hashable, Iterable

from proxy.core.request import Json
from proxy.formats.syntax.base import dump
from proxy.schema import regex
from proxy.schema.regex import EVERY, atom_for, chars, minus, times

EMPTY = '""'
_LITERAL = r'"(?:\\.|[^"\\])*+"'
_CLASS = r"\[[^\]]*+\]"
_SINGLE = re.compile(rf"\w+|{_CLASS}")
_NAME = re.compile(rf"{_LITERAL}|{_CLASS}|\b(root|r\d+)\b")
_COUNTED = re.compile(rf"{_LITERAL}|({_CLASS})(?:\{{(\d+),?(\d*)\}})?")


class Rules:
    """A grammar that is being written. Its methods return expressions."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._pending: list[tuple[str, Callable[[], str]]] = []

    def rule(self, body: str) -> str:
        return body if _SINGLE.fullmatch(body) else self.later(body, lambda: body)

    def later(self, key: Hashable, body: Callable[[], str]) -> str:
        """One rule for each `key`. Its body is asked for last, so it may hold the rule itself."""
        if key not in self._names:
            self._names[key] = f"r{len(self._names)}"
            self._pending.append((self._names[key], body))
        return self._names[key]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def repeat(self, body: str, least: int = 0, most: int | None = None) -> str:
        most = most if most is not None and most < 2**31 else None
        return EMPTY if most == 0 else self.rule(body) + times(least, most)

    def pattern(self, pattern: str) -> str:
        return self.rule(regex.write(regex.parse(pattern), _atom, " "))

    def text(self, excludes: list[str], end: str, least: int = 0, most: int | None = None) -> str:
        """Text without `excludes`, and then `end`.

        Only a single class that a literal follows is counted quickly, so the length holds up to a
        character that one of `excludes` starts with.
        """
        free = self.rule(f"TagDispatch(excludes=({', '.join(map(dump, excludes))}))")
        if not least and most is None:
            return f"{free} {dump(end)}"
        starts = "".join(dict.fromkeys(marker[0] for marker in excludes))
        plain = atom_for(minus(EVERY, starts))
        second = atom_for(minus(EVERY, "".join(marker[1:2] for marker in excludes)))
        options = [f"{self.repeat(plain, least, most)} {dump(end)}"]
        for start in starts if most != 0 else ():
            before = self.repeat(plain, 0, most and most - 1)
            options.append(f"{before} {dump(start)} ({second} {free})? {dump(end)}")
        return self.either(options)

    def include(self, grammar: str) -> str:
        """The text of another `Rules`."""
        bodies = dict(line.split(" ::= ", 1) for line in grammar.split("\n"))

        def own(name: str) -> str:
            return self.later((grammar, name), lambda: _NAME.sub(renamed, bodies[name]))

        def renamed(match: re.Match[str]) -> str:
            return own(match[1]) if match[1] else match[0]

        return own("root")

    def piece(self, root: str) -> Json:
        lines = [f"root ::= {root}"]
        lines += (f"{name} ::= {body()}" for name, body in self._pending)  # It grows meanwhile.
        return {"type": "grammar", "grammar": "\n".join(lines)}


def uncounted(grammar: str, longest: int) -> str:
    """The text of a `Rules`, with no count above `longest` of a class that takes prose."""

    def loosened(match: re.Match[str]) -> str:
        wide, least, most = match.groups()
        if not least or wide[1] != "^" or int(most or least) <= longest:
            return match[0]
        return wide * (int(least) > 0) + wide + "*"

    return _COUNTED.sub(loosened, grammar)


def _atom(atom: str) -> str:
    if atom in "^$":
        return EMPTY
    given = chars(atom)
    lone = len(given) == 1 and given[0][0] == given[0][1] and 32 <= given[0][0] < 127
    return dump(chr(given[0][0])) if lone else atom_for(given)
