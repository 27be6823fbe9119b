"""Keeps what callers wrote from becoming control tokens.

Before a template sees a caller's text, a mark goes after every character that could start a
control token. So the tokens that are whole in the rendered text are the template's own, however
it joined, trimmed or cut its inputs. The encoder takes the marks out again.

A mark is a run of digits, since those pass unchanged through `tojson`, `repr` and `upper`. It is
random, and never leaves the process.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

from proxy.model.literals import any_of
from proxy.model.tokenizer import Tokenizer


def new_mark() -> str:
    return str(10**13 + secrets.randbelow(9 * 10**13))


_MARK = new_mark()
_LONGEST_TOKEN = 128
_MARKUP = re.compile(r"[<>\[\]|｜◁]")


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


def control_tokens(tokenizer: Tokenizer, literals: Collection[str]) -> dict[str, int]:
    """The added tokens that mean something, given the template's and the formats' `literals`.

    The rest are ordinary text, such as runs of spaces and the HTML tags of Gemma's vocabulary.
    """
    known = "\n".join(literals)
    return {
        token.text: id
        for id, token in tokenizer.vocabulary.added.items()
        if token.special
        or token.text in literals
        or (_MARKUP.search(token.text) and (not token.learned or token.text in known))
    }


class Escaper:
    def __init__(self, controls: Collection[str]) -> None:
        self.control = re.compile(f"({any_of(controls)})(?!{_MARK})")
        """Finds the control tokens that no caller wrote."""
        # To mark every letter would change the words that templates look for.
        wordlike = {token for token in controls if token[0].isalnum() or token[0].isspace()}
        self._wordlike = re.compile(any_of(wordlike)) if wordlike else None
        self._starts = sorted({token[0] for token in controls if token not in wordlike})
        # A template's own `<`, `</` or `[` can start a token that the caller's text completes.
        rests = [token[1:] for token in controls]
        rests += [token[2:] for token in controls if token.startswith("</")]
        self._rest = re.compile(rf"\s*({any_of(rests)})")

    def text(self, text: str, after: str = "") -> str:
        """`after` is what a template may put straight after it."""
        if text and (rest := self._rest.match(text[:_LONGEST_TOKEN] + after)):
            cut = rest.start(1) + 1
            text = text[:cut] + _MARK + text[cut:]
        for start in self._starts:
            if start in text:  # `replace` is far slower at finding none.
                text = text.replace(start, start + _MARK)
        if self._wordlike:
            text = self._wordlike.sub(lambda token: token[0][0] + _MARK + token[0][1:], text)
        return text

    def data(self, value: Any) -> Any:
        """Escape every string of a JSON value. Some templates write keys as tags."""
        if isinstance(value, str):
            return self.text(value, ">")
        if isinstance(value, dict):
            return {self.data(key): self.data(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(member) for member in value]
        return value
