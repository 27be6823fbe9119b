"""SGLang 0.5 over gRPC."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import NAMESPACE_URL, uuid5

import msgspec
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2

from proxy.core.errors import WorkerFailed
from proxy.workers.adapter import Chunks, Job, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.sglang import (
    SEED,
    Flags,
    logit_bias,
    logprob_options,
    sampling_params,
)
from proxy.workers.engines.smg import SmgEngine


def _lora_ids(entries: object) -> dict[str, str]:
    """The ids that SGLang derives for `--lora-paths`, whose entries are as typed or as parsed."""
    ids = {}
    for entry in map(str, entries if isinstance(entries, list) else ()):
        parsed = re.search(r"lora_name='?(.*?)'?, lora_path='?(.*?)'?(?:, \w+=|\)$)", entry)
        name, path = parsed.groups() if parsed else entry.partition("=")[::2]
        ids[name] = uuid5(NAMESPACE_URL, f"{name}\0{path or name}").hex
    return ids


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
