"""vLLM's gRPC service, `vllm.grpc.engine.VllmEngine`, on loopback.

One thread does all the model's work, a step at a time, so the loop stays free to notice a
cancelled call and to answer health checks.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from proxy.core.errors import ConfigError, InvalidRequest
from proxy.local.model import LocalModel
from proxy.local.run import Run

MAX_RUNNING = 4
"""Each holds an attention cache; further requests wait."""
MAX_ADMITTED = 256
PIECE = 64 * 1024


@dataclass(eq=False, slots=True)
class Admitted:
    id: str
    running: bool = False
    aborted: bool = False


class LocalService(vllm_engine_pb2_grpc.VllmEngineServicer):  # type: ignore[misc]
    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._archive = model.archive()
        self._thread = ThreadPoolExecutor(1, "model")
        self._slots = asyncio.Semaphore(MAX_RUNNING)
        self._admitted: set[Admitted] = set()

    async def Generate(self, request: Any, context: Any) -> None:
        if len(self._admitted) >= MAX_ADMITTED:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many requests are waiting")
        self._admitted.add(admitted := Admitted(request.request_id))
        try:
            async with self._slots:
                admitted.running = True
                for index in range(request.sampling_params.n or 1):
                    await self._generate(request, index, admitted, context)
        except InvalidRequest as error:
            # The message travels in a header, whose size gRPC limits.
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, error.message[:500])
        finally:
            self._admitted.remove(admitted)

    async def _generate(self, request: Any, index: int, admitted: Admitted, context: Any) -> None:
        run = await asyncio.wrap_future(self._thread.submit(Run, self._model, request, index))
        try:
            while not run.result.finish_reason and not admitted.aborted:
                chunk = await asyncio.wrap_future(self._thread.submit(run.step))
                if chunk is not None and request.stream:
                    await context.write(pb.GenerateResponse(chunk=chunk))
        finally:
            self._thread.submit(run.close)  # After any step that is still under way.
        complete = run.result
        complete.finish_reason = complete.finish_reason or "abort"
        if request.stream:
            # As in vLLM, a stream's last message repeats only the last delta.
            logprobs = complete.output_logprobs
            del complete.output_ids[:-1], logprobs.token_ids[:-1]
            del logprobs.token_logprobs[:-1], logprobs.top_logprobs[:-1]
            complete.completion_tokens = len(complete.output_ids)
        await context.write(pb.GenerateResponse(complete=complete))

    async def Abort(self, request: Any, context: Any) -> Any:
        for admitted in self._admitted:
            admitted.aborted |= admitted.id in request.request_ids
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        return pb.HealthCheckResponse(healthy=True)

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        model = self._model
        return pb.GetModelInfoResponse(
            model_path=model.name,
            served_model_name=model.name,
            tokenizer_path=model.name,
            is_generation=True,
            max_context_length=model.context_length,
            max_req_input_len=model.context_length,
            vocab_size=model.vocab_size,
            eos_token_ids=model.eos_ids,
        )

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=len(self._admitted),
            max_num_seqs=MAX_RUNNING,
            constrained_decoding_start="first_token",
        )

    async def GetLoads(self, request: Any, context: Any) -> Any:
        running = sum(admitted.running for admitted in self._admitted)
        load = pb.SchedulerLoad(
            num_running_reqs=running,
            num_waiting_reqs=len(self._admitted) - running,
            num_total_reqs=len(self._admitted),
            max_running_requests=MAX_RUNNING,
        )
        return pb.GetLoadsResponse(dp_rank_count=1, loads=[load])

    async def GetTokenizer(self, request: Any, context: Any) -> AsyncIterator[Any]:
        archive = self._archive
        for end in range(PIECE, len(archive) + PIECE, PIECE):
            digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            yield common_pb2.GetTokenizerChunk(data=archive[end - PIECE : end], sha256=digest)


async def serve(model: LocalModel, port: int) -> None:
    # By default gRPC would share a port that another worker already has.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(LocalService(model), server)
    try:
        port = server.add_insecure_port(f"127.0.0.1:{port}")
    except RuntimeError:
        raise ConfigError(f"cannot listen on 127.0.0.1:{port}; is the port in use?") from None
    await server.start()
    print(f"grpc://127.0.0.1:{port}", flush=True)
    try:
        await asyncio.Event().wait()
    finally:
        await server.stop(None)
