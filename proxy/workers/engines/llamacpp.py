"""llama.cpp's `/completion`.

Its stream skips the ids of tokens that end inside a character, so chunks carry its text.
"""

import math
from typing import Any

import msgspec

from proxy.core.errors import InvalidRequest
from proxy.core.request import Grammar
from proxy.workers.adapter import Chunk, Chunks, Job, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields, gbnf
from proxy.workers.engines.base import DecodedChunks, HttpEngine, cards, stated
from proxy.workers.transport.http import HttpTransport

_A_TILDE = Grammar("grammar", 'root ::= "a~"')


class _Odds(msgspec.Struct):
    id: int
    logprob: float | None = None
    top_logprobs: "tuple[_Odds, ...]" = ()


class _Timings(msgspec.Struct):
    cache_n: int = 0


class _Event(msgspec.Struct):
    content: str = ""
    tokens: tuple[int, ...] = ()
    tokens_predicted: int = 0
    completion_probabilities: tuple[_Odds, ...] = ()
    stop: bool = False
    stop_type: str | None = None
    stopped_limit: bool = False
    """Older builds have this in place of `stop_type`."""
    timings: _Timings | None = None
    error: Any = None


class _Slot(msgspec.Struct):
    n_ctx: int = 0


class _Props(msgspec.Struct):
    default_generation_settings: _Slot = msgspec.field(default_factory=_Slot)


_parse = msgspec.json.Decoder(_Event).decode


class LlamaCpp(HttpEngine):
    async def describe(self) -> WorkerInfo:
        props = await stated(self._transport, _Props, "/props")
        card = next(iter(await cards(self._transport)), None)
        return WorkerInfo(
            "llamacpp",
            model=self._settings.served_name or (card.id if card else None),
            context_length=props.default_generation_settings.n_ctx or None,
            vocab_size=card.meta.get("n_vocab") if card and card.meta else None,
            grammar_start="first_token",
            grammars=fields.ALL_GRAMMARS - {"regex", "structural_tag"},
            unsupported=frozenset({"min_tokens"}),
        )

    async def check(self) -> None:
        await self._transport.get("/health", "/props", "/v1/models")

    async def generate(self, job: Job) -> Chunks:
        sampling = job.sampling
        body = {
            "prompt": fields.prompt_ids(job.prompt),
            "stream": True,
            "cache_prompt": True,
            "return_tokens": True,
            "preserved_tokens": job.markers,
            "logit_bias": list((sampling.logit_bias or {}).items()),
            "ignore_eos": sampling.ignore_eos,
            "n_probs": 0 if sampling.logprobs is None else max(sampling.logprobs, 1),
            **fields.given(sampling, "temperature", *fields.RANDOM, "seed", n_predict="max_tokens"),
            **fields.given(sampling, "frequency_penalty", "presence_penalty"),
            **fields.given(sampling, repeat_penalty="repetition_penalty"),
            **(_constraint(job.grammar) if job.grammar else {}),
        }
        if self._settings.served_name:
            body["model"] = self._settings.served_name
        if job.grammar and job.grammar.kind == "grammar":
            await self._try_grammar(body, job)
        # The fields that feed a grammar are internal, so they are tried first.
        if job.begun and await self._first_token(body | _fed(_A_TILDE, "a"), job) == "~":
            body |= _fed(*job.begun)
        return await self._send(body, job)

    async def _send(self, body: dict[str, Any], job: Job) -> Chunks:
        events = await self._transport.stream("/completion", body, job.headers)
        return DecodedChunks(events, _Reader(self._transport, job).decode)

    async def _try_grammar(self, body: dict[str, Any], job: Job) -> None:
        gbnf.judge(await self._first_token(body | {"grammar": gbnf.trial(body["grammar"])}, job))

    async def _first_token(self, body: dict[str, Any], job: Job) -> str | None:
        chunks = await self._send(body | {"n_predict": 1}, job)
        try:
            return (await chunks.read()).text
        finally:
            chunks.cancel()


class _Reader:
    """Matches stop tokens, which llama.cpp does not take."""

    def __init__(self, transport: HttpTransport, job: Job) -> None:
        self._transport = transport
        self._stops = frozenset(job.sampling.stop_token_ids)
        self._alternatives = job.sampling.logprobs or 0
        self._limit = job.sampling.max_tokens or math.inf
        self._stopped_at = 0

    def decode(self, data: bytes) -> Chunk | None:
        event = _parse(data)
        if event.error:
            raise self._transport.failure(event.error)
        # One event past a stop token is read: if it is the last, it has the cached count.
        if event.stop or self._stopped_at:
            cut = event.stopped_limit or event.tokens_predicted >= self._limit
            reason = event.stop_type or ("limit" if cut else "eos")
            return Chunk(
                text="" if self._stopped_at else event.content,
                cached_tokens=event.timings.cache_n if event.timings else 0,
                completion_tokens=self._stopped_at or event.tokens_predicted,
                finish="stop" if self._stopped_at else fields.finish(reason),
            )
        chunk = Chunk(event.tokens, event.content, completion_tokens=event.tokens_predicted)
        if not self._stops.isdisjoint(event.tokens):
            self._stopped_at, chunk.text = event.tokens_predicted, ""
        chunk.logprobs = [self._logprob(each) for each in event.completion_probabilities]
        return chunk if event.tokens_predicted or chunk.text or chunk.ids else None

    def _logprob(self, odds: _Odds) -> TokenLogprob:
        tops = ((top.id, top.logprob) for top in odds.top_logprobs)
        return fields.logprob(odds.id, odds.logprob, tops, self._alternatives)


def _fed(grammar: Grammar, text: str) -> dict[str, Any]:
    return _constraint(grammar) | {"generation_prompt": text, "grammar_type": "tool_calls"}


def _constraint(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind == "choice":
        return {"grammar": gbnf.choice(fields.choices(grammar))}
    grammar = fields.basic(grammar)
    if grammar.kind == "json_schema":
        return {"json_schema": msgspec.Raw(grammar.value)}
    if grammar.kind == "grammar":
        return {"grammar": grammar.value}
    # The server would ignore a field that it does not know, and generate freely.
    raise InvalidRequest(f"llama.cpp cannot enforce a {grammar.kind}.", param="constraint")
