"""SGLang 1.0 over the gRPC of its Rust server."""

from typing import Any

from proxy.core.errors import Unavailable
from proxy.workers.adapter import Chunk, Chunks, Job, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import (
    DecodedChunks,
    GrpcEngine,
    counting,
)
from proxy.workers.engines.sglang import (
    Frames,
    Odds,
    logit_bias,
    logprob_options,
    lora_names,
    sampling_params,
    unseeded,
)
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.protobuf import declare, ids_field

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
