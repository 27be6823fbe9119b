"""The scripted worker: vLLM's gRPC protocol on one port, a chat API and a trace sink on another.

It is leaner than the test kit's, because it shares the machine with what is being measured.
"""

import asyncio
import json
import random
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, TypeVar

import uvloop
from aiohttp import web
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from benchmarks.overhead.stepper import Stepper, framed, generation
from benchmarks.overhead.work import CLOCK, SCRIPTS, SHORT, Json, Script
from proxy.testing import ScriptedWorker

T = TypeVar("T")


async def paced(script: Script, pieces: list[T]) -> AsyncIterator[T]:
    now = asyncio.get_running_loop().time
    start = now() + random.random() * script.pace  # Streams do not tick together.
    for count, piece in enumerate(pieces):
        yield piece
        if script.pace:
            await asyncio.sleep(start + (count + 1) * script.pace - now())


class Worker(ScriptedWorker):
    def prepare(self) -> None:
        self.name = "m"
        self.ids = {seed: [*self.encode(s.output), self.eos_ids[0]] for seed, s in SCRIPTS.items()}
        self.deltas = {seed: self._deltas(script) for seed, script in SCRIPTS.items()}

    def handlers(self) -> dict[str, Any]:
        return super().handlers() | {"vllm.grpc.engine.VllmEngine/Generate": self.generate}

    async def generate(self, data: bytes, context: Any) -> None:
        request = pb.GenerateRequest.FromString(data)
        script, prompt = SCRIPTS[request.sampling_params.seed], request.tokenized.input_ids
        if script is CLOCK and "+09:00" in self.decode(prompt[-100:]):
            script = SHORT
        ids = self.ids[script.seed]
        if request.stream:
            counts = {"prompt_tokens": len(prompt), "completion_tokens": 1}
            async for token in paced(script, ids):
                await context.write(pb.GenerateResponse(chunk={"token_ids": [token], **counts}))
            ids = ids[-1:]
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        end = {"output_ids": ids, "finish_reason": "stop", **counts}
        await context.write(pb.GenerateResponse(complete=end))

    async def start_stepped(self) -> None:
        answers = {
            "HealthCheck": framed(await self._health()),
            "GetModelInfo": framed(await self._model_info()),
            "GetServerInfo": framed(await self._server_info()),
        }
        scripts = {seed: generation(ids) for seed, ids in self.ids.items()}
        loop = asyncio.get_running_loop()
        await loop.create_server(lambda: Stepper(answers, scripts), "127.0.0.1", self.port)

    def _deltas(self, script: Script) -> list[Json]:
        def tokens(text: str) -> list[str]:
            return [self.decode([token]) for token in self.encode(text)]

        deltas: list[Json] = [{"reasoning_content": token} for token in tokens(script.thought)]
        deltas += [{"content": token} for token in tokens(script.text)]
        if script.call:
            call = {"index": 0, "id": "call_1", "type": "function"}
            functions = [{"arguments": token} for token in tokens(json.dumps(script.call[1]))]
            deltas.append({"tool_calls": [call | {"function": {"name": script.call[0]}}]})
            deltas += [{"tool_calls": [{"index": 0, "function": each}]} for each in functions]
        return deltas

    async def chat(self, http: web.Request) -> web.StreamResponse:
        script = SCRIPTS[(await http.json())["seed"]]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(http)
        envelope = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}

        async def send(delta: Json, finish: str | None = None, **fields: Json) -> None:
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            await response.write(
                f"data: {json.dumps(envelope | {'choices': choices} | fields)}\n\n".encode()
            )

        async for delta in paced(script, self.deltas[script.seed]):
            await send(delta)
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        await send({}, "tool_calls" if script.call else "stop", usage=usage)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def lengths(self, _: web.Request) -> web.Response:
        """Each script's tokens, over gRPC and over chat."""
        return web.json_response({s: [len(self.ids[s]), len(self.deltas[s])] for s in SCRIPTS})


async def models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "m"}]})


async def sink(http: web.Request) -> web.Response:
    await http.read()
    return web.Response()


async def main(model: str, grpc_port: str, http_port: str, stepped: str = "") -> None:
    worker = Worker(Path(model))
    worker.port = int(grpc_port)
    worker.prepare()
    await (worker.start_stepped() if stepped else worker.start())
    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", worker.chat)
    app.router.add_post("/v1/{signal:traces|metrics}", sink)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/lengths", worker.lengths)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(http_port)).start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
