"""vLLM started with `--grpc`, and the embedded worker."""

from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2

from proxy.core.errors import Unavailable
from proxy.core.request import Grammar
from proxy.workers.adapter import Chunks, Job, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.smg import SmgEngine

_NUMBERS = (*fields.COMMON, "max_tokens", "min_tokens", "logprobs", "seed")
_CHUNK_START: bytes = vllm_engine_pb2.GenerateResponse(chunk={}).SerializeToString()[:-1]
"""Unlike the other services' answers, these do not name their request."""


class VllmGrpc(SmgEngine):
    service = "vllm.grpc.engine.VllmEngine"
    pb = vllm_engine_pb2

    async def describe(self) -> WorkerInfo:
        model = await self._model()
        server = await self._stated(self.pb.GetServerInfoResponse, "GetServerInfo")
        start = server.constrained_decoding_start
        return WorkerInfo(
            "vllm",
            model=model.served_model_name or model.model_path or None,
            tokenizer=model.tokenizer_path or model.model_path or None,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            eos_ids=tuple(model.eos_token_ids),
            sampling=fields.defaults(model.default_sampling_params_json),
            grammar_start=start if start in ("first_token", "after_reasoning") else None,
            grammars=fields.ALL_GRAMMARS,
        )

    async def check(self) -> None:
        if (health := await self._health()) and not health.healthy:
            raise Unavailable(f"The worker reports that it is not healthy. {health.message[:200]}")

    async def generate(self, job: Job) -> Chunks:
        sampling = job.sampling
        params = {
            "logit_bias": sampling.logit_bias,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": sampling.ignore_eos,
            **fields.given(sampling, *_NUMBERS),
            **constraint(job.grammar, schema="json_schema"),
        }
        request = self.pb.GenerateRequest(request_id=job.id, stream=True, sampling_params=params)
        return self._send(job, request)

    def _chunk_start(self, job: Job) -> bytes:
        return _CHUNK_START


def constraint(grammar: Grammar | None, schema: str) -> dict[str, Any]:
    """The grammar as both of vLLM's services take it. `schema` is their field for a JSON Schema."""
    if grammar is None:
        return {}
    if grammar.kind == "json_object":
        return {"json_object": True}
    if grammar.kind == "choice":
        return {"choice": {"choices": fields.choices(grammar)}}
    return {schema if grammar.kind == "json_schema" else grammar.kind: grammar.value}
