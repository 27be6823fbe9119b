"""Rendered text to token ids, remembered in segments.

A tokenizer first cuts a text at its added tokens, and encodes each stretch between them alone. So
the ids of a text are the ids of its segments, joined, provided that each segment starts at such a
token and that the token matches whatever comes before it. A conversation that grows keeps its
earlier segments, and only the new ones are encoded.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from sys import getsizeof

from msgspec import Struct

from proxy.core.request import Prompt
from proxy.model.escape import Escaper, unescape
from proxy.model.tokenizer import Tokenizer
from proxy.prompt.counter import Counter
from proxy.prompt.ids import TokenIds
from proxy.store.cache import Cache

_MIN_SEGMENT = 256
"""Characters. A shorter stretch costs as much to look up as to encode."""
_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Clients that cut text in UTF-16 leave half a pair behind, which no tokenizer takes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return _SURROGATE.sub("\ufffd", text)
    return text


class Segment(Struct, gc=False):
    escaped: str
    ids: TokenIds
    size: int = 0
    """The bytes of memory that it takes."""

    def __post_init__(self) -> None:
        self.size = getsizeof(self.escaped) + 4 * len(self.ids.array) + len(self.ids.varints) + 300


def prompt_of(segments: list[Segment], opening: str) -> Prompt:
    """`opening` is escaped."""
    ids = TokenIds.join([segment.ids for segment in segments])
    return Prompt(ids, partial(_text_of, segments), unescape(opening))


def _text_of(segments: list[Segment]) -> str:
    return well_formed(unescape("".join(segment.escaped for segment in segments)))


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, controls: Mapping[str, int], escaper: Escaper, cache_bytes: int
    ) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._controls = controls
        self._control_ids = frozenset(controls.values())
        self._control = escaper.control
        self._added = {text: self._vocabulary.added[id] for text, id in controls.items()}
        self._boundaries = {
            text for text, token in self._added.items() if not (token.lstrip or token.contextual)
        }
        self._contextual = any(token.contextual for token in self._added.values())
        self._cache = Cache[Segment]("tokens", cache_bytes)

    def encode(self, escaped: str, salt: str | None, counter: Counter | None) -> list[Segment]:
        """A hit is quicker than a miss, which tells of others' prompts, so a salt counts here.
        A short text needs no `counter`."""
        return [self._encode_segment(each, salt, counter) for each in self._segments(escaped)]

    def encode_rest(self, escaped: str, counter: Counter | None = None) -> TokenIds:
        """Encode text that follows other tokens."""
        return TokenIds.of(self._piece_by_piece(well_formed(escaped), False, counter))

    def _segments(self, escaped: str) -> Iterator[str]:
        start = 0
        for token in self._control.finditer(escaped):
            if token.start() - start >= _MIN_SEGMENT and token[0] in self._boundaries:
                yield escaped[start : token.start()]
                start = token.start()
        yield escaped[start:]

    def _encode_segment(self, text: str, salt: str | None, counter: Counter | None) -> Segment:
        if len(text) < _MIN_SEGMENT:
            return self._new_segment(text, counter)
        if (segment := self._cache.get(key := (salt, text) if salt else text)) is None:
            segment = self._new_segment(text, counter)
            # The cache counts a key that is the text itself.
            self._cache.put(key, segment, segment.size + (len(salt) if salt else -len(text)))
        return segment

    def _new_segment(self, text: str, counter: Counter | None) -> Segment:
        return Segment(text, TokenIds.of(self._encode_uncached(well_formed(text), counter)))

    def _encode_uncached(self, escaped: str, counter: Counter | None) -> list[int]:
        text, controls = unescape(escaped), self._control.findall
        if len(text) == len(escaped) or controls(text) == controls(escaped):
            ids = counter.encode(self._plain, text) if counter else self._plain(text)
            # A token that is matched after normalizing can be typed in look-alike characters.
            if not self._contextual:
                return ids
            if sum(map(self._control_ids.__contains__, ids)) <= len(controls(escaped)):
                return ids
            if counter:
                counter.take_back(text, ids)
        return self._piece_by_piece(escaped, True, counter)

    def _plain(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, False)

    def _piece_by_piece(self, escaped: str, first: bool, counter: Counter | None) -> list[int]:
        """Take the template's tokens by their ids, and encode what lies between them as text."""
        parts = self._control.split(escaped)
        ids: list[int] = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self._controls[part])
                continue
            if index and self._added[parts[index - 1]].rstrip:
                part = part.lstrip()
            if index + 1 < len(parts) and self._added[parts[index + 1]].lstrip:
                part = part.rstrip()
            if part:
                spell, text = partial(self._spell, first=first and not index), unescape(part)
                ids += counter.encode(spell, text) if counter else spell(text)
        return ids

    def _spell(self, text: str, first: bool) -> list[int]:
        ids = self._vocabulary.spell(text, first)
        if self._control_ids.isdisjoint(ids):
            return ids
        # A vocabulary that learned a control token can reach it from plain text too.
        spelled: list[int] = []
        for id in ids:
            token = self._vocabulary.added[id].text if id in self._control_ids else ""
            if token and token in text:
                spelled += [n for letter in token for n in self._vocabulary.spell(letter, False)]
            else:
                spelled.append(id)
        return spelled
