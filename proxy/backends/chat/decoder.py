"""An upstream's stream as events.

Its own thoughts and calls become spans, like those of our scanner, so the same middleware claims
them and the toggles keep their meaning. A stream that ends with no finish reason is a failure.
"""

import math
from collections.abc import Callable, Iterable

from proxy.backends.chat import wire
from proxy.backends.chat.calls import CallAssembler
from proxy.core.errors import WorkerFailed
from proxy.core.events import (
    Event,
    Finish,
    FinishReason,
    Logprob,
    Logprobs,
    Span,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.formats import Scanner
from proxy.workers.transport.http import Events, HttpTransport

_FAILED = ("abort", "error", "insufficient_system_resource")
_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}


class ChatDecoder:
    def __init__(
        self,
        transport: HttpTransport,
        stream: Events,
        decode: Callable[[bytes], wire.Update],
        scanner: Scanner | None,
        used_ids: Iterable[str],
    ) -> None:
        self._transport, self._stream, self._scanner = transport, stream, scanner
        self._decode = decode
        self._calls = CallAssembler(used_ids)
        self._held: list[Event] = []
        """Text and thought that came in the middle of a call."""
        self._thinking = False
        self._reason: FinishReason | None = None
        self._stop: str | None = None
        self._usage = Usage()

    async def read(self) -> list[Event]:
        data = await self._stream.read()
        if data is None or data.startswith(b"[DONE]"):
            events = self._finish()
            await self._stream.drain()
            return events
        try:
            update = self._decode(data)
            if update.error or update.object == "error":
                raise self._transport.failure(wire.document(data))
            if update.usage is not None:
                self._usage = _usage(update.usage)
            return self._choice(update.choices[0]) if update.choices else []
        except (ValueError, RecursionError) as error:
            raise WorkerFailed(f"The worker sent a chunk that cannot be read: {error}") from None

    def cancel(self) -> None:
        self._stream.cancel()

    def _choice(self, choice: wire.UpdateChoice) -> list[Event]:
        events: list[Event] = []
        if (delta := choice.delta) is None:
            self._text(choice.text, events)
        else:
            # Some upstreams send the same thought under both names.
            self._thought(delta.reasoning_content or delta.reasoning, events)
            if isinstance(delta.content, list):
                self._parts(delta.content, events)
            else:
                self._text(delta.content or delta.refusal, events)
            for part in delta.tool_calls or ():
                self._end_thought(events)
                events += self._calls.feed(part)
        if choice.logprobs is not None and (tokens := _logprobs(choice.logprobs)):
            events.append(Logprobs(tokens))
        if reason := choice.finish_reason:
            if reason in _FAILED:
                raise WorkerFailed(f"The worker gave up the request ({reason}).")
            # Whether it ended in calls is for the middleware to say.
            self._reason = _REASONS.get(reason, "stop")
            stop = choice.stop_reason or choice.matched_stop
            self._stop = stop if isinstance(stop, str) else None
        return events

    def _parts(self, parts: list[wire.ContentPart], events: list[Event]) -> None:
        for part in parts:
            thought = part.thinking
            if isinstance(thought, list):
                thought = "".join(inner.text or "" for inner in thought)
            self._thought(thought, events)
            self._text(part.text, events)

    def _text(self, text: str | None, events: list[Event]) -> None:
        if text:
            self._end_thought(events)
            self._add(self._scanner.feed(text) if self._scanner else [TextDelta(text)], events)

    def _thought(self, text: str | None, events: list[Event]) -> None:
        if text:
            raw = text if self._thinking else "<think>" + text
            self._thinking = True
            self._add([Span("thought", raw, (ThoughtDelta(text),))], events)

    def _end_thought(self, events: list[Event]) -> None:
        if self._thinking:
            self._thinking = False
            self._add([Span("thought", "</think>")], events)

    def _add(self, new: list[Event], events: list[Event]) -> None:
        if self._calls.pending:
            events += self._calls.close_whole()
        self._held += new
        if not self._calls.pending:
            events += self._held
            self._held.clear()

    def _finish(self) -> list[Event]:
        if self._reason is None:
            raise WorkerFailed("The worker's stream ended before its reply did.")
        cut = self._reason != "stop"
        events = self._calls.finish(cut)
        if not cut:
            self._end_thought(events)
        self._add(self._scanner.finish(cut) if self._scanner else [], events)
        return [*events, Finish(self._reason, self._usage, self._stop)]


def _usage(counts: wire.Counts) -> Usage:
    prompt = counts.prompt_tokens_details or wire.Details()
    completion = counts.completion_tokens_details or wire.Details()
    return Usage(
        counts.prompt_tokens or 0,
        counts.completion_tokens or 0,
        prompt.cached_tokens or 0,
        completion.reasoning_tokens or counts.reasoning_tokens or 0,
    )


def _logprobs(odds: wire.Odds) -> list[Logprob]:
    if odds.content is not None:
        return [_logprob(token) for token in odds.content]
    tokens = odds.tokens or []
    tops = odds.top_logprobs or [None] * len(tokens)
    return [
        _logprob(wire.Token(token, value, None, [wire.Token(*one) for one in (top or {}).items()]))
        for token, value, top in zip(tokens, odds.token_logprobs or (), tops, strict=False)
    ]


def _logprob(token: wire.Token) -> Logprob:
    return Logprob(
        token.token.encode() if token.bytes is None else bytes(token.bytes),
        -math.inf if token.logprob is None else token.logprob,
        tuple(map(_logprob, token.top_logprobs or ())),
    )
