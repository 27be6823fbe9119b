"""SGLang over HTTP."""

import asyncio
import re
from typing import Any, ClassVar

import msgspec

from proxy.core.request import Json, Serving
from proxy.workers.adapter import Chunk, Chunks, Job, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import (
    DecodedChunks,
    HttpEngine,
    cards,
    counting,
    stated,
)
from proxy.workers.engines.sglang import (
    INFO,
    Flags,
    Frames,
    Odds,
    blindness,
    logit_bias,
    logprob_options,
    lora_names,
    sampling_params,
    serving_fields,
    unseeded,
)

_Entry = tuple[float | None, int, str | None]


class _Finish(msgspec.Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Entry] | None = None
    output_top_logprobs: list[list[_Entry] | None] | None = None


class _Event(msgspec.Struct):
    output_ids: list[int] = []
    meta_info: _Meta | None = None
    error: Any = None


class _Server(Flags):
    version: str = ""
    model_path: str | None = None
    served_model_name: str | None = None
    tokenizer_path: str | None = None
    max_req_input_len: int | None = None
    max_total_num_tokens: int | None = None
    preferred_sampling_params: Any = None
    enable_deterministic_inference: bool = False
    schedule_low_priority_values_first: bool = False
    speculative_algorithm: str | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_steps: int | None = None
    speculative_num_draft_tokens: int | None = None

    @property
    def reserve(self) -> int:
        """The room in the context that EAGLE keeps for its drafts."""
        if not re.search("EAGLE|MTP|NEXTN", self.speculative_algorithm or "", re.IGNORECASE):
            return 0
        tree = (self.speculative_eagle_topk or 0) * (self.speculative_num_steps or 0)
        return max(tree, self.speculative_num_draft_tokens or 0)


_parse = msgspec.json.Decoder(_Event).decode


_IMAGE_MARKER = "<image>"
"""For Qwen's models it is a placeholder too, though it is no token."""


class SglangHttp(HttpEngine):
    """`/generate`."""

    _spelling: ClassVar[Json] = {"skip_special_tokens": False}
    _lora: str | None = None

    async def describe(self) -> WorkerInfo:
        server = await stated(self._transport, _Server, *INFO)
        listed = await cards(self._transport)
        names = [server.served_model_name, server.model_path, *(card.id for card in listed)]
        self._lora = self._adapter(names, adapters := lora_names(listed))
        self.loras = () if self._lora else adapters
        # 0.5 does not count the reserve in its longest prompt, but refuses a request over it.
        contexts = [card.max_model_len - server.reserve for card in listed if card.max_model_len]
        return WorkerInfo(
            "sglang",
            model=self._lora or server.served_model_name or server.model_path,
            tokenizer=server.tokenizer_path or server.model_path,
            # It refuses a request that could outgrow its cache, which may be the smaller.
            context_length=fields.least(
                server.max_req_input_len, server.max_total_num_tokens, *contexts
            ),
            sampling=fields.defaults(server.preferred_sampling_params),
            grammar_start="first_token",
            grammars=fields.ALL_GRAMMARS,
            unsupported=unseeded(
                server.version, server.speculative_algorithm, server.enable_deterministic_inference
            ),
            launch=server.launch,
            priorities="lower_first"
            if server.schedule_low_priority_values_first
            else "higher_first",
            salts=True,
            blind=await blindness(self._transport),
        )

    async def _list_loras(self) -> list[str]:
        return lora_names(await cards(self._transport))

    def serving_fields(self, serving: Serving) -> Json:
        return serving_fields(serving, self._lora)

    async def check(self) -> None:
        """`/health` is last, because it generates a token."""
        await self._transport.get("/ready", "/v1/models", *INFO, "/health")
        if not self._lora:
            await self._relist(self._list_loras)

    async def generate(self, job: Job) -> Chunks:
        ids = fields.prompt_ids(job.prompt)
        if job.speller:  # The Python server decodes the ids for its image processor.
            ids = await asyncio.to_thread(job.speller.ids, ids, _IMAGE_MARKER)
        body = {
            "rid": job.id,
            "input_ids": ids,
            "stream": True,
            "sampling_params": {
                "stop_token_ids": job.sampling.stop_token_ids,
                **({"logit_bias": bias} if (bias := logit_bias(job)) else {}),
                **fields.given(job.sampling, sampling_seed="seed"),
                **sampling_params(job),
            },
            **self.serving_fields(job.serving),
            **logprob_options(job),
        }
        if job.prompt.images:
            body["image_data"] = job.prompt.images
        frames, sent = Frames(job), len(ids)

        def count(data: bytes) -> int:
            """A worker that ignores images must be seen to have added nothing to the prompt."""
            tokens = (_parse(data).meta_info or _Meta()).prompt_tokens
            return len(job.prompt.ids) if tokens == sent else tokens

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

        read = counting(job, decode, count)
        return DecodedChunks(await self._transport.stream("/generate", body, job.headers), read)


def _odds(entries: list[_Entry]) -> Odds:
    return [(token, value) for value, token, _ in entries]
