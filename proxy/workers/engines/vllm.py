"""vLLM, over its three protocols: `--grpc`, HTTP, and the gRPC of its Rust frontend."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import msgspec
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2

from proxy.core.errors import InvalidRequest, Unavailable, WorkerFailed
from proxy.core.request import Grammar, Sampling
from proxy.workers.adapter import Chunk, Chunks, Job, Launch, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import (
    TEXT_ONLY,
    Card,
    Decode,
    DecodedChunks,
    GrpcEngine,
    HttpEngine,
    Rejudged,
    cards,
    counting,
)
from proxy.workers.engines.smg import SmgEngine
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import HttpTransport
from proxy.workers.transport.protobuf import declare, ids_field

_CHUNK_START: bytes = vllm_engine_pb2.GenerateResponse(chunk={}).SerializeToString()[:-1]
"""Unlike the other services' answers, these do not name their request."""


class VllmGrpc(SmgEngine):
    """vLLM started with `--grpc`, and the embedded worker."""

    service = "vllm.grpc.engine.VllmEngine"
    pb = vllm_engine_pb2

    async def describe(self) -> WorkerInfo:
        model = await self._model()
        self._adapter([model.served_model_name, model.model_path])
        server = await self._stated(self.pb.GetServerInfoResponse, "GetServerInfo")
        start = server.constrained_decoding_start
        # vLLM sets this parser unasked, and it never holds a grammar back, whatever is reported.
        if server.engine_reasoning_parser == "openai_gptoss":
            start = "first_token"
        known = start in ("first_token", "after_reasoning")
        flag = "this model's workers were started without --mm-processor inprocess"
        most = re.search(r"image=(\d+)", server.mm_item_limits)
        return replace(
            self._info("vllm", model),
            grammar_start=start if known else None,
            blind=(None if server.mm_processor else flag) if model.supports_vision else TEXT_ONLY,
            max_images=int(most[1]) if most else None,
        )

    async def check(self) -> None:
        if (health := await self._health()) and not health.healthy:
            raise Unavailable(f"The worker reports that it is not healthy. {health.message[:200]}")

    async def generate(self, job: Job) -> Chunks:
        params = _params(job.sampling) | _constraint(job.grammar, schema="json_schema")
        request = self.pb.GenerateRequest(request_id=job.id, stream=True, sampling_params=params)
        for url in job.prompt.images:
            request.media_refs.items.add(modality=common_pb2.IMAGE, url=url)
        return self._send(job, request)

    def _chunk_start(self, job: Job) -> bytes:
        return _CHUNK_START


def _params(sampling: Sampling) -> dict[str, Any]:
    """The parameters that `--grpc` and HTTP spell alike."""
    return {
        "logit_bias": dict(sampling.logit_bias or {}) or None,
        "stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.ignore_eos,
        **fields.given(sampling, *fields.COMMON, "max_tokens", "min_tokens", "logprobs", "seed"),
    }


def _constraint(grammar: Grammar | None, schema: str) -> dict[str, Any]:
    """The grammar as both of vLLM's services take it. `schema` is their field for a JSON Schema."""
    if grammar is None:
        return {}
    if grammar.kind == "json_object":
        return {"json_object": True}
    if grammar.kind == "choice":
        return {"choice": {"choices": fields.choices(grammar)}}
    return {schema if grammar.kind == "json_schema" else grammar.kind: grammar.value}


class _Odds(msgspec.Struct):
    token_id: int
    logprob: float | None = None
    top_logprobs: "tuple[_Odds, ...]" = ()


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[_Odds] | None = None
    """The route for images has this in place of the other two."""


class _Completion(msgspec.Struct):
    text: str = ""
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: tuple[_Completion, ...] = ()
    usage: _Usage | None = None
    error: Any = None


_parse = msgspec.json.Decoder(_Event).decode


class VllmHttp(HttpEngine):
    """`/v1/completions`, with token ids both ways. Images need another route."""

    _model: str | None = None
    _launch: Launch | None = None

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
        self.loras = [card.id for card in listed.values() if card.parent == name]
        # A LoRA adapter has the tokenizer and the context of its base.
        base = listed.get(listed[name].parent or name, listed[name])
        return WorkerInfo(
            "vllm",
            model=name,
            tokenizer=base.root,
            context_length=base.max_model_len,
            grammars=fields.ALL_GRAMMARS,
            launch=self._launch or await self._ask_template(),
            priorities="lower_first",
            salts=True,
            blind=None,
        )

    async def _list_loras(self) -> list[str]:
        listed = await cards(self._transport)
        return [card.id for card in listed if card.parent and card.parent == self._model]

    async def _ask_template(self) -> Launch:
        """The route needs `--enable-tokenizer-info-endpoint`. It is asked once, since its answer
        is large and its absence is logged."""
        self._launch = Launch()
        with suppress(WorkerFailed, InvalidRequest):
            match await self._transport.get("/tokenizer_info"):
                case {"chat_template": str(template)}:
                    self._launch = Launch(template=template)
        return self._launch

    async def check(self) -> None:
        await self._transport.get("/health", "/v1/models")
        if self._model:
            await self._relist(self._list_loras)

    async def generate(self, job: Job) -> Chunks:
        params = {"skip_special_tokens": False, **_params(job.sampling)}
        if (grammar := job.grammar) and grammar.kind == "choice":
            params["structured_outputs"] = {"choice": fields.choices(grammar)}
        elif grammar:
            params["structured_outputs"] = _constraint(grammar, schema="json")
        body = {
            "model": self._model or self._settings.served_name,
            "request_id": job.id,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.serving_fields(job.serving),
        }
        decode = _Reader(self._transport, job.sampling.logprobs or 0).decode
        if job.prompt.images:
            return await self._with_images(job, body | {"sampling_params": params}, decode)
        body |= params | {
            "prompt": fields.prompt_ids(job.prompt),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        events = await self._transport.stream("/v1/completions", body, job.headers)
        return DecodedChunks(events, decode)

    async def _with_images(self, job: Job, body: dict[str, Any], decode: Decode) -> Chunks:
        body |= {
            "token_ids": fields.prompt_ids(job.prompt),
            "content_parts": [{"type": "image_url", "url": url} for url in job.prompt.images],
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        try:
            events = await self._transport.stream("/inference/v1/generate", body, job.headers)
        except NoSuchRoute:
            message = "vLLM takes images beside token ids only with --enable-scale-out"
            raise InvalidRequest(message, param="items") from None
        return DecodedChunks(
            events,
            counting(job, decode, lambda data: (_parse(data).usage or _Usage()).prompt_tokens),
        )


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
        if odds.content:
            return [
                fields.logprob(
                    each.token_id,
                    each.logprob,
                    ((top.token_id, top.logprob) for top in each.top_logprobs),
                    self._alternatives,
                )
                for each in odds.content
            ]
        tops = (
            [(int(name.removeprefix("token_id:")), value) for name, value in (top or {}).items()]
            for top in odds.top_logprobs or ()
        )
        return [
            fields.logprob(token, value, next(tops, ()), self._alternatives)
            for token, value in zip(ids, odds.token_logprobs, strict=True)
        ]


# The fields in use, numbered as in vLLM's rust/proto/inference.proto and control.proto. The grammar
# goes in the older inline fields, since 0.32 ignores the newer `structured_output` without a word.
native = declare("""
Request {
    string request_id = 1; string model = 2; Ids token_ids = 4; float temperature = 5;
    Random sampling = 6; Decoding decoding = 7; Stopping stopping = 8; Options response = 9;
    Cache kv = 10; int32 priority = 12; string lora_name = 15; Gate engine_reasoning_gate = 18;
    repeated Media media = 14;
}
Media { int32 modality = 1; string url = 2; string data_uri = 3; }
Cache { string cache_salt = 2; }
Ids { repeated uint32 ids = 1; }
Random { uint32 top_k = 2; float top_p = 3; float min_p = 4; int64 seed = 5; }
Decoding {
    float presence_penalty = 1; float frequency_penalty = 2; float repetition_penalty = 3;
    repeated Bias logit_bias = 4; string json = 6; string regex = 7; Choices choice = 8;
    string grammar = 9; bool json_object = 10; string structural_tag = 11;
}
Bias { uint32 key = 1; float value = 2; }
Choices { repeated string choices = 1; }
Stopping {
    uint32 max_new_tokens = 1; uint32 min_new_tokens = 2; repeated uint32 stop_token_ids = 3;
    bool ignore_eos = 6;
}
Options {
    bool output_text = 4; bool output_token_ids = 5; bool output_logprobs = 6;
    Select output_candidates = 7;
}
Select { uint32 top_n = 1; }
Gate { bool reasoning_ended = 1; }

Response { PromptInfo prompt_info = 1; Output outputs = 2; }
PromptInfo { uint32 num_prompt_tokens = 1; }
Output {
    repeated uint32 token_ids = 4; repeated float logprobs = 5;
    repeated Candidates candidate_tokens = 7; Finish finish_info = 8;
}
Candidates { repeated Candidate tokens = 1; }
Candidate { uint32 id = 1; float logprob = 2; }
Finish { int32 finish_reason = 2; uint32 num_cached_tokens = 9; }

ServerInfo { uint32 max_model_len = 5; }
ModelInfo {
    string model_id = 1; string served_model_name = 2; repeated string aliases = 3;
    bool supports_multimodal = 23;
}
Loras { repeated Lora adapters = 1; }
Lora { string lora_name = 2; }
""")
_REASONS = {1: "length", 2: "stop"}


class VllmNative(GrpcEngine):
    """The Rust frontend's `vllm.Inference` and `vllm.Control` services."""

    service = "vllm.Control"
    _model: str | None = None
    _lora: str | None = None
    _lists = False
    """It answers `ListLoras`, which fails unless LoRA is enabled."""

    async def describe(self) -> WorkerInfo:
        model = await self._stated(native.ModelInfo, "GetModelInfo")
        server = await self._stated(native.ServerInfo, "GetServerInfo")
        names, adapters, self._lists = [model.served_model_name, *model.aliases], [], False
        with suppress(WorkerFailed, InvalidRequest):
            adapters, self._lists = await self._list_loras(), True
        self._model = model.served_model_name or None
        self._lora = self._adapter([*names, model.model_id], adapters)
        self.loras = () if self._lora else adapters
        return WorkerInfo(
            "vllm-native",
            model=self._lora or self._model,
            tokenizer=model.model_id or None,
            context_length=server.max_model_len or None,
            grammars=fields.ALL_GRAMMARS,
            priorities="lower_first",
            salts=True,
            blind=None if model.supports_multimodal else TEXT_ONLY,
        )

    async def _list_loras(self) -> list[str]:
        loras = await self._ask("ListLoras", answer=native.Loras)
        return [each.lora_name for each in loras.adapters]

    async def check(self) -> None:
        await self._serving("", "GetModelInfo")
        if self._lists and not self._lora:
            await self._relist(self._list_loras)

    async def generate(self, job: Job) -> Chunks:
        sampling, count = job.sampling, job.sampling.logprobs
        request = native.Request(
            request_id=job.id,
            model=self._model or self._settings.served_name,
            lora_name=job.serving.adapter or self._lora,
            priority=job.serving.priority,
            kv={"cache_salt": job.serving.salt} if job.serving.salt else None,
            # Left out, the temperature would be 0.
            **{"temperature": 1} | fields.given(sampling, "temperature"),
            sampling=fields.given(sampling, *fields.RANDOM, "seed"),
            decoding={
                "logit_bias": [
                    {"key": k, "value": v} for k, v in (sampling.logit_bias or {}).items()
                ],
                **fields.given(sampling, *fields.PENALTIES),
                **_constraint(job.grammar, schema="json"),
            },
            stopping={
                "stop_token_ids": sampling.stop_token_ids,
                "ignore_eos": sampling.ignore_eos,
                **fields.given(sampling, max_new_tokens="max_tokens", min_new_tokens="min_tokens"),
            },
            response={"output_text": False, "output_token_ids": True},
        )
        for url in job.prompt.images:
            request.media.add(modality=1, **{"data_uri" if url.startswith("data:") else "url": url})
        if count is not None:
            request.response.output_logprobs = True
        if count:
            request.response.output_candidates.top_n = count
        if job.grammar and self._settings.grammar_start != "after_reasoning":
            request.engine_reasoning_gate.reasoning_ended = True

        def decode(data: bytes) -> Chunk | None:
            output = native.Response.FromString(data).outputs
            chunk = Chunk(output.token_ids[:])
            if count is not None:
                chunk.logprobs = _logprobs(output, count)
            if output.HasField("finish_info") and (end := output.finish_info).finish_reason:
                chunk.finish = fields.finish(_REASONS.get(end.finish_reason, "abort"))
                chunk.cached_tokens = end.num_cached_tokens
            return chunk if chunk.ids or chunk.finish else None

        body = request.SerializeToString() + ids_field(job.prompt.ids, 4, 1)
        messages = self._transport.stream("/vllm.Inference/GenerateStream", body, job.headers)
        read = counting(job, decode, _prompt_tokens)
        if job.grammar:
            return Rejudged(messages, read, _judge_grammar)
        return DecodedChunks(messages, read)


def _prompt_tokens(data: bytes) -> int:
    return int(native.Response.FromString(data).prompt_info.num_prompt_tokens)


def _judge_grammar(error: WorkerFailed) -> InvalidRequest | None:
    """The frontend does not check grammars, so one that does not compile fails in the engine."""
    if "engine failed during generation" not in error.message:
        return None
    message = "The worker could not start under this grammar; its log says why."
    return InvalidRequest(message, param="constraint")


def _logprobs(output: Any, count: int) -> list[TokenLogprob]:
    tops = ([(each.id, each.logprob) for each in row.tokens] for row in output.candidate_tokens)
    # The candidates may leave out the chosen token, or repeat it.
    return [
        fields.logprob(token, value, dict([*next(tops, ()), (token, value)]).items(), count)
        for token, value in zip(output.token_ids, output.logprobs, strict=True)
    ]
