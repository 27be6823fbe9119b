"""SGLang 0.5 started with `--grpc-mode`."""

from smg_grpc_proto.generated import sglang_scheduler_pb2

from proxy.workers.adapter import Chunks, Job, WorkerInfo
from proxy.workers.engines import fields, sglang
from proxy.workers.engines.smg import SmgEngine
from proxy.workers.transport.endpoint import NoSuchRoute


class SglangGrpc(SmgEngine):
    service = "sglang.grpc.scheduler.SglangScheduler"
    pb = sglang_scheduler_pb2

    async def describe(self) -> WorkerInfo:
        model = await self._model()
        return WorkerInfo(
            "sglang",
            model=model.served_model_name or model.model_path or None,
            tokenizer=model.tokenizer_path or model.model_path or None,
            # What it calls the context length may be the size of its whole cache.
            context_length=fields.least(model.max_context_length, model.max_req_input_len),
            vocab_size=model.vocab_size or None,
            eos_ids=tuple(model.eos_token_ids),
            sampling=fields.defaults(
                model.default_sampling_params_json, model.preferred_sampling_params
            ),
            grammar_start="first_token",
            grammars=fields.ALL_GRAMMARS,
            unsupported=frozenset({"seed"}),
        )

    async def check(self) -> None:
        """The service's own `HealthCheck` generates a token."""
        try:
            await self._transport.check(self.service)
        except NoSuchRoute:
            await self._answers("GetModelInfo", "HealthCheck")

    async def generate(self, job: Job) -> Chunks:
        params = self.pb.SamplingParams(
            stop_token_ids=job.sampling.stop_token_ids,
            logit_bias=sglang.logit_bias(job),
            # Older servicers take a missing value as 0.
            **{"top_p": 1, "repetition_penalty": 1} | sglang.sampling_params(job, "ebnf_grammar"),
        )
        request = self.pb.GenerateRequest(
            request_id=job.id, stream=True, sampling_params=params, **sglang.logprob_options(job)
        )
        return self._send(job, request)
