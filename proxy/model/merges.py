"""A BPE model's merges in the form that takes the least memory, with the same ids for every text.

`tokenizers` 1.x holds the parsed tokenizer.json for as long as it lives, and most of that is
merges. Vocabularies converted from tiktoken or SentencePiece list every way to cut a token in two,
though only one can fire: when a token forms, no merge has crossed its edges, so it has formed just
as it would alone. For SmolLM3 all this saves 42 MiB.
"""

from collections.abc import Mapping
from itertools import chain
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
    parts = set(chain.from_iterable(merges))
    if not (
        bpe.dropout
        or bpe.continuing_subword_prefix
        or bpe.end_of_word_suffix
        # A word may start out with these whole, and not as their characters.
        or any(part == bpe.unk_token or part.startswith("<0x") for part in parts)
    ):
        merges = _prune(merges, {part for part in parts if len(part) == 1})
    # The library allocates room for four strings to read a pair, and for two to read a line.
    lines = not any(" " in part or part.startswith(_COMMENT) for part in parts)
    fields = msgspec.json.decode(model, type=dict[str, msgspec.Raw])
    return {**fields, "merges": list(map(" ".join, merges)) if lines else merges}


def _split(line: str) -> Merge:
    left, right = line.split(" ")
    return left, right


def _prune(merges: list[Merge], letters: set[str]) -> list[Merge]:
    """Without the merges that are proved never to fire.

    A merge fires if its halves form side by side, with no merge across the seam coming first. To
    see that, the halves are taken apart along the seam, the later one first.
    """
    # A repeated merge counts at its last rank, and the proof goes through them in order.
    if len({*map("".join, merges)}) == len(merges) or len({*merges}) < len(merges):
        return merges
    formed = dict.fromkeys(letters, -1)  # The rank of the merge that is known to form each token.
    kept: dict[Merge, int] = {}
    for rank, merge in enumerate(merges):
        left, right = merge
        if (token := left + right) in formed:
            continue
        if left not in formed or right not in formed:
            kept[merge] = rank  # Undecided, unless a later merge turns out to form the token.
            continue
        while True:
            left_rank, right_rank = formed[left], formed[right]
            if left_rank > right_rank:
                left, before = merges[left_rank][1], left_rank
            elif right_rank >= 0:
                right, before = merges[right_rank][0], right_rank + 1  # A tie goes to the left.
            else:
                formed[token] = kept[merge] = rank
                break
            if kept.get((left, right), rank) < before:
                break
    return [merge for merge, rank in kept.items() if formed.get("".join(merge), rank) == rank]
