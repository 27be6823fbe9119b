"""vLLM's Rust frontend: the `vllm.Inference` and `vllm.Control` services."""

from typing import Any

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.workers.adapter import Chunk, Chunks, Job, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import DecodedChunks, GrpcEngine
from proxy.workers.engines.vllm_grpc import constraint
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.protobuf import declare, ids_field

# The fields in use, numbered as in vLLM's rust/proto/inference.proto and control.proto. The grammar
# goes in the older inline fields, since 0.32 ignores the newer `structured_output` without a word.
pb = declare("""
Request {
    string request_id = 1; string model = 2; Ids token_ids = 4; float temperature = 5;
    Random sampling = 6; Decoding decoding = 7; Stopping stopping = 8; Options response = 9;
    Gate engine_reasoning_gate = 18;
}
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

Response { Output outputs = 2; }
Output {
    repeated uint32 token_ids = 4; repeated float logprobs = 5;
    repeated Candidates candidate_tokens = 7; Finish finish_info = 8;
}
Candidates { repeated Candidate tokens = 1; }
Candidate { uint32 id = 1; float logprob = 2; }
Finish { int32 finish_reason = 2; uint32 num_cached_tokens = 9; }

ServerInfo { uint32 max_model_len = 5; }
ModelInfo { string model_id = 1; string served_model_name = 2; }
""")
_REASONS = {1: "length", 2: "stop"}


class VllmNative(GrpcEngine):
    service = "vllm.Control"
    _model: str | None = None

    async def describe(self) -> WorkerInfo:
        model = await self._stated(pb.ModelInfo, "GetModelInfo")
        server = await self._stated(pb.ServerInfo, "GetServerInfo")
        self._model = self._settings.served_name or model.served_model_name or None
        return WorkerInfo(
            "vllm-native",
            model=self._model,
            tokenizer=model.model_id or None,
            context_length=server.max_model_len or None,
            grammars=fields.ALL_GRAMMARS,
        )

    async def check(self) -> None:
        try:
            await self._transport.check("")
        except NoSuchRoute:
            await self._answers("GetModelInfo")

    async def generate(self, job: Job) -> Chunks:
        sampling, count = job.sampling, job.sampling.logprobs
        request = pb.Request(
            request_id=job.id,
            model=self._model or self._settings.served_name,
            # Left out, the temperature would be 0.
            **{"temperature": 1} | fields.given(sampling, "temperature"),
            sampling=fields.given(sampling, *fields.RANDOM, "seed"),
            decoding={
                "logit_bias": [
                    {"key": k, "value": v} for k, v in (sampling.logit_bias or {}).items()
                ],
                **fields.given(sampling, *fields.PENALTIES),
                **constraint(job.grammar, schema="json"),
            },
            stopping={
                "stop_token_ids": sampling.stop_token_ids,
                "ignore_eos": sampling.ignore_eos,
                **fields.given(sampling, max_new_tokens="max_tokens", min_new_tokens="min_tokens"),
            },
            response={"output_text": False, "output_token_ids": True},
        )
        if count is not None:
            request.response.output_logprobs = True
        if count:
            request.response.output_candidates.top_n = count
        if job.grammar and self._settings.grammar_start != "after_reasoning":
            request.engine_reasoning_gate.reasoning_ended = True

        def decode(data: bytes) -> Chunk | None:
            output = pb.Response.FromString(data).outputs
            chunk = Chunk(output.token_ids[:])
            if count is not None:
                chunk.logprobs = _logprobs(output, count)
            if output.HasField("finish_info") and (end := output.finish_info).finish_reason:
                chunk.finish = fields.finish(_REASONS.get(end.finish_reason, "abort"))
                chunk.cached_tokens = end.num_cached_tokens
            return chunk if chunk.ids or chunk.finish else None

        body = request.SerializeToString() + ids_field(job.prompt.ids, 4, 1)
        messages = self._transport.stream("/vllm.Inference/GenerateStream", body, job.headers)
        chunks = DecodedChunks(messages, decode)
        return _Constrained(chunks) if job.grammar else chunks


class _Constrained:
    """The frontend does not check grammars. One that the engine cannot compile ends as an internal
    error before the first token, which must cost the worker nothing."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._begun = False
        self.caught_up, self.rest = chunks.caught_up, chunks.rest

    async def read(self) -> Chunk:
        try:
            chunk = await self._chunks.read()
        except WorkerFailed as error:
            if self._begun or "engine failed during generation" not in error.message:
                raise
            message = "The worker could not start under this grammar; its log says why."
            raise InvalidRequest(message, param="constraint") from None
        self._begun = True
        return chunk

    def cancel(self) -> None:
        self._chunks.cancel()


def _logprobs(output: Any, count: int) -> list[TokenLogprob]:
    tops = ([(each.id, each.logprob) for each in row.tokens] for row in output.candidate_tokens)
    # The candidates may leave out the chosen token, or repeat it.
    return [
        fields.logprob(token, value, dict([*next(tops, ()), (token, value)]).items(), count)
        for token, value in zip(output.token_ids, output.logprobs, strict=True)
    ]
