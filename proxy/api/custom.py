"""Custom tools take free text. Open models know only functions, so they get one with a single
string argument, and its value goes back to the client as it is written.
"""

import re
from typing import Literal

import msgspec

from proxy.api.operation import encode

PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}

# Any key will do: the argument is the only one, and small models rename it.
_OPENING = re.compile(r'\s*\{\s*"[^"\\]{0,64}"\s*:\s*"')
_MAX_OPENING = 256
_PIECE = re.compile(
    r'[^"\\]+|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}|\\.)', re.DOTALL | re.I
)
_UNFINISHED = re.compile(r"\\(u([0-9a-f]{0,3}|d[89ab][0-9a-f]{2}(\\(u[0-9a-f]{0,3})?)?))?", re.I)


class Grammar(msgspec.Struct):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


def shown(name: str, grammar: Grammar, warnings: list[str]) -> str:
    """What a tool's description gains from its grammar."""
    warnings.append(f"tools: the grammar of {name[:80]} is shown but not enforced")
    return f"The input must match this {grammar.syntax} grammar:\n{grammar.definition}"


def arguments(text: str) -> str:
    return encode({"input": text}).decode()


class InputReader:
    """Reads the input out of a call's arguments, however they are cut into pieces."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False

    def feed(self, text: str) -> str:
        held = self._held = self._held + text
        at = 0
        if not self._inside:
            if not (opening := _OPENING.match(held, 0, _MAX_OPENING)):
                return ""
            self._inside, at = True, opening.end()
        pieces = []
        while not _UNFINISHED.fullmatch(held, at) and (piece := _PIECE.match(held, at)):
            pieces.append(_unescaped(piece[1]) if piece[1] else piece[0])
            at = piece.end()
        self._held = held[at:]
        return "".join(pieces)

    def finish(self, complete: bool) -> str:
        """Arguments that hold no string are the input themselves, for the tool to judge."""
        return self._held if complete and not self._inside else ""


def _unescaped(escape: str) -> str:
    try:
        return msgspec.json.decode(f'"{escape}"', type=str)
    except msgspec.DecodeError:
        return escape
