"""vLLM started with `--grpc`, and the embedded worker."""

from pathlib import Path

import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from proxy.core.errors import Unavailable
from proxy.workers.adapter import Chunks, Job, WorkerInfo
from proxy.workers.engines import fields, smg
from proxy.workers.engines.rpc import GrpcTransport, RpcChunks
from proxy.workers.engines.wire import ids_field

_SERVICE = "/vllm.grpc.engine.VllmEngine"


class VllmGrpc:
    def __init__(self, transport: GrpcTransport, served_name: str | None) -> None:
        self._transport = transport

    async def describe(self) -> WorkerInfo:
        model = await self._transport.call(f"{_SERVICE}/GetModelInfo", pb.GetModelInfoResponse)
        server = await self._transport.call(f"{_SERVICE}/GetServerInfo", pb.GetServerInfoResponse)
        return WorkerInfo(
            "vllm",
            model=model.served_model_name or model.model_path or None,
            tokenizer=model.tokenizer_path or model.model_path or None,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            eos_ids=tuple(model.eos_token_ids),
            sampling=fields.defaults(model.default_sampling_params_json),
            grammar_start=fields.grammar_start(server.constrained_decoding_start),
            grammars=fields.ALL_GRAMMARS,
        )

    async def check(self) -> None:
        health = await self._transport.call(f"{_SERVICE}/HealthCheck", pb.HealthCheckResponse)
        if not health.healthy:
            raise Unavailable(f"The worker reports that it is not healthy: {health.message[:200]}")

    async def fetch_tokenizer(self, folder: Path) -> bool:
        return await smg.fetch_tokenizer(self._transport, _SERVICE, folder)

    async def generate(self, job: Job) -> Chunks:
        sampling = job.sampling
        params = fields.given(sampling, *fields.COMMON, "max_tokens", "min_tokens", "logprobs")
        if grammar := job.grammar:
            if grammar.kind == "json_object":
                params["json_object"] = True
            elif grammar.kind == "choice":
                params["choice"] = {"choices": msgspec.json.decode(grammar.value)}
            else:
                params[grammar.kind] = grammar.value
        request = pb.GenerateRequest(
            request_id=job.id,
            stream=True,
            sampling_params=pb.SamplingParams(
                seed=fields.seed(sampling),
                logit_bias=sampling.logit_bias,
                stop_token_ids=sampling.stop_token_ids,
                ignore_eos=sampling.ignore_eos,
                **params,
            ),
        )
        body = request.SerializeToString() + ids_field(job.prompt.ids, 2, 2)
        messages = self._transport.stream(f"{_SERVICE}/Generate", body, job.headers)
        logprobs = None if sampling.logprobs is None else smg.output_logprobs
        return RpcChunks(messages, smg.decoder(pb.GenerateResponse.FromString, logprobs))

    async def aclose(self) -> None:
        await self._transport.aclose()
