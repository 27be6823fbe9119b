"""Text to token ids and back, whichever files the model ships.

Decoding is by bytes and needs no context, so a text decodes the same whole or streamed.
"""

import codecs
from collections.abc import Iterable, Sequence
from functools import lru_cache

from proxy.model.vocabulary import Vocabulary


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.vocab_size = vocabulary.size
        self.added_ids = {id: token.text for id, token in vocabulary.added.items()}
        self.special_ids = {id: tok.text for id, tok in vocabulary.added.items() if tok.special}
        """The part of `added_ids` that the model flags as special."""
        self._whole: dict[int, str] = {}
        """The tokens seen so far that are whole characters."""
        # Its own cache, since a shared one would keep a tokenizer that a reload has replaced.
        self.added_in = lru_cache(maxsize=64)(self._added_in)

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """Added tokens in `text` become their ids. `framed` adds the model's first token."""
        return self.vocabulary.encode(text, framed)

    def frame(self, ids: list[int]) -> list[int]:
        """Add what `framed` adds, to the ids of a text that was encoded without it."""
        bare, whole = self.encode("a"), self.encode("a", framed=True)
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return whole[:start] + ids + whole[start + len(bare) :]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are kept."""
        stream = self.stream()
        return "".join(map(stream.step, ids)) + stream.flush()

    def token_bytes(self, id: int) -> bytes:
        """Empty for an id beyond the vocabulary, which a model with a padded one can sample."""
        if id in self.added_ids:
            return self.added_ids[id].encode()
        return self.vocabulary.piece(id) if 0 <= id < self.vocab_size else b""

    def _added_in(self, markers: tuple[str, ...]) -> dict[int, str]:
        """The added tokens in `markers`, but for runs of whitespace, which mark nothing."""
        added, ids = self.added_ids, (id for text in markers for id in self.encode(text))
        return {id: added[id] for id in ids if added.get(id, "").strip()}

    def stream(self) -> "Detokenizer":
        return Detokenizer(self, self._whole)


class Detokenizer:
    """Decodes one output. It never splits a character; bytes that form none become U+FFFD."""

    __slots__ = ("_pending", "_tokenizer", "_whole")

    def __init__(self, tokenizer: Tokenizer, whole: dict[int, str]) -> None:
        self._tokenizer = tokenizer
        self._whole = whole
        self._pending = b""

    def step(self, id: int) -> str:
        text = self._whole.get(id)
        if text is not None and not self._pending:
            return text
        piece = self._tokenizer.token_bytes(id)
        data = self._pending + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        if piece and text.encode() == piece == data:
            self._whole[id] = text
        self._pending = data[used:]
        return text

    def peek(self, ids: Sequence[int]) -> str | None:
        """Their text, if each is known to spell whole characters, so that none needs a `step`."""
        try:
            return None if self._pending else "".join(map(self._whole.__getitem__, ids))
        except KeyError:
            return None

    @property
    def pending(self) -> bool:
        """Whether the ids so far end inside a character."""
        return bool(self._pending)

    def flush(self) -> str:
        """What is left of a character that the output ended in."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
