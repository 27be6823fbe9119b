"""vLLM's `/v1/completions`, with token ids both ways."""

from typing import Any, Literal

import msgspec

from proxy.core.errors import WorkerFailed
from proxy.workers.adapter import Chunk, Chunks, Job, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import Card, DecodedChunks, Engine, cards
from proxy.workers.engines.vllm_grpc import constraint
from proxy.workers.transport.http import HttpTransport


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Completion(msgspec.Struct):
    text: str = ""
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: tuple[_Completion, ...] = ()
    usage: _Usage | None = None
    error: Any = None


_parse = msgspec.json.Decoder(_Event).decode


class VllmHttp(Engine[HttpTransport]):
    _model: str | None = None

    async def describe(self) -> WorkerInfo:
        listed = {card.id: card for card in await cards(self._transport)}
        name = self._settings.served_name or self._settings.name
        listed = listed or {name: Card(name)}
        if name not in listed and not self._settings.served_name:
            name = next(iter(listed))
        if name not in listed:
            served = ", ".join(listed)
            raise WorkerFailed(f"The worker serves {served}, not {name!r}; check served_name.")
        self._model = name
        # A LoRA adapter has the tokenizer and the context of its base.
        base = listed.get(listed[name].parent or name, listed[name])
        return WorkerInfo(
            "vllm",
            model=name,
            tokenizer=base.root,
            context_length=base.max_model_len,
            grammars=fields.ALL_GRAMMARS,
        )

    async def check(self) -> None:
        await self._transport.get("/health", "/v1/models")

    async def generate(self, job: Job) -> Chunks:
        sampling = job.sampling
        body = {
            "model": self._model or self._settings.served_name,
            "request_id": job.id,
            "prompt": fields.prompt_ids(job.prompt),
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "skip_special_tokens": False,
            "logit_bias": dict(sampling.logit_bias or {}) or None,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": sampling.ignore_eos,
            **fields.given(
                sampling, *fields.COMMON, "max_tokens", "min_tokens", "logprobs", "seed"
            ),
        }
        if (grammar := job.grammar) and grammar.kind == "choice":
            body["structured_outputs"] = {"choice": fields.choices(grammar)}
        elif grammar:
            body["structured_outputs"] = constraint(grammar, schema="json")
        events = await self._transport.stream("/v1/completions", body, job.headers)
        return DecodedChunks(events, _Reader(self._transport, sampling.logprobs or 0).decode)


class _Reader:
    """Holds the finish reason back for the usage, which follows it in an event of its own."""

    def __init__(self, transport: HttpTransport, alternatives: int) -> None:
        self._transport = transport
        self._alternatives = alternatives
        self._cached = 0
        self._finish: Literal["stop", "length"] | None = None

    def decode(self, data: bytes) -> Chunk | None:
        event = _Event() if data == b"[DONE]" else _parse(data)
        if event.error:
            raise self._transport.failure(event.error)
        if event.usage and (details := event.usage.prompt_tokens_details):
            self._cached = details.cached_tokens or 0
        if not event.choices:
            return Chunk(cached_tokens=self._cached, finish=self._finish) if self._finish else None
        choice = event.choices[0]
        if choice.finish_reason:
            self._finish = fields.finish(choice.finish_reason)
        if ids := choice.token_ids:
            return Chunk(ids, None, self._logprobs(ids, choice.logprobs) if choice.logprobs else ())
        if ids is None and choice.text:
            raise WorkerFailed('The worker returns no token ids; use protocol = "chat" with it.')
        return None

    def _logprobs(self, ids: list[int], odds: _Logprobs) -> list[TokenLogprob]:
        tops = (
            [(int(name.removeprefix("token_id:")), value) for name, value in (top or {}).items()]
            for top in odds.top_logprobs or ()
        )
        return [
            fields.logprob(token, value, next(tops, ()), self._alternatives)
            for token, value in zip(ids, odds.token_logprobs, strict=True)
        ]
