"""Encodes a long text piece by piece, so that the work needs little memory and can be stopped.

A text is cut only where the tokenizer, tried on the words around the place, ends a token whatever
follows. The next piece is encoded behind those words, so it is not taken for the start of a text.
Ordinary text therefore gets the ids of a whole encode. A run of many thousand characters without a
word's end may get other ids that spell the same.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeAlias

Encode: TypeAlias = Callable[[str], list[int]]

PIECE = 2**17
"""Characters. A tokenizer needs some tens of milliseconds and a few megabytes for them."""
_AROUND = 256
"""The characters on each side of a cut that are tried. Tokens are shorter."""
_TRIES = 8
# Best first. Nearly every tokenizer ends a token before the space between two words.
_PLACES = re.compile(r"(?<=\S)(?= \w)"), re.compile(r"(?<=[^\W\d_])(?=\W)")


def in_pieces(encode: Encode, text: str, size: int = PIECE) -> Iterator[tuple[int, list[int]]]:
    """The ids of each piece, and the place in `text` where it ends."""
    start = behind = 0
    lead: list[int] = []
    while True:
        last = len(text) - start <= size
        end, before, known = (len(text), 0, []) if last else _cut(encode, text, start, size)
        ids = encode(text[behind:end])
        if lead:
            ids = ids[len(lead) :] if ids[: len(lead)] == lead else encode(text[start:end])
        yield end, ids
        if last:
            return
        start, behind, lead = end, before, known


def _cut(encode: Encode, text: str, start: int, size: int) -> tuple[int, int, list[int]]:
    """Where to end a piece, where the words before that place begin, and their ids."""
    low, high = start + size * 3 // 4, start + size
    for place in _PLACES:
        for found in islice(place.finditer(text, low, high), _TRIES):
            cut = found.start()
            if known := _ids_before(encode, text, max(cut - _AROUND, start), cut):
                return cut, max(cut - _AROUND, start), known
    before = max(high - 2 * _AROUND, start)
    for cut in range(high, max(high - _AROUND, before), -1):
        if known := _ids_before(encode, text, before, cut):
            return cut, before, known
    return high, high, []


def _ids_before(encode: Encode, text: str, before: int, cut: int) -> list[int] | None:
    """None if what follows the cut changes them."""
    ids = encode(text[before:cut])
    return ids if encode(text[before : cut + _AROUND])[: len(ids)] == ids else None
