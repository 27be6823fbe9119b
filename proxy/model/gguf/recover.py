"""The header of a GGUF file that is out of reach, worked out from the bytes of each token.

Merges are taken to have been learned in the order of the ids, as they nearly always are. The result
is a guess until a worker's sample confirms it.
"""

import re
from collections.abc import Mapping, Sequence

from proxy.core.request import Json
from proxy.model.gguf.convert import BYTE, CONTROL, NORMAL, PREFIX, UNUSED, USER_DEFINED
from proxy.model.gguf.splitters import FROM_BYTE_LEVEL
from proxy.model.sample import Sample

RECOVERED = "gguf_header.json"
"""The file in a model's folder that holds such a header."""

_TO_BYTE_LEVEL = {byte: letter for letter, byte in FROM_BYTE_LEVEL.items()}
_MARKER = re.compile(r"[A-Za-z].*(?:[>\]|]|｜)".encode())


def markers(pieces: Sequence[bytes]) -> dict[int, str]:
    """The tokens that cannot have been learned, since text is cut between a word and a bracket."""
    return {id: p.decode(errors="replace") for id, p in enumerate(pieces) if _MARKER.search(p)}


def recover(
    pieces: Sequence[bytes], added: Mapping[int, str], named: Mapping[str, str], sample: Sample
) -> Json:
    """`pieces` has each id's bytes, but none for a control token. `added` has those, and the other
    tokens that are found in a text before it is cut. `named` has `bos` and `eos`."""
    # SentencePiece has a token for each byte, beside those for its characters.
    by_pieces = pieces.count(b"a") > 1
    bytes_from = pieces.index(b"\0") if by_pieces else -256
    types: dict[str, int] = {}
    for id, piece in enumerate(pieces):
        text, type = piece.decode(errors="replace"), NORMAL
        if not piece:
            text, type = added.get(id, ""), CONTROL
        elif 0 <= id - bytes_from < 256:
            text, type = f"<0x{piece[0]:02X}>", BYTE
        elif id in added:
            type = USER_DEFINED
        elif by_pieces:
            text = text.replace(" ", "▁")
        else:
            text = piece.decode("latin-1").translate(_TO_BYTE_LEVEL)
        types |= {text: type} if text and text not in types else {f"[PAD{id}]": UNUSED}
    tokens = [*types]
    own: Json = {
        "model": "gpt2",
        "pre": "unknown",
        "tokens": tokens,
        "token_type": [*types.values()],
    }
    own |= {f"{name}_token_id": tokens.index(text) for name, text in named.items() if text in types}
    if by_pieces:
        prefixed = next(filter(None, (pieces[id] for id in sample.ids))).startswith(b" ")
        # The vocabularies that put a space first also join runs of spaces last.
        scores = [
            -len(tokens) if prefixed and not t.strip("▁") else -n for n, t in enumerate(tokens)
        ]
        own |= {"model": "llama", "add_space_prefix": prefixed, "scores": scores}
    return {PREFIX + key: value for key, value in own.items()}
