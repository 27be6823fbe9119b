"""The floor for the default stack: hypercorn and grpc.aio, that only detokenize and write."""

import sys
from typing import Any

import grpc
import msgspec
import uvloop
from hypercorn.asyncio import serve
from hypercorn.config import Config
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from tokenizers import Tokenizer

CHUNK = b'data: {"id":"c","model":"m","choices":[{"index":0,"delta":{"content":%b}}]}\n\n'


async def main(model: str, worker: str, port: str) -> None:
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json").compile()
    generate = grpc.aio.insecure_channel(worker).unary_stream(
        "/vllm.grpc.engine.VllmEngine/Generate",
        pb.GenerateRequest.SerializeToString,
        pb.GenerateResponse.FromString,
    )

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        data, more = b"", True
        while more:
            message = await receive()
            data, more = data + message["body"], message["more_body"]
        seed = msgspec.json.decode(data)["seed"]
        call = generate(pb.GenerateRequest(stream=True, sampling_params={"seed": seed}))
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        decoder = tokenizer.decode_stream()
        while (answer := await call.read()) is not grpc.aio.EOF:
            for token in answer.chunk.token_ids:
                if (text := decoder.step(token)) and text != "<|im_end|>":
                    body = CHUNK % msgspec.json.encode(text)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    config = Config()
    config.bind = [f"127.0.0.1:{port}"]
    await serve(app, config)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
