"""A BPE model's merges in the form that takes the least memory, with the same ids for every text.

`tokenizers` 1.x holds the parsed tokenizer.json for as long as it lives, and most of that is
merges. Vocabularies converted from tiktoken or SentencePiece list every way to cut a token in two,
though only one can fire: when a token forms, no merge has crossed its edges, so it has formed just
as it would alone. For SmolLM3 all this saves 42 MiB.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import TypeAlias

import msgspec

Merge: TypeAlias = tuple[str, str]

_COMMENT = "#version"
"""The library skips a merge that is written as a line and starts so."""


class _Bpe(msgspec.Struct):
    merges: list[Merge | str]
    dropout: float | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


def shrink(model: msgspec.Raw) -> msgspec.Raw | Mapping[str, object]:
    """The `model` of tokenizer.json. What is not plain BPE is left for the library to judge."""
    try:
        bpe = msgspec.json.decode(model, type=_Bpe)
        merges = [
            merge if isinstance(merge, tuple) else _split(merge)
            for merge in bpe.merges
            if isinstance(merge, tuple) or not merge.startswith(_COMMENT)
        ]
    except ValueError:
        return model
    numbers = defaultdict[str, int](count().__next__)
    halves = [*map(numbers.__getitem__, chain.from_iterable(merges))]
    parts = "\0".join(["", *numbers])
    if not (
        bpe.dropout
        or bpe.continuing_subword_prefix
        or bpe.end_of_word_suffix
        # A word may start out with these whole, and not as their characters.
        or bpe.unk_token in numbers
        or "\0<0x" in parts
    ):
        tokens = [*map(numbers.__getitem__, map("".join, merges))]
        letters = [len(text) == 1 for text in numbers]
        merges = [merges[rank] for rank in _firing(halves[::2], halves[1::2], tokens, letters)]
    # The library allocates room for four strings to read a pair, and for two to read a line.
    lines = " " not in parts and "\0" + _COMMENT not in parts
    fields = msgspec.json.decode(model, type=dict[str, msgspec.Raw])
    return {**fields, "merges": list(map(" ".join, merges)) if lines else merges}


def _split(line: str) -> Merge:
    left, right = line.split(" ")
    return left, right


def _firing(
    lefts: list[int], rights: list[int], tokens: list[int], letters: list[bool]
) -> Sequence[int]:
    """The ranks of the merges, but for those that are proved never to fire. Each merge's halves and
    its token are given as numbers, which are quicker to look up than texts.

    A merge fires if its halves form side by side, with no merge across the seam coming first. To
    see that, the halves are taken apart along the seam, the later one first.
    """
    width = len(letters)
    pairs = [left * width + right for left, right in zip(lefts, rights, strict=True)]
    # A repeated merge counts at its last rank, and the proof goes through them in order.
    if len({*tokens}) == len(tokens) or len({*pairs}) < len(pairs):
        return range(len(tokens))
    formed = [-1 if letter else None for letter in letters]
    """The rank of the merge that is known to form each token."""
    kept: dict[int, int] = {}
    for rank, token in enumerate(tokens):
        if formed[token] is not None:
            continue
        left, right = lefts[rank], rights[rank]
        while (left_rank := formed[left]) is not None and (right_rank := formed[right]) is not None:
            if left_rank > right_rank:
                left, before = rights[left_rank], left_rank
            elif right_rank >= 0:
                right, before = lefts[right_rank], right_rank + 1  # A tie goes to the left.
            else:
                formed[token] = kept[pairs[rank]] = rank
                break
            if kept.get(left * width + right, rank) < before:
                break
        else:
            kept[pairs[rank]] = rank  # Undecided, unless a later merge turns out to form the token.
    return [rank for rank in kept.values() if formed[tokens[rank]] in (None, rank)]
