"""The engines' other routes."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from proxy.config.settings import Settings
from proxy.testing import ScriptedWorker, running_proxy
from proxy.testing.script import Failure
from tests.harness import ASK, TIDE, clients, eventually, stack
from tests.server.reloading import following, models
from tests.workers.engines.http_servers import VllmHttp

KEY = {"authorization": "Bearer key"}
PAGE = "vllm:num_requests_running 3.0\n"


class Pooling(VllmHttp):
    """Embeds anything, and does on every other route what the body says."""

    def routes(self):
        self.posts, self.held, self.freed = [], asyncio.Event(), asyncio.Event()
        others = ("/v1/embeddings", "/v1/rerank", "/classify", "/sleep", "/tokenize")
        posts = [web.post(path, self.answer) for path in others]
        return [*super().routes(), *posts, web.get("/metrics", self.metrics)]

    async def metrics(self, _):
        return web.Response(text=PAGE)

    async def answer(self, http):
        body = await http.json()
        self.posts.append((http.path, body, http.headers.get("authorization")))
        if "fail" in body:
            raise Failure(body["fail"], "input is too large")
        if "hold" in body:
            self.held.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.freed.set()
        if "say" in body:
            return web.Response(text=body["say"])
        data = [{"object": "embedding", "index": 0, "embedding": [0.5, -0.25]}]
        usage = {"prompt_tokens": 7, "total_tokens": 7}
        return web.json_response({"model": body["model"], "data": data, "usage": usage})


@asynccontextmanager
async def before(*workers, entry=None, **tables):
    own = {"name": "m", "workers": [w.url for w in workers], "tokenizer": str(workers[0].model)}
    settings = {"models": [own | (entry or {})], "server": {"api_keys": ["key"]}, **tables}
    async with running_proxy(settings) as url, clients(url, workers[0]) as s:
        yield s


async def post(s, path, **body):
    async with s.http.post(path, json=body, headers=KEY) as reply:
        return reply.status, await reply.json()


async def get(s, path, **query):
    async with s.http.get(path, params=query) as reply:
        return reply.status, await reply.text()


@pytest.mark.parametrize("protocol", ["vllm", "chat"])
async def test_embeddings_pass_under_each_sides_name_and_key(model, protocol):
    entry = {"protocol": protocol, "aliases": ["e"], "connection": {"api_key": "inner"}}
    async with Pooling(model) as worker, before(worker, entry=entry) as s:
        reply = await s.client.embeddings.create(model="e", input="tide", encoding_format="float")
        assert (reply.model, reply.usage.prompt_tokens) == ("e", 7)
        assert reply.data[0].embedding == [0.5, -0.25]
        sent = {"model": "scripted", "input": "tide", "encoding_format": "float"}
        assert worker.posts == [("/v1/embeddings", sent, "Bearer inner")]
        assert await post(s, "/v1/rerank", say='[{"score": 1}]') == (200, [{"score": 1}])
        _, tokenized = await post(s, "/tokenize", prompt="a")
        assert ("data" in tokenized) == (protocol == "chat")  # Only then does the worker answer.


async def test_only_listed_routes_pass_and_only_with_a_key(model):
    routes = {"/classify": True, "/v1/rerank": False}
    async with Pooling(model) as worker, before(worker, routes=routes) as s:
        for path in "/sleep", "/v1/rerank", "/classify/", "/v1/load_lora_adapter":
            assert (await post(s, path, model="m"))[0] == 404
        for path in "/v1/embeddings", "/classify", "/tokenize":
            assert (await s.http.post(path, json={"model": "m"})).status == 401
        assert (await get(s, "/metrics/engine"))[0] == 401
        for body, status in ({"model": "x"}, 404), ({"model": 3}, 400), ({"stream": True}, 400):
            assert (await post(s, "/classify", **body))[0] == status
        assert worker.posts == []
        assert (await post(s, "/classify"))[0] == (await post(s, "/v1/embeddings"))[0] == 200


@pytest.mark.parametrize(
    ("routes", "cause"),
    [
        ({"classify": True}, "whole path"),
        ({"/v1/*": True}, "whole path"),
        ({"/v1/../sleep": True}, "whole path"),
        ({"/v1/chat/completions": True}, "itself"),
        ({"/v1/embedings": False}, "closed already"),
    ],
)
def test_a_route_that_would_not_do_what_it_says_is_refused(routes, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(models=[{"name": "m", "workers": ["http://127.0.0.1:1"]}], routes=routes)


async def test_a_pool_finds_its_http_worker_and_bad_input_does_not_cost_it_its_place(model):
    async with (
        Pooling(model) as worker,
        ScriptedWorker(model) as grpc,
        before(worker, grpc, routes={"/metrics/engine": True}) as s,
    ):

        async def scraped():
            return await get(s, "/metrics/engine", worker=worker.url) == (200, PAGE)

        await eventually(scraped)
        for theirs, ours in (400, 400), *[(500, 502)] * 4, (501, 404), (429, 429):
            status, body = await post(s, "/v1/embeddings", fail=theirs)
            assert status == ours and "input is too large" in body["error"]["message"]
        assert (await post(s, "/v1/score"))[1]["error"]["code"] == "route_not_served"
        assert (await post(s, "/v1/rerank", say="<html>"))[0] == 502
        assert [(await post(s, "/v1/embeddings"))[0] for _ in range(3)] == [200] * 3
        assert (await get(s, "/metrics/engine"))[0] == 400
        assert (await get(s, "/metrics/engine", worker="other"))[0] == 404


async def test_a_request_has_a_place_in_the_pool_until_its_client_leaves(model):
    entry = {"pool": {"max_active": 1, "max_queued": 0}}
    async with Pooling(model) as worker, before(worker, entry=entry) as s:
        waiting = asyncio.create_task(post(s, "/v1/embeddings", hold=True))
        await worker.held.wait()
        assert (await post(s, "/v1/embeddings"))[0] == 429
        waiting.cancel()
        await worker.freed.wait()
        assert (await post(s, "/v1/embeddings"))[0] == 200


async def test_the_proxy_tokenizes_for_a_worker_that_has_no_such_route(model):
    async with stack(model, "<think>\nSecret\n</think>\n\nAt six.") as s:
        text = "é<|im_end|>"
        ids = s.worker.encode(text)
        counted = {"tokens": ids, "count": 3, "max_model_len": s.worker.context_length}
        assert await post(s, "/tokenize", model="m", prompt=text) == (200, counted)
        assert (await post(s, "/tokenize", prompt=""))[1]["tokens"] == []
        _, spelled = await post(s, "/tokenize", content=text, with_pieces=True)
        assert [each["piece"] for each in spelled["tokens"]] == [[195], [169], "<|im_end|>"]
        _, spelled = await post(s, "/tokenize", prompt="ab", return_token_strs=True)
        assert spelled["token_strs"] == ["a", "b"]
        _, read = await post(s, "/detokenize", tokens=ids)
        assert read == {"prompt": text, "text": text, "content": text}
        assert (await post(s, "/detokenize", tokens=ids, skip_special_tokens=True))[1][
            "text"
        ] == "é"

        await s.chat(tools=[TIDE])
        _, chat = await post(s, "/tokenize", messages=ASK, tools=[TIDE])
        assert chat["tokens"] == s.worker.requests[0].ids
        later = {"messages": [*ASK, {"role": "assistant", "content": "At six."}, *ASK]}
        kept = {"tools": [TIDE], "chat_template_kwargs": {}}
        assert "Secret" not in s.worker.decode(
            (await post(s, "/tokenize", **later, **kept))[1]["tokens"]
        )

        reply = await s.http.post("/tokenize", json={"content": "a", "parse_special": False})
        assert "parse_special" in reply.headers["x-proxy-warning"]
        for path, body, param in [
            ("/tokenize", {}, "prompt"),
            ("/tokenize", {"prompt": "a", "messages": ASK}, "prompt"),
            ("/tokenize", {"messages": []}, "messages"),
            ("/detokenize", {"tokens": [-1]}, "tokens"),
            ("/detokenize", {"tokens": [10**30]}, "tokens"),
        ]:
            status, refusal = await post(s, path, **body)
            assert (status, refusal["error"]["param"]) == (400, param)
        status, refusal = await post(s, "/v1/embeddings", input="a")
        assert status == 404 and "gRPC" in refusal["error"]["message"]


async def test_routes_follow_a_reload(model, tmp_path):
    async with (
        Pooling(model) as worker,
        following(tmp_path, text := models(model, worker)) as served,
        clients(served.url, worker) as s,
    ):
        paths = "/v1/embeddings", "/classify"
        assert [(await post(s, path))[0] for path in paths] == [200, 404]
        changed = '[routes]\n"/classify" = true\n"/v1/embeddings" = false\n'
        assert await served.reload(text + changed) is None
        assert [(await post(s, path))[0] for path in paths] == [404, 200]
