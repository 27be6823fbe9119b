"""SGLang, over its three protocols: the gRPC of 0.5, HTTP, and the gRPC of 1.0's Rust server.

SGLang holds a grammar back for a thought only when a request asks it to, and ours never do.
"""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar
from uuid import NAMESPACE_URL, uuid5

import msgspec
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2

from proxy.core.errors import InvalidRequest, Unavailable, WorkerFailed
from proxy.core.request import Json, Serving
from proxy.workers.adapter import Chunk, Chunks, Job, Launch, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import (
    TEXT_ONLY,
    DecodedChunks,
    GrpcEngine,
    HttpEngine,
    cards,
    counting,
    stated,
)
from proxy.workers.engines.smg import SmgEngine
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import HttpTransport
from proxy.workers.transport.protobuf import declare, ids_field

Odds = Sequence[tuple[int, float | None]]
SEED = frozenset({"seed"})


def sampling_params(job: Job, ebnf: str = "ebnf") -> dict[str, Any]:
    """The parameters that are plain values in every protocol. `ebnf` is that grammar's field."""
    sampling = job.sampling
    params = {
        # One protocol reads a missing temperature as 0.
        "temperature": 1.0,
        "n": 1,
        "ignore_eos": sampling.ignore_eos,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        **fields.given(
            sampling, *fields.COMMON, max_new_tokens="max_tokens", min_new_tokens="min_tokens"
        ),
    }
    params["top_k"] = params.get("top_k") or -1
    if job.grammar:
        grammar = fields.basic(job.grammar)
        params[ebnf if grammar.kind == "grammar" else grammar.kind] = grammar.value
    return params


def logit_bias(job: Job) -> dict[str, float]:
    return {str(token): bias for token, bias in (job.sampling.logit_bias or {}).items()}


def logprob_options(job: Job) -> dict[str, Any]:
    count = job.sampling.logprobs
    # A start of 0 would have the prompt's logprobs computed too, past the prefix cache.
    return {
        "return_logprob": count is not None,
        "top_logprobs_num": count or 0,
        "logprob_start_len": -1,
    }


def serving_fields(serving: Serving, lora: str | None) -> Json:
    """SGLang answers any `model` with its base. Older releases know a salt only as `extra_key`."""
    given = {"lora_path": serving.adapter or lora, "priority": serving.priority}
    given |= {"cache_salt": serving.salt, "extra_key": serving.salt}
    return {key: value for key, value in given.items() if value is not None}


class Frames:
    """Finds what is new in frames that hold all the output or only the latest, by a server flag."""

    def __init__(self, job: Job) -> None:
        self.alternatives = job.sampling.logprobs
        self._seen = 0

    def take(self, total: int, ids: Sequence[int]) -> Chunk:
        new, self._seen = max(total - self._seen, 0), max(total, self._seen)
        if new > len(ids):
            raise WorkerFailed("The worker left token ids out of its stream.")
        return Chunk(ids[len(ids) - new :])

    def add_logprobs(self, chunk: Chunk, chosen: Odds, tops: Sequence[Odds]) -> None:
        """`chosen` and `tops` are those of the chunk's ids."""
        rows = iter(tops)
        chunk.logprobs = [
            fields.logprob(token, value, next(rows, ()), self.alternatives or 0)
            for token, value in chosen
        ]


class Flags(msgspec.Struct):
    """The server's arguments, which HTTP and the gRPC of 0.5 report alike."""

    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    grammar_backend: str | None = None
    lora_paths: Any = None

    @property
    def launch(self) -> Launch:
        backend = "guidance" if self.grammar_backend == "llguidance" else self.grammar_backend
        return Launch(self.chat_template, None, self.default_chat_template_kwargs or {}, backend)


def _lora_ids(entries: object) -> dict[str, str]:
    """The ids that SGLang derives for `--lora-paths`, whose entries are as typed or as parsed."""
    ids = {}
    for entry in map(str, entries if isinstance(entries, list) else ()):
        parsed = re.search(r"lora_name='?(.*?)'?, lora_path='?(.*?)'?(?:, \w+=|\)$)", entry)
        name, path = parsed.groups() if parsed else entry.partition("=")[::2]
        ids[name] = uuid5(NAMESPACE_URL, f"{name}\0{path or name}").hex
    return ids


def lora_names(listed: Iterable[Any]) -> list[str]:
    return [card.id for card in listed if card.parent]


def _whole(value: Any) -> Any:
    """A protobuf `Struct` has only floats, which a template would print as such."""
    if isinstance(value, dict):
        return {key: _whole(each) for key, each in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


class SglangGrpc(SmgEngine):
    """SGLang 0.5 started with `--smg-grpc-mode`."""

    service = "sglang.grpc.scheduler.SglangScheduler"
    pb = sglang_scheduler_pb2
    _lora_id: str | None = None
    _ids: Mapping[str, str] = {}

    async def describe(self) -> WorkerInfo:
        model, flags = await self._model(), Flags()
        with suppress(WorkerFailed):  # Some servicers cannot serialize their engine's arguments.
            server = await self._ask("GetServerInfo", answer=self.pb.GetServerInfoResponse)
            flags = msgspec.convert(_whole(MessageToDict(server.server_args)), Flags)
        ids = _lora_ids(flags.lora_paths)
        lora = self._adapter([model.served_model_name, model.model_path], ids)
        self._lora_id = lora and ids[lora]
        self.loras = self._ids = {} if lora else ids
        info = self._info("sglang", model)
        return replace(
            info,
            model=lora or info.model,
            # What it calls the context length may be the size of its whole cache.
            context_length=fields.least(model.max_context_length, model.max_req_input_len),
            sampling=fields.defaults(
                model.default_sampling_params_json, model.preferred_sampling_params
            ),
            grammar_start="first_token",
            unsupported=SEED,
            launch=flags.launch,
        )

    async def check(self) -> None:
        """The service's own `HealthCheck` generates a token."""
        await self._serving(self.service, "GetModelInfo", "HealthCheck")

    async def generate(self, job: Job) -> Chunks:
        params = self.pb.SamplingParams(
            stop_token_ids=job.sampling.stop_token_ids,
            logit_bias=logit_bias(job),
            # Older servicers take a missing value as 0.
            **{"top_p": 1, "repetition_penalty": 1} | sampling_params(job, "ebnf_grammar"),
        )
        request = self.pb.GenerateRequest(
            request_id=job.id,
            stream=True,
            sampling_params=params,
            lora_id=self._ids[job.serving.adapter] if job.serving.adapter else self._lora_id,
            **logprob_options(job),
        )
        return self._send(job, request)


INFO = ("/server_info", "/get_server_info", "/model_info", "/get_model_info")
"""Where its versions tell of their model."""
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


class _Model(msgspec.Struct):
    has_image_understanding: bool | None = None


async def blindness(transport: HttpTransport) -> str | None:
    """A text model would answer as if it had been sent no image."""
    with suppress(WorkerFailed, InvalidRequest):
        if (await stated(transport, _Model, *INFO[2:])).has_image_understanding is False:
            return TEXT_ONLY
    return None


def unseeded(version: str, speculative: str | None, deterministic: bool) -> frozenset[str]:
    """0.5 uses a seed only in its deterministic mode. 1.0 needs that mode only to speculate."""
    ignored = not deterministic and (speculative or version.startswith("0."))
    return SEED if ignored else frozenset()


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


# The fields in use, numbered as in SGLang's proto/sglang/api/v1. Most values of a request come
# wrapped as "one or a list".
native = declare("""
Request {
    OneString rid = 1; OneIds input_ids = 3; bool stream = 4; OneParams sampling_params = 5;
    OneBool return_logprob = 6; OneInt logprob_start_len = 7; OneInt top_logprobs_num = 8;
    int64 priority = 24; OneString cache_salt = 25; OneName lora_path = 27; Media image_data = 19;
}
Media { MediaList many = 2; }
MediaList { repeated MediaEntry items = 1; }
MediaEntry { MediaItem item = 1; }
MediaItem { string source = 1; }
OneName { OneString one = 1; }
OneString { string one = 1; }
OneBool { bool one = 1; }
OneInt { int64 one = 1; }
OneIds { Ids one = 1; }
OneParams { Params one = 1; }
Ids { repeated int64 ids = 1; }
Params {
    int64 max_new_tokens = 1; Ids stop_token_ids = 3; double temperature = 5; double top_p = 6;
    int64 top_k = 7; double min_p = 8; double frequency_penalty = 9; double presence_penalty = 10;
    double repetition_penalty = 11; int64 min_new_tokens = 12; int64 n = 13;
    string json_schema = 14; string regex = 15; string ebnf = 16; string structural_tag = 17;
    bool ignore_eos = 18; bool skip_special_tokens = 19; bool no_stop_trim = 21;
    repeated Bias logit_bias = 23; int64 sampling_seed = 24;
}
Bias { string key = 1; double value = 2; }

Item { Frame frame = 1; Failure error = 2; }
Failure { Error error = 1; }
Error { string message = 1; uint32 code = 2; }
Frame { Meta meta_info = 2; Ids output_ids = 3; }
Meta {
    uint64 completion_tokens = 3; Finish finish_reason = 4; Entries output_token_logprobs = 5;
    repeated Row output_top_logprobs = 7; uint64 cached_tokens = 13; uint64 prompt_tokens = 2;
}
Finish { Empty stop = 1; Empty length = 2; Error abort = 3; }
Empty { }
Row { Entries row = 1; }
Entries { repeated Entry entries = 1; }
Entry { double logprob = 1; int64 token_id = 2; }

ModelInfo { string preferred_sampling_params = 5; }
ServerInfo {
    string model_path = 1; string served_model_name = 2; string tokenizer_path = 3;
    uint32 max_context_length = 4; uint64 max_total_num_tokens = 5; uint64 num_reserved_tokens = 15;
    string version = 6; Deployment deployment_info = 12;
}
Deployment { string speculative_algorithm = 13; }
Models { repeated Card models = 1; }
Card { string id = 1; string parent = 3; }
Health { bool healthy = 1; }
""")
_HEADROOM = 6
"""What SGLang keeps free between its longest prompt and its context."""


class SglangNative(GrpcEngine):
    """SGLang 1.0's Rust server."""

    service = "sglang.api.v1.SglangService"
    _lora: str | None = None

    async def describe(self) -> WorkerInfo:
        model = await self._stated(native.ModelInfo, "GetModelInfo")
        server = await self._stated(native.ServerInfo, "GetServerInfo")
        listed = (await self._stated(native.Models, "ListModels")).models
        names = [server.served_model_name, server.model_path, *(card.id for card in listed)]
        self._lora = self._adapter(names, adapters := lora_names(listed))
        self.loras = () if self._lora else adapters
        context = fields.least(server.max_context_length, server.max_total_num_tokens)
        return WorkerInfo(
            "sglang-native",
            model=self._lora or server.served_model_name or server.model_path or None,
            tokenizer=server.tokenizer_path or server.model_path or None,
            context_length=context and context - server.num_reserved_tokens - _HEADROOM,
            sampling=fields.defaults(model.preferred_sampling_params),
            grammar_start="first_token",
            grammars=fields.ALL_GRAMMARS,
            # It does not say whether it is in its deterministic mode.
            unsupported=unseeded(
                server.version, server.deployment_info.speculative_algorithm, False
            ),
            priorities="higher_first",
            salts=True,
            blind=None,
        )

    async def _list_loras(self) -> list[str]:
        return lora_names((await self._stated(native.Models, "ListModels")).models)

    async def check(self) -> None:
        """`HealthCheck` generates a token, but nothing else shows that the server is draining."""
        try:
            if not (await self._ask("HealthCheck", answer=native.Health)).healthy:
                raise Unavailable("The worker reports that it is not healthy.")
        except NoSuchRoute:
            await self._ask("GetServerInfo", "GetModelInfo")
        if not self._lora:
            await self._relist(self._list_loras)

    async def generate(self, job: Job) -> Chunks:
        params = native.Params(
            stop_token_ids={"ids": job.sampling.stop_token_ids},
            logit_bias=[{"key": k, "value": v} for k, v in logit_bias(job).items()],
            **fields.given(job.sampling, sampling_seed="seed"),
            **sampling_params(job),
        )
        values = {"rid": job.id, "sampling_params": params, **logprob_options(job)}
        if lora := job.serving.adapter or self._lora:
            values["lora_path"] = {"one": lora}
        if job.serving.salt:
            values["cache_salt"] = job.serving.salt
        request = native.Request(stream=True, **{key: {"one": one} for key, one in values.items()})
        if job.serving.priority is not None:
            request.priority = job.serving.priority
        for url in job.prompt.images:
            request.image_data.many.items.add(item={"source": url})
        frames = Frames(job)

        def decode(data: bytes) -> Chunk | None:
            item = native.Item.FromString(data)
            meta = item.frame.meta_info
            end = meta.finish_reason
            if item.HasField("error") or end.HasField("abort"):
                error = item.error.error if item.HasField("error") else end.abort
                raise self._transport.endpoint.error(error.code or 500, error.message or "abort")
            chunk = frames.take(meta.completion_tokens, item.frame.output_ids.ids)
            chunk.cached_tokens = meta.cached_tokens
            if (new := len(chunk.ids)) and frames.alternatives is not None:
                tops = [_native_odds(top.row.entries) for top in meta.output_top_logprobs[-new:]]
                chosen = _native_odds(meta.output_token_logprobs.entries[-new:])
                frames.add_logprobs(chunk, chosen, tops)
            if meta.HasField("finish_reason"):
                chunk.finish = fields.finish("".join(kind.name for kind, _ in end.ListFields()))
            return chunk if new or chunk.finish else None

        body = request.SerializeToString() + ids_field(job.prompt.ids, 3, 1, 1)
        messages = self._transport.stream(f"/{self.service}/Generate", body, job.headers)
        return DecodedChunks(messages, counting(job, decode, _prompt_tokens))


def _prompt_tokens(data: bytes) -> int:
    return int(native.Item.FromString(data).frame.meta_info.prompt_tokens)


def _native_odds(entries: Any) -> Odds:
    return [(each.token_id, each.logprob if each.HasField("logprob") else None) for each in entries]
