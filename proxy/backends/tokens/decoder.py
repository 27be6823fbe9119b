"""From a worker's chunks to events. This runs for every token, and does no I/O.

Neither the events' meaning nor the usage depends on how the worker batches ids: they are scanned
one by one, but for runs of text in which no thought can begin or end. The id that ends a round is
counted, but never shown.
"""

from collections.abc import Callable, Sequence, Set
from functools import lru_cache

from proxy.backends.tokens.stops import Stops
from proxy.core.events import (
    CallDelta,
    Event,
    Finish,
    FinishReason,
    Logprob,
    Logprobs,
    Span,
    Started,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.core.request import Generation, Request
from proxy.formats import Scanner
from proxy.model import Tokenizer
from proxy.workers.adapter import Chunk, TokenLogprob


class TokenDecoder:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        encode: Callable[[str], Sequence[int]],
        ends: frozenset[int],
        hidden: Set[int],
    ) -> None:
        """`ends` are the ids that end the round, and `hidden` those that show only in arguments.
        `encode` gives the ids of text that follows other tokens. `read_with` must follow."""
        self._request, self._tokenizer, self._encode = request, tokenizer, encode
        self.ends, self._hidden = ends, hidden
        self.prompt = len(request.prompt.ids) if request.prompt else 0
        """Its length. With images, the worker's count takes the place of this."""
        self.limit = self.count = self.reasoning = 0
        self.ids: list[int] = []
        """They spell the output. For a protocol that leaves some out, `count` may differ."""
        self.exact = True
        """False once some of `ids` are the tokenizer's guess, or are missing."""
        self._worker = ""
        self._before = self._cached = 0
        self._started = self._continued = False

    def read_with(self, scanner: Scanner | None, bound: bool) -> None:
        """Read what comes next with this scanner. `bound` says that a grammar shapes it."""
        self._scanner, self._text = scanner, self._tokenizer.stream()
        self.thinking = scanner is not None and scanner.thinking
        self.end: FinishReason | None = None

        self._closers: dict[int, str] = {}
        """The tokens without which a thought does not end. A grammar sees only characters."""
        if scanner and not bound:
            self._closers = self._tokenizer.added_in(scanner.spelling.ends)
            scanner.spelling.tokens = self._closers.values()
        self._notable = _union(self.ends, *self._closers)

        sampling = self._request.sampling
        stops = sampling.stop and [*filter(None, sampling.stop)]
        self._stops = Stops(stops, sampling.min_tokens or 0) if stops else None
        # A stop string is traced to its token, so then no run of tokens is scanned as one.
        self._run_scanner = None if stops else scanner

    def written_by(self, worker: str) -> None:
        """The chunks that follow are a new lease's, whose counts start from nothing."""
        self._continued = bool(self._worker)
        self._worker, self._before = worker, self.count

    @property
    def mid_character(self) -> bool:
        return self._text.pending

    def opens_call(self) -> bool:
        return self._scanner is not None and self._scanner.in_head

    def split(self, chars: int) -> tuple[int, Sequence[int]]:
        """How many ids lie whole within the output's first `chars`, and the ids of the rest."""
        text, kept, length, read = self._tokenizer.stream(), 0, 0, 0
        for at, token in enumerate(self.ids, 1):
            if (read := read + len(text.step(token))) > chars:
                break
            if not text.pending:
                kept, length = at, read
        return kept, self._encode(self._tokenizer.decode(self.ids[kept:])[: chars - length])

    def rewind(self, ids: list[int]) -> None:
        """Let `ids` be the output so far. `read_with` must follow."""
        self.count = max(self.count + len(ids) - len(self.ids), 0) if ids else 0
        self.ids, self.reasoning = ids, min(self.reasoning, self.count)
        self.exact = self.exact or not ids

    def decode(self, chunk: Chunk) -> list[Event]:
        events: list[Event] = []
        if chunk.cached_tokens and not self._continued:  # A later lease finds the first one's.
            self._cached = chunk.cached_tokens
        before = self.count
        if chunk.text is not None:
            over = self._take_text(chunk, events)
        elif before or len(chunk.ids) < 3:
            over = self._take_ids(chunk.ids, events)
        else:  # Nothing is known to be plain until the scanner has seen how the output begins.
            over = self._take_ids(chunk.ids[:1], events) or self._take_ids(chunk.ids[1:], events)
        if len(events) > 1:
            events = _merged(events)
        if not self._started:
            self._started = True
            events.insert(0, Started(self.prompt))
        if last := over or chunk.finish:
            self._drain(chunk, events)
        if logprobs := chunk.logprobs:
            events += self._logprobs(logprobs[: max(self.count - before, 0)] if over else logprobs)
        if last:
            events.append(self._finish(chunk))
        return events

    def _take_ids(self, ids: Sequence[int], events: list[Event]) -> bool:
        """True if the proxy must end the round, because the worker would go on."""
        is_plain = None
        if len(ids) > 1 and (scanner := self._run_scanner):
            ids, is_plain = self._after_run(ids, scanner, events), scanner.is_plain
        run: list[str] = []
        over = False
        for token in ids:
            # After a last token the worker's own finish is awaited, since it brings the counts.
            if over := self.end is not None:
                break
            self.ids.append(token)
            self.count += 1
            if token in self._notable:
                if token in self.ends:
                    self.end = "stop"
                    continue
                # The scanner must have all that comes before, to know where the token stands.
                if self._scan("".join(run) + self._text.flush(), len(run), events):
                    return True
                run = []
                self._vouch(self._closers[token])
            if self.count >= self.limit:
                self.end = "length"
            hidden = token in self._hidden and not (self._scanner and self._scanner.in_arguments)
            text = "" if hidden else self._text.step(token)
            if is_plain and is_plain(text):
                run.append(text)
                continue
            if run:
                self._scan("".join(run), len(run), events)
                run = []
            if self._scan(text, 1, events):
                return True
        if run:
            self._scan("".join(run), len(run), events)
        return over

    def _after_run(
        self, ids: Sequence[int], scanner: Scanner, events: list[Event]
    ) -> Sequence[int]:
        """Most batches are one run, up to their end. Take that at once, and give the rest."""
        run = ids[:-1] if ids[-1] in self._notable else ids
        fits = self.end is None and self.count + len(run) < self.limit
        ordinary = fits and self._notable.isdisjoint(run) and self._hidden.isdisjoint(run)
        text = self._text.peek(run) if ordinary else None
        if not (text and (scanner.is_plain(text) or scanner.is_thoughtless(text))):
            return ids
        self.ids += run
        self.count += len(run)
        self._scan(text, len(run), events)
        return ids[len(run) :]

    def _take_text(self, chunk: Chunk, events: list[Event]) -> bool:
        text, total = chunk.text or "", chunk.completion_tokens
        tokens = self._before + total - self.count if total else len(chunk.ids)
        if tokens < 0:
            tokens = 0
        self.count += tokens
        self.exact = self.exact and tokens == len(chunk.ids)
        self.ids += chunk.ids if tokens == len(chunk.ids) or not text else self._encode(text)
        if chunk.ids and chunk.ids[-1] in self.ends:
            self.end = "stop"
        # Such a chunk is one token, after any that ended inside a character. Its id may be missing.
        if not chunk.ids or chunk.ids[-1] in self._closers:
            self._vouch(text)
        return self._scan(text, tokens, events)

    def _vouch(self, text: str) -> None:
        if self._scanner:
            self._scanner.spelling.vouch(text)

    def _scan(self, text: str, tokens: int, events: list[Event]) -> bool:
        """Add the events for `text`, which took `tokens` tokens. True if a stop string matched."""
        scanner = self._scanner
        if not text:
            self.reasoning += tokens if self.thinking else 0
            return False
        if scanner is None:
            new: list[Event] = [TextDelta(text)]
        else:
            new = scanner.feed(text)
            thinking = scanner.thinking
            if thinking or self.thinking:
                self.reasoning += tokens
                self.thinking = thinking
        if (stops := self._stops) is None:
            events += new
            return False
        stops.track(text, self.count)
        events += stops.feed(new)
        return stops.matched is not None

    def _drain(self, chunk: Chunk, events: list[Event]) -> None:
        """Add what the detokenizer, the scanner and the stop strings still hold."""
        stops = self._stops
        if not (stops and stops.matched) and not self._scan(self._text.flush(), 0, events):
            cut = (self.end or chunk.finish) == "length"
            rest = [] if self._scanner is None else self._scanner.finish(cut)
            events += rest if stops is None else stops.feed(rest) + stops.flush()
        if stops and stops.matched:
            surplus, self.count = self.count - stops.tokens(), stops.tokens()
            if self.exact:
                del self.ids[len(self.ids) - surplus :]

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> list[Event]:
        spell = self._tokenizer.token_bytes
        tokens = [
            Logprob(spell(one.id), one.logprob, tuple(Logprob(spell(i), p) for i, p in one.top))
            for one in entries
            if one.id not in self.ends
        ]
        return [Logprobs(tokens)] if tokens else []

    def _finish(self, chunk: Chunk) -> Finish:
        prompt, count = self.prompt, self.count
        usage = Usage(prompt, count, min(self._cached, prompt), min(self.reasoning, count))
        if self._stops is not None and self._stops.matched is not None:
            return Finish("stop", usage, stop=self._stops.matched)
        # A next round can extend only ids that spell the reply exactly.
        exact = len(self.ids) == count
        generation = Generation(self._request, self.ids, self._worker) if exact else None
        return Finish(self.end or chunk.finish or "stop", usage, generation=generation)


@lru_cache(64)
def _union(ids: frozenset[int], *more: int) -> frozenset[int]:
    """Nearly all rounds have the same."""
    return ids.union(more)


def _merged(events: list[Event]) -> list[Event]:
    """Join neighbouring deltas, so that the stages above pay once for a batch of ids."""
    merged = events[:1]
    for event in events[1:]:
        if (joined := _join(merged[-1], event)) is None:
            merged.append(event)
        else:
            merged[-1] = joined
    return merged


def _join(first: Event, second: Event) -> Event | None:
    if isinstance(first, (TextDelta, ThoughtDelta, CallDelta)) and type(second) is type(first):
        return type(first)(first.text + second.text)
    if (
        type(first) is Span
        and type(second) is Span
        and first.owner == second.owner
        and len(first.events) == len(second.events) == 1
        and (delta := _join(first.events[0], second.events[0])) is not None
    ):
        return Span(first.owner, first.raw + second.raw, (delta,))
    return None
