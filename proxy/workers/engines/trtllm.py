"""TensorRT-LLM started with `--grpc`."""

from typing import Any

import structlog
from smg_grpc_proto.generated import trtllm_service_pb2

from proxy.core.errors import InvalidRequest, Unavailable, WorkerFailed
from proxy.workers.adapter import Chunks, Job, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.smg import SmgEngine
from proxy.workers.transport.overflow import overflow

log = structlog.get_logger(__name__)

_GUIDES = {
    "json_schema": "GUIDE_TYPE_JSON_SCHEMA",
    "regex": "GUIDE_TYPE_REGEX",
    "grammar": "GUIDE_TYPE_EBNF_GRAMMAR",
    "structural_tag": "GUIDE_TYPE_STRUCTURAL_TAG",
}


class Trtllm(SmgEngine):
    service = "trtllm.TrtllmService"
    pb = trtllm_service_pb2

    async def describe(self) -> WorkerInfo:
        # Its vocabulary size leaves out the added tokens, so it is of no use.
        model = await self._model()
        self._adapter([model.model_id])
        # Unless given a `max_seq_len`, it repeats `max_input_len`, a default that it does not obey.
        stated = model.max_seq_len and model.max_seq_len != model.max_input_len
        return WorkerInfo(
            "trtllm",
            model=model.model_id or None,
            tokenizer=model.model_id or None,
            context_length=model.max_seq_len if stated else None,
            grammar_start="first_token",
            grammar_dialect="legacy",  # Up to 1.4 at least, it pins xgrammar 0.1.32.
            grammars=fields.ALL_GRAMMARS,
            unsupported=frozenset({"logit_bias"}),
        )

    async def check(self) -> None:
        if (health := await self._health()) and health.status != "OK":
            raise Unavailable(f"The worker reports that it is not healthy. {health.status[:200]}")

    async def generate(self, job: Job) -> Chunks:
        sampling = job.sampling
        request = self.pb.GenerateRequest(
            request_id=job.id,
            streaming=True,
            sampling_config=fields.given(sampling, *fields.COMMON, "min_tokens", "seed"),
            output_config={"exclude_input_from_output": True, **fields.given(sampling, "logprobs")},
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            include_stop_token_in_output=True,
            **fields.given(sampling, "max_tokens"),
        )
        if job.grammar:
            grammar = fields.basic(job.grammar)
            request.guided_decoding.guide_type = _GUIDES[grammar.kind]
            # An empty guide would switch guidance off, and only a pattern can be empty.
            request.guided_decoding.guide = grammar.value or "()"
        return self._send(job, request, _judge)

    @staticmethod
    def _logprobs(chunk: Any, count: int) -> list[TokenLogprob]:
        def logprob(odds: Any) -> TokenLogprob:
            tops = ((top.token_id, top.logprob) for top in odds.top_logprobs)
            return fields.logprob(odds.token_id, odds.logprob, tops, count)

        return [logprob(each) for each in chunk.logprobs]


def _judge(error: WorkerFailed) -> InvalidRequest | None:
    """Whatever its executor refuses is `INTERNAL`, be it a bad grammar or a long prompt."""
    detail = error.message.partition(": ")[2]
    refusal = f"The worker refused the request: {detail}"
    if not detail.startswith("Guided decoding error"):
        return overflow(refusal)
    if "internal error" in detail:
        return None
    # Other faults of the engine can begin with the same words.
    log.warning("worker refused a grammar", reason=detail[:300])
    return InvalidRequest(refusal, param="constraint")
