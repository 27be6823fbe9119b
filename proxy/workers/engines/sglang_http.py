"""SGLang's `/generate`."""

from typing import Any

import msgspec

from proxy.workers.adapter import Chunk, Chunks, Job, WorkerInfo
from proxy.workers.engines import fields, sglang
from proxy.workers.engines.base import DecodedChunks, Engine, cards, stated
from proxy.workers.transport.http import HttpTransport

INFO = ("/server_info", "/get_server_info", "/model_info", "/get_model_info")
"""Where its versions tell of their model."""
_Entry = tuple[float | None, int, str | None]


class _Finish(msgspec.Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Entry] | None = None
    output_top_logprobs: list[list[_Entry] | None] | None = None


class _Event(msgspec.Struct):
    output_ids: list[int] = []
    meta_info: _Meta | None = None
    error: Any = None


class _Server(msgspec.Struct):
    model_path: str | None = None
    served_model_name: str | None = None
    tokenizer_path: str | None = None
    max_req_input_len: int | None = None
    max_total_num_tokens: int | None = None
    preferred_sampling_params: Any = None


_parse = msgspec.json.Decoder(_Event).decode


class SglangHttp(Engine[HttpTransport]):
    async def describe(self) -> WorkerInfo:
        server = await stated(self._transport, _Server, *INFO)
        contexts = [card.max_model_len for card in await cards(self._transport)]
        return WorkerInfo(
            "sglang",
            model=server.served_model_name or server.model_path,
            tokenizer=server.tokenizer_path or server.model_path,
            # It refuses a request that could outgrow its cache, which may be the smaller.
            context_length=fields.least(
                server.max_req_input_len, server.max_total_num_tokens, *contexts
            ),
            sampling=fields.defaults(server.preferred_sampling_params),
            grammar_start="first_token",
            grammars=fields.ALL_GRAMMARS,
        )

    async def check(self) -> None:
        """`/health` is last, because it generates a token."""
        await self._transport.get("/ready", "/v1/models", *INFO, "/health")

    async def generate(self, job: Job) -> Chunks:
        body = {
            "rid": job.id,
            "input_ids": fields.prompt_ids(job.prompt),
            "stream": True,
            "sampling_params": {
                "stop_token_ids": job.sampling.stop_token_ids,
                **({"logit_bias": bias} if (bias := sglang.logit_bias(job)) else {}),
                **fields.given(job.sampling, sampling_seed="seed"),
                **sglang.sampling_params(job),
            },
            **sglang.logprob_options(job),
        }
        frames = sglang.Frames(job)

        def decode(data: bytes) -> Chunk | None:
            event = _Event() if data == b"[DONE]" else _parse(data)
            if event.error:
                raise self._transport.failure(event.error)
            if (meta := event.meta_info) is None:
                return None
            if (end := meta.finish_reason) and end.type == "abort":
                raise self._transport.endpoint.error(end.status_code or 500, end.message or "abort")
            chunk = frames.take(meta.completion_tokens, event.output_ids)
            chunk.cached_tokens = meta.cached_tokens
            if (new := len(chunk.ids)) and meta.output_token_logprobs:
                tops = [_odds(row or []) for row in (meta.output_top_logprobs or [])[-new:]]
                frames.add_logprobs(chunk, _odds(meta.output_token_logprobs[-new:]), tops)
            if end:
                chunk.finish = fields.finish(end.type)
            return chunk if new or end else None

        return DecodedChunks(await self._transport.stream("/generate", body, job.headers), decode)


def _odds(entries: list[_Entry]) -> sglang.Odds:
    return [(token, value) for value, token, _ in entries]
