"""Scripted HTTP servers with the habits of vLLM, SGLang and llama.cpp."""

import codecs
import json
import re

from aiohttp import web

from proxy.core.request import Grammar
from proxy.testing.script import Failure, Script, alternatives, read_sampling
from tests.workers.engines.grpc_servers import (
    Flagged,
    sglang_grammar,
    sglang_sampling,
    vllm_grammar,
)


class HttpScript(Flagged, Script):
    scheme = "http"
    owner = "someone"
    runner = None

    def routes(self):
        return []

    def site(self):
        return web.TCPSite(self.runner, "127.0.0.1", self.port)

    async def start(self):
        self.peers = set()
        app = web.Application(middlewares=[self.errors], client_max_size=1 << 30)
        app.add_routes([web.get("/v1/models", self.models), *self.routes()])
        self.runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self.runner.setup()
        await self.site().start()
        if isinstance(address := self.runner.addresses[0], tuple):
            self.port = address[1]

    async def stop(self):
        if runner := self.runner:
            self.runner = None
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    @web.middleware
    async def errors(self, http, handler):
        self.peers.add(http.transport.get_extra_info("peername"))
        try:
            return await handler(http)
        except Failure as failure:
            return web.json_response(self.error(failure), status=failure.status)

    def error(self, failure):
        return {"error": {"message": failure.message, "code": failure.status}}

    async def models(self, _):
        card = {"id": self.name, "owned_by": self.owner, "root": str(self.model), "parent": None}
        cards = [card | {"max_model_len": self.context_length}]
        cards += [{"id": name, "parent": self.name} for name in self.adapters]
        return web.json_response({"data": cards})

    async def health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def stream(self, http, events, done=True):
        """A failure under way is an event like any other, and the stream then ends normally."""
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(http)
        try:
            async for event in events:
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        except Failure as failure:
            await response.write(f"data: {json.dumps(self.error(failure))}\n\n".encode())
        if done:
            await response.write(b"data: [DONE]\n\n")
        return response


def headers(http):
    return [(name.lower(), value) for name, value in http.headers.items()]


class VllmHttp(HttpScript):
    owner = "vllm"

    def routes(self):
        return [web.get("/health", self.health), web.post("/v1/completions", self.generate)]

    async def generate(self, http):
        body = await http.json()
        adapter = body["model"] if body.get("model") in self.adapters else None
        self.told(adapter, body.get("priority"), body.get("cache_salt"))
        if body.get("model") not in (None, self.name, *self.adapters):
            raise Failure(404, f"The model `{body['model']}` does not exist.")
        if body.get("top_p") == 0:
            raise Failure(400, "top_p must be in (0, 1]")
        request = self.request(
            body["request_id"],
            body["prompt"],
            read_sampling({"max_tokens": 16, **body}),
            vllm_grammar(body.get("structured_outputs", {})),
            headers(http),
        )
        with self.serving(request) as chunks:
            return await self.stream(http, self.events(body, request, chunks))

    async def events(self, body, request, chunks):
        count, prompt = body.get("logprobs"), request.ids
        async for ids in chunks:
            choice = {"text": self.decode(ids), "finish_reason": request.finish, "logprobs": None}
            if body["return_token_ids"]:
                choice |= {"token_ids": ids, "prompt_token_ids": prompt}
            if count is not None:
                assert body["return_tokens_as_token_ids"]
                tops = [alternatives(token, count + 1) for token in ids]
                choice["logprobs"] = {
                    "token_logprobs": [-0.5] * len(ids),
                    "top_logprobs": [{f"token_id:{i}": p for i, p in top[::-1]} for top in tops],
                }
            prompt = None
            yield {"choices": [choice], "usage": None}
        if body["stream_options"]["include_usage"]:
            details = {"cached_tokens": request.cached_tokens}
            yield {"choices": [], "usage": {"prompt_tokens_details": details}}


class SglangHttp(HttpScript):
    owner = "sglang"
    incremental = False

    def routes(self):
        return [
            web.get("/ready", self.health),
            web.get("/server_info", self.server_info),
            web.post("/generate", self.generate),
        ]

    async def server_info(self, _):
        return web.json_response(
            {
                "model_path": str(self.model),
                "served_model_name": self.name,
                "max_req_input_len": self.context_length - 6,
                "context_length": None,
                **self.flags,
            }
        )

    async def generate(self, http):
        body = await http.json()
        assert body["stream"] and body["logprob_start_len"] == -1
        count = body["top_logprobs_num"] if body["return_logprob"] else None
        self.told(body.get("lora_path"), body.get("priority"), body.get("cache_salt"))
        values = body["sampling_params"]
        request = self.request(
            body["rid"],
            body["input_ids"],
            sglang_sampling(values, count),
            sglang_grammar(values),
            headers(http),
        )
        return await self.stream(http, self.events(request, count))

    async def events(self, request, count):
        """It accepts before it checks, so even a refusal comes under status 200."""
        with self.serving(request) as chunks:
            async for new in chunks:
                ids = new if self.incremental else request.output
                meta = {
                    "completion_tokens": len(request.output),
                    "cached_tokens": request.cached_tokens,
                    "finish_reason": request.finish and {"type": request.finish},
                }
                if count is not None:
                    meta["output_token_logprobs"] = [[-0.5, token, None] for token in ids]
                if count:
                    meta["output_top_logprobs"] = [
                        [[p, i, None] for i, p in alternatives(token, count)] for token in ids
                    ]
                yield {"text": self.decode(ids), "output_ids": ids, "meta_info": meta}


class SglangHttpIncremental(SglangHttp):
    incremental = True


class LlamaCpp(HttpScript):
    owner = "llamacpp"
    feeds = True
    """Whether this build feeds `generation_prompt` to the grammar."""

    def routes(self):
        return [
            web.get("/health", self.health),
            web.get("/props", self.props),
            web.get("/lora-adapters", self.loras),
            web.post("/completion", self.generate),
        ]

    async def loras(self, _):
        paths = [f"/adapters/{name}.gguf" for name in self.adapters]
        return web.json_response([{"id": n, "path": p, "scale": 0} for n, p in enumerate(paths)])

    async def props(self, _):
        return web.json_response({"default_generation_settings": {"n_ctx": self.context_length}})

    async def generate(self, http):
        body = await http.json()
        grammar = None
        if "json_schema" in body:
            grammar = Grammar("json_schema", json.dumps(body["json_schema"], separators=",:"))
        elif body.get("grammar", "").startswith('root ::= "~"\n'):
            return await self.stream(http, self.forced(body["grammar"]), done=False)
        elif body.get("grammar") == 'root ::= "a~"':
            fed = self.feeds and body["grammar_type"] == "tool_calls" and body["generation_prompt"]
            return await self.stream(http, self.one_token("~" if fed else "a"), done=False)
        elif "grammar" in body:
            grammar = Grammar("grammar", body["grammar"])
        self.told(next((self.adapters[x["id"]] for x in body.get("lora", ()) if x["scale"]), None))
        self.fed = body.get("generation_prompt")
        values = {k: v for k, v in body.items() if k not in ("stop_token_ids", "min_tokens")}
        values["logprobs"] = body["n_probs"] or None
        sampling = read_sampling(
            values, n_predict="max_tokens", repeat_penalty="repetition_penalty"
        )
        request = self.request("", body["prompt"], sampling, grammar, headers(http))
        with self.serving(request) as chunks:
            return await self.stream(http, self.events(body, request, chunks), done=False)

    def forced(self, grammar):
        """The one token of such a root. A grammar with an undefined rule is silently ignored."""
        names = set(re.findall(r"[\w-]+", re.sub(r'"[^"]*"|\[[^]]*]', "", grammar)))
        parses = names <= set(re.findall(r"([\w-]+) *::=", grammar))
        return self.one_token("~" if parses else "A")

    async def one_token(self, text):
        yield {"content": text, "tokens_predicted": 1, "stop": False}
        yield {"content": "", "tokens_predicted": 1, "stop": True, "stop_type": "limit"}

    async def events(self, body, request, chunks):
        """Only for `write_model`'s tokenizer, where an id under 256 is that byte."""
        characters, count = codecs.getincrementaldecoder("utf-8")("replace"), 0
        async for ids in chunks:
            for token in ids:
                count += 1
                text = characters.decode(bytes([token])) if token < 256 else self.decode([token])
                if not text:
                    continue  # and its id is never sent
                if text.startswith("<|") and text not in body["preserved_tokens"]:
                    text = ""
                event = {"content": text, "tokens": [token], "tokens_predicted": count}
                if body["n_probs"]:
                    top = [{"id": i, "logprob": p} for i, p in alternatives(token, body["n_probs"])]
                    event["completion_probabilities"] = [top[0] | {"top_logprobs": top}]
                yield event | {"stop": False}
        yield {
            "content": "",
            "tokens": [],
            "stop": True,
            "stop_type": {"stop": "eos", "length": "limit"}[request.finish],
            "tokens_predicted": count,
            "tokens_cached": len(request.ids) + count,  # what the slot holds, not what it reused
            "timings": {"cache_n": request.cached_tokens},
        }
