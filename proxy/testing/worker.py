"""A scripted worker on vLLM's gRPC protocol, with that servicer's habits."""

import hashlib
import io
import json
import zipfile
from abc import abstractmethod
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from proxy.core.request import Grammar
from proxy.testing.script import Failure, Script, alternatives, read_sampling

STATUS = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_PIECE = 64 << 10


class GrpcScript(Script):
    """Serves the handlers that a subclass lists."""

    scheme = "grpc"
    _server: grpc.aio.Server | None = None

    @abstractmethod
    def handlers(self) -> dict[str, Any]:
        """Methods by their full names. Each returns its answer, or writes many to the context."""

    def bind(self, server: grpc.aio.Server) -> None:
        self.port = server.add_insecure_port(f"127.0.0.1:{self.port}")

    async def start(self) -> None:
        # Sharing a port would let two tests' workers answer for each other.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)]
        options += [
            (f"grpc.server.max_pending_requests{end}", 1 << 16) for end in ("", "_hard_limit")
        ]
        self._server = grpc.aio.server(options=options)
        for method, handler in self.handlers().items():
            service, name = method.split("/")
            generic = grpc.method_handlers_generic_handler(service, {name: _method(handler)})
            self._server.add_generic_rpc_handlers([generic])
        self.bind(self._server)
        await self._server.start()

    async def stop(self) -> None:
        if self._server:
            await self._server.stop(None)
            self._server = None

    async def get_tokenizer(self, _: bytes, context: Any) -> None:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as files:
            for path in self.model.iterdir():
                if path.suffix in (".json", ".jinja"):
                    files.writestr(path.name, path.read_bytes())
        archive = buffer.getvalue()
        for at in range(0, len(archive), _PIECE):
            digest = hashlib.sha256(archive).hexdigest() if at + _PIECE >= len(archive) else ""
            piece = archive[at : at + _PIECE]
            await context.write(common_pb2.GetTokenizerChunk(data=piece, sha256=digest))


def _method(handler: Any) -> Any:
    """On the wire, a unary answer is a stream of one message."""

    async def serve(request: bytes, context: Any) -> None:
        try:
            if (answer := await handler(request, context)) is not None:
                await context.write(answer)
        except Failure as failure:
            await context.abort(
                STATUS.get(failure.status, grpc.StatusCode.INTERNAL), failure.message
            )

    return grpc.unary_stream_rpc_method_handler(
        serve, response_serializer=lambda message: message.SerializeToString()
    )


class ScriptedWorker(GrpcScript):
    """A worker on a loopback port that answers as it is told, and records what it was asked.

        async with ScriptedWorker(write_model(folder), "Hello.") as worker:
            ...  # point the proxy at worker.url, then look at worker.requests

    It does not enforce grammars. It honours `max_tokens` and stop tokens, and reports as cached
    the blocks of 16 tokens that it has seen before.
    """

    grammar_start = "first_token"
    """What it tells the proxy: `first_token`, `after_reasoning` or nothing."""

    def handlers(self) -> dict[str, Any]:
        methods = {
            "Generate": self._generate,
            "HealthCheck": self._health,
            "GetModelInfo": self._model_info,
            "GetServerInfo": self._server_info,
            "GetTokenizer": self.get_tokenizer,
        }
        return {f"vllm.grpc.engine.VllmEngine/{name}": each for name, each in methods.items()}

    async def _health(self, *_: object) -> Any:
        return pb.HealthCheckResponse(healthy=self.healthy)

    async def _model_info(self, *_: object) -> Any:
        return pb.GetModelInfoResponse(
            model_path=str(self.model),
            tokenizer_path=str(self.model),
            served_model_name=self.name,
            is_generation=True,
            max_context_length=self.context_length,
            vocab_size=self.vocab_size,
            eos_token_ids=self.eos_ids,
            default_sampling_params_json=json.dumps(self.generation),
        )

    async def _server_info(self, *_: object) -> Any:
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=self.active,
            constrained_decoding_start=self.grammar_start,
        )

    async def _generate(self, data: bytes, context: Any) -> None:
        message = pb.GenerateRequest.FromString(data)
        params = message.sampling_params
        request = self.request(
            message.request_id,
            message.tokenized.input_ids,
            read_sampling(set_fields(params)),
            _grammar(params),
            context.invocation_metadata(),
        )
        with self.serving(request) as chunks:
            async for delta in chunks:
                # Counts and logprobs are those of the delta, and `complete` repeats the last one.
                shared = {
                    "prompt_tokens": len(request.ids),
                    "completion_tokens": len(delta),
                    "cached_tokens": request.cached_tokens,
                    "output_logprobs": output_logprobs(delta, request.sampling.logprobs),
                }
                await context.write(pb.GenerateResponse(chunk={"token_ids": delta, **shared}))
            end = {"output_ids": delta, "finish_reason": request.finish, **shared}
            if delta and delta[-1] in params.stop_token_ids and delta[-1] not in self.eos_ids:
                end["matched_token_id"] = delta[-1]
            await context.write(pb.GenerateResponse(complete=end))


def output_logprobs(ids: list[int], count: int | None) -> dict[str, Any] | None:
    if count is None:
        return None
    tops = [dict(alternatives(token, count)) for token in ids]
    return {
        "token_ids": ids,
        "token_logprobs": [-0.5] * len(ids),
        "top_logprobs": [{"token_ids": list(top), "values": list(top.values())} for top in tops],
    }


def set_fields(message: Any) -> dict[str, Any]:
    """The fields on the wire, with 32-bit floats rounded back to what the sender wrote."""
    return {
        field.name: float(f"{value:.6g}") if isinstance(value, float) else value
        for field, value in message.ListFields()
    }


def _grammar(params: Any) -> Grammar | None:
    kind = params.WhichOneof("constraint")
    if kind == "choice":
        return Grammar(kind, json.dumps(list(params.choice.choices)))
    if kind == "json_object":
        return Grammar(kind, "")
    return Grammar(kind, getattr(params, kind)) if kind else None
