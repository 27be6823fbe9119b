"""Scripted gRPC servers with the habits of SGLang, TensorRT-LLM and vLLM's Rust frontend."""

import json
from functools import partial
from types import MappingProxyType

from smg_grpc_proto.generated import sglang_scheduler_pb2 as sglang
from smg_grpc_proto.generated import trtllm_service_pb2 as trtllm

from proxy.core.request import Grammar
from proxy.testing.script import Failure, alternatives, read_sampling
from proxy.testing.worker import GrpcScript, output_logprobs, set_fields
from proxy.workers.engines.sglang_native import native as sglang_native
from proxy.workers.engines.vllm import native as vllm_native
from proxy.workers.transport.protobuf import declare

HEALTH = "grpc.health.v1.Health/Check"
health = declare("Response { int32 status = 1; }")


def sglang_sampling(values, logprobs):
    """From SGLang's names, whichever protocol brought them."""
    assert values["n"] == 1
    if values["top_k"] == 0:
        raise Failure(400, "top_k must be -1 or at least 1")
    values = {"max_new_tokens": 128, **values, "logprobs": logprobs}
    return read_sampling(
        values, max_new_tokens="max_tokens", min_new_tokens="min_tokens", sampling_seed="seed"
    )


def grammar_in(values, **kinds):
    """The one grammar among `values`, whose fields `kinds` names."""
    found = [Grammar(kind, values[name]) for name, kind in kinds.items() if name in values]
    assert len(found) <= 1
    return found[0] if found else None


def sglang_grammar(values, ebnf="ebnf"):
    same = {kind: kind for kind in ("json_schema", "regex", "structural_tag")}
    return grammar_in(values, **same, **{ebnf: "grammar"})


def vllm_grammar(values):
    if "choice" in values:
        return Grammar("choice", json.dumps(list(values["choice"])))
    if values.get("json_object"):
        return Grammar("json_object", "")
    same = {kind: kind for kind in ("regex", "grammar", "structural_tag")}
    return grammar_in(values, json="json_schema", **same)


class Flagged:
    """What an engine was started with."""

    flags = MappingProxyType({})
    adapters = ()
    adapter = None
    """The LoRA adapter that the last request chose, as its protocol names it."""
    servings = ()
    """Each request's adapter, priority and salt."""

    def told(self, adapter, priority=None, salt=None):
        self.adapter = adapter
        self.servings = [*self.servings[-99:], (adapter or None, priority, salt or None)]


class Served(Flagged, GrpcScript):
    def methods(self, service, **methods):
        return {f"{service}/{name}": method for name, method in methods.items()}

    async def standard_health(self, *_):
        return health.Response(status=1 if self.healthy else 2)

    async def generating_health(self, *_):
        raise Failure(500, "this health check would have generated a token")


class SglangGrpc(Served):
    def handlers(self):
        return {HEALTH: self.standard_health} | self.methods(
            "sglang.grpc.scheduler.SglangScheduler",
            Generate=self.generate,
            GetModelInfo=self.model_info,
            GetServerInfo=self.server_info,
            GetTokenizer=self.get_tokenizer,
            HealthCheck=self.generating_health,
        )

    async def server_info(self, *_):
        paths = [f"{name}=/adapters/{name}" for name in self.adapters]
        return sglang.GetServerInfoResponse(server_args={"lora_paths": paths, **self.flags})

    async def model_info(self, *_):
        return sglang.GetModelInfoResponse(
            model_path=str(self.model),
            served_model_name=self.name,
            max_context_length=50 * self.context_length,  # the size of the cache
            max_req_input_len=self.context_length - 6,
            eos_token_ids=self.eos_ids,
            default_sampling_params_json=json.dumps(self.generation),
        )

    async def generate(self, data, context):
        message = sglang.GenerateRequest.FromString(data)
        assert message.stream and message.logprob_start_len == -1
        assert not message.require_reasoning
        self.told(message.lora_id)
        count = message.top_logprobs_num if message.return_logprob else None
        values = {"temperature": 0, **set_fields(message.sampling_params)}
        request = self.request(
            message.request_id,
            message.tokenized.input_ids,
            sglang_sampling(values, count),
            sglang_grammar(values, "ebnf_grammar"),
            context.invocation_metadata(),
        )
        answer = partial(sglang.GenerateResponse, request_id=request.id)
        with self.serving(request) as chunks:
            async for ids in chunks:
                shared = {
                    "completion_tokens": len(request.output),
                    "cached_tokens": request.cached_tokens,
                    "output_logprobs": output_logprobs(ids, count),
                }
                await context.write(answer(chunk={"token_ids": ids, **shared}))
            end = {"output_ids": ids, "finish_reason": request.finish, **shared}
            await context.write(answer(complete=end))


class Trtllm(Served):
    def handlers(self):
        return self.methods(
            "trtllm.TrtllmService",
            Generate=self.generate,
            GetModelInfo=self.model_info,
            HealthCheck=self.health,
        )

    async def health(self, *_):
        return trtllm.HealthCheckResponse(status="OK" if self.healthy else "Executor is shut down")

    async def model_info(self, *_):
        return trtllm.GetModelInfoResponse(
            model_id=self.name, max_input_len=1024, max_seq_len=self.context_length, vocab_size=256
        )

    async def generate(self, data, context):
        message = trtllm.GenerateRequest.FromString(data)
        assert message.streaming
        values = set_fields(message.sampling_config) | set_fields(message.output_config)
        values |= {"max_tokens": 0, **set_fields(message)}
        guide = message.guided_decoding
        kinds = (None, "json_object", "json_schema", "regex", "grammar", "structural_tag")
        request = self.request(
            message.request_id,
            message.tokenized.input_token_ids,
            read_sampling(values),
            Grammar(kinds[guide.guide_type], guide.guide) if guide.guide else None,
            context.invocation_metadata(),
        )
        count = request.sampling.logprobs

        def logprobs(ids):
            return [
                {
                    "token_id": token,
                    "logprob": -0.5,
                    "top_logprobs": [
                        {"token_id": other, "logprob": value}
                        for other, value in alternatives(token, count or 1)
                    ],
                }
                for token in (() if count is None else ids)
            ]

        answer = partial(trtllm.GenerateResponse, request_id=request.id)
        with self.serving(request) as chunks:
            await context.write(answer(chunk={"prompt_tokens": len(request.ids)}))
            async for ids in chunks:
                if request.finish == "stop" and not message.include_stop_token_in_output:
                    ids = ids[:-1]
                chunk = {"token_ids": ids, "completion_tokens": len(request.output)}
                await context.write(answer(chunk=chunk | {"logprobs": logprobs(ids)}))
            end = trtllm.GenerateComplete(
                output_token_ids=request.output,
                logprobs=logprobs(request.output),
                finish_reason=request.finish,
                cached_tokens=request.cached_tokens,
            )
            await context.write(answer(complete=end))


class VllmNative(Served):
    pb = vllm_native

    def handlers(self):
        return {
            HEALTH: self.standard_health,
            "vllm.Inference/GenerateStream": self.generate,
        } | self.methods(
            "vllm.Control",
            GetModelInfo=self.model_info,
            GetServerInfo=self.server_info,
            ListLoras=self.loras,
        )

    async def loras(self, *_):
        return self.pb.Loras(adapters=[{"lora_name": name} for name in self.adapters])

    async def model_info(self, *_):
        return self.pb.ModelInfo(model_id=str(self.model), served_model_name=self.name)

    async def server_info(self, *_):
        return self.pb.ServerInfo(max_model_len=self.context_length)

    async def generate(self, data, context):
        message = self.pb.Request.FromString(data)
        if message.model not in ("", self.name):
            raise Failure(404, f"model {message.model} not found")
        if message.sampling.HasField("top_p") and not message.sampling.top_p:
            raise Failure(400, "top_p must be in (0, 1]")
        priority = message.priority if message.HasField("priority") else None
        self.told(message.lora_name, priority, message.kv.cache_salt)
        options = message.response
        count = options.output_candidates.top_n if options.output_logprobs else None
        values = {"temperature": 0, "logprobs": count}
        for part in (message, message.sampling, message.decoding, message.stopping):
            values |= set_fields(part)
        values["logit_bias"] = {pair.key: pair.value for pair in message.decoding.logit_bias}
        if "choice" in values:
            values["choice"] = values["choice"].choices
        request = self.request(
            message.request_id,
            message.token_ids.ids,
            read_sampling(values, max_new_tokens="max_tokens", min_new_tokens="min_tokens"),
            vllm_grammar(values),
            context.invocation_metadata(),
        )
        with self.serving(request) as chunks:
            await context.write(self.pb.Response())  # holds only the prompt's count
            async for ids in chunks:
                output = self.pb.Output(token_ids=ids if options.output_token_ids else ())
                for token in () if count is None else ids:
                    output.logprobs.append(-0.5)
                    output.candidate_tokens.add(
                        tokens=[{"id": i, "logprob": p} for i, p in alternatives(token, count)]
                    )
                if request.finish:
                    output.finish_info.finish_reason = {"length": 1, "stop": 2}[request.finish]
                    output.finish_info.num_cached_tokens = request.cached_tokens
                await context.write(self.pb.Response(outputs=output))


class SglangNative(Served):
    pb = sglang_native
    incremental = False

    def handlers(self):
        return self.methods(
            "sglang.api.v1.SglangService",
            Generate=self.generate,
            GetModelInfo=self.model_info,
            GetServerInfo=self.server_info,
            ListModels=self.models,
            HealthCheck=self.health,
        )

    async def health(self, *_):
        """While the server drains, nothing else changes."""
        if not self.healthy:
            raise Failure(503, "the server is shutting down")
        return self.pb.Health(healthy=True)

    async def models(self, *_):
        adapters = [{"id": name, "parent": self.name} for name in self.adapters]
        return self.pb.Models(models=[{"id": self.name}, *adapters])

    async def model_info(self, *_):
        return self.pb.ModelInfo()

    async def server_info(self, *_):
        return self.pb.ServerInfo(
            version=self.flags.get("version", "1.0.1"),
            deployment_info={"speculative_algorithm": self.flags.get("speculative_algorithm")},
            model_path=str(self.model),
            served_model_name=self.name,
            max_context_length=4 * self.context_length,
            max_total_num_tokens=self.context_length,
        )

    async def generate(self, data, context):
        message = self.pb.Request.FromString(data)
        assert message.stream and message.logprob_start_len.one == -1
        priority = message.priority if message.HasField("priority") else None
        self.told(message.lora_path.one.one, priority, message.cache_salt.one)
        params = message.sampling_params.one
        count = message.top_logprobs_num.one if message.return_logprob.one else None
        values = set_fields(params) | {
            "stop_token_ids": params.stop_token_ids.ids,
            "logit_bias": {pair.key: pair.value for pair in params.logit_bias},
        }
        request = self.request(
            message.rid.one,
            message.input_ids.one.ids,
            sglang_sampling(values, count),
            sglang_grammar(values),
            context.invocation_metadata(),
        )
        try:
            with self.serving(request) as chunks:
                async for ids in chunks:
                    frame = self.frame(ids if self.incremental else request.output, request, count)
                    await context.write(self.pb.Item(frame=frame))
        except Failure as failure:
            error = {"message": failure.message, "code": failure.status}
            await context.write(self.pb.Item(error={"error": error}))

    def frame(self, ids, request, count):
        meta = self.pb.Meta(
            completion_tokens=len(request.output),
            cached_tokens=request.cached_tokens,
            finish_reason={request.finish: {}} if request.finish else None,
        )
        for token in () if count is None else ids:
            meta.output_token_logprobs.entries.add(logprob=-0.5, token_id=token)
            if count:
                entries = [{"token_id": i, "logprob": p} for i, p in alternatives(token, count)]
                meta.output_top_logprobs.add(row={"entries": entries})
        return {"meta_info": meta, "output_ids": {"ids": ids}}


class SglangNativeIncremental(SglangNative):
    incremental = True
