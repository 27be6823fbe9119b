"""LoRA adapters, priorities and cache salts, from each API to each protocol."""

from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web

from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.api.test_passthrough import Pooling
from tests.harness import ASK, clients, eventually
from tests.workers.engines.grpc_servers import SglangGrpc, SglangNative, VllmNative
from tests.workers.engines.http_servers import LlamaCpp, SglangHttp, VllmHttp
from tests.workers.engines.test_quirks import LORA_ID

SECRET = "a secret of the team's"
CALLERS = [
    {"name": "search", "api_keys": ["search"], "priority": 3, "cache_salt": SECRET},
    {"name": "sql", "api_keys": ["sql"], "models": [], "adapters": ["sql"], "tokens_per_minute": 5},
    {"name": "base", "api_keys": ["base"], "models": ["m"], "requests_per_minute": 5},
]
BOTH = {"priority": -2, "cache_salt": "pepper"}


@asynccontextmanager
async def before(*workers, **entry):
    own = {"name": "m", "workers": [w.url for w in workers], "tokenizer": str(workers[0].model)}
    settings = {"models": [own | entry], "server": {"api_keys": ["key"]}, "callers": CALLERS}
    async with running_proxy(settings) as url, clients(url, workers[0]) as s:
        yield s


def engine(kind, model, *replies, adapters=("chess", "sql")):
    worker = kind(model, *replies, respond=lambda _: "High water.")
    worker.adapters = adapters
    return worker


async def ask(s, model="m", key="key", path="/v1/chat/completions", **body):
    """The status, the body and the warnings."""
    body = {"model": model, **({"messages": ASK} if "chat" in path else {}), **body}
    async with s.http.post(path, json=body, headers={"x-api-key": key}) as reply:
        return reply.status, await reply.json(), reply.headers.getall("x-proxy-warning", [])


async def names(s, key="key"):
    return [card.id async for card in s.client.with_options(api_key=key).models.list()]


@pytest.mark.parametrize(
    ("kind", "first"), [(VllmHttp, -3), (VllmNative, -3), (SglangHttp, 3), (SglangNative, 3)]
)
async def test_all_three_reach_the_engine_and_outlast_a_lost_lease(model, kind, first):
    cut = Reply("High water.", break_at="High "), "water."
    async with engine(kind, model, *cut) as worker, before(worker) as s:
        assert await names(s) == ["m", "chess", "sql"]
        _, reply, warnings = await ask(s, "sql", **BOTH)
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("sql", "High water.")
        await s.chat()
        assert worker.servings == [("sql", -2, "pepper")] * 2 + [(None, None, None)]
        assert warnings == []
        assert "configuration sets" in (await ask(s, key="search", priority=-99))[2][0]
        assert worker.servings[-1][1] == first


@pytest.mark.parametrize(("kind", "sent"), [(LlamaCpp, "sql"), (SglangGrpc, LORA_ID)])
async def test_without_a_field_a_salt_is_refused_and_a_priority_warned_of(model, kind, sent):
    async with engine(kind, model) as worker, before(worker) as s:
        for status, body, _ in await ask(s, cache_salt="x"), await ask(s, key="search"):
            assert (status, body["error"]["param"]) == (400, "cache_salt")
        assert (await ask(s, lora_path="sql"))[1]["error"]["param"] == "lora_path"
        assert "priority was ignored" in (await ask(s, "sql", priority=1))[2][0]
        assert worker.servings == [(sent, None, None)]


async def test_every_api_takes_them_and_checks_them(model):
    inputs = {
        "/v1/completions": {"prompt": "High"},
        "/v1/responses": {"input": "High", "store": False},
        "/v1/messages": {"messages": ASK, "max_tokens": 30},
    }
    async with engine(VllmHttp, model) as worker, before(worker) as s:
        for path, body in inputs.items():
            assert (await ask(s, "sql", path=path, **body, **BOTH))[::2] == (200, [])
        for bad in {"cache_salt": ""}, {"cache_salt": ["a"]}, {"priority": 2**31}:
            assert (await ask(s, **bad))[1]["error"]["param"] in bad
        assert worker.servings == [("sql", -2, "pepper")] * 3

        for salt in None, None, "one", "two":
            await ask(s, key="search", cache_salt=salt)
        salts = [salt for _, _, salt in worker.servings[3:]]
        assert salts[0] == salts[1] and len({*salts, None, SECRET, "one"}) == 6


async def test_a_request_goes_to_a_worker_that_can_honour_it_as_adapters_come_and_go(model):
    async with (
        engine(VllmHttp, model, adapters=()) as worker,
        ScriptedWorker(model, respond=lambda _: "No.") as plain,
        before(worker, plain, pool={"health_interval": 0.05}) as s,
    ):

        async def listed(*wanted):
            return await names(s) == [*wanted]

        assert (await ask(s, "sql"))[0] == 404
        worker.adapters = ["sql"]
        await eventually(lambda: listed("m", "sql"))
        for _ in range(2):
            await ask(s, "sql")
            await ask(s, cache_salt="x")
        assert worker.servings == [("sql", None, None), (None, None, "x")] * 2
        assert plain.requests == []
        worker.adapters = []
        await eventually(lambda: listed("m"))


@pytest.mark.parametrize("entry", [{"serve_adapters": False}, {"served_name": "sql"}])
async def test_adapters_can_be_kept_from_clients(model, entry):
    async with engine(VllmHttp, model) as worker, before(worker, **entry) as s:
        assert await names(s) == ["m"]
        with pytest.raises(openai.NotFoundError):
            await s.client.chat.completions.create(model="chess", messages=ASK)


async def test_a_reply_is_known_only_under_its_own_salt_and_adapter(model):
    said = "<think>\nSecret\n</think>\n\nAt six."
    later = [*ASK, {"role": "assistant", "content": "At six."}, *ASK]
    async with engine(VllmHttp, model, said) as worker, before(worker, keep_thoughts=True) as s:
        await ask(s, "sql", cache_salt="a")
        for name, salt in ("sql", "b"), ("sql", None), ("chess", "a"), ("m", "a"), ("sql", "a"):
            await ask(s, name, cache_salt=salt, messages=later)
    assert ["Secret" in got.text for got in worker.requests[1:]] == [False] * 4 + [True]


async def test_passed_routes_have_a_callers_models_limits_salt_and_priority(model):
    async with engine(Pooling, model) as worker, before(worker) as s:

        async def embed(name, key, **body):
            return (await ask(s, name, key, "/v1/embeddings", **body))[0]

        assert (await names(s, "sql"), await names(s, "base")) == (["sql"], ["m"])
        assert await embed("m", "sql") == await embed("sql", "base") == 404
        assert (await ask(s, "m", "sql", "/tokenize", prompt="a"))[0] == 404
        assert (await ask(s, "sql", "base"))[0] == 404
        assert await embed("m", "base", lora_path="sql") == 400
        assert worker.posts == []
        assert [await embed("m", "base") for _ in range(3)] == [200, 200, 429]
        assert [await embed("sql", "sql") for _ in range(2)] == [200, 429]  # It used 7 tokens.
        assert worker.posts[-1][1]["model"] == "sql"
        assert await embed("m", "search", **BOTH) == 200
        sent = worker.posts[-1][1]
        assert sent["priority"] == -3 and len(sent["cache_salt"]) == 64


class Upstream(LlamaCpp):
    def routes(self):
        return [*super().routes(), web.post("/v1/chat/completions", self.chat)]

    async def chat(self, http):
        self.body = await http.json()

        async def events():
            yield {"choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}]}

        return await self.stream(http, events())


@pytest.mark.parametrize(
    ("dialect", "adapter", "own", "callers"),
    [
        ("vllm", {"model": "sql"}, 200, 200),
        ("sglang", {"model": "scripted", "lora_path": "sql"}, 200, 200),
        ("llamacpp", {"lora": [{"id": 1, "scale": 1}]}, 400, 400),
        ("openai", {"model": "sql"}, 200, 400),
    ],
)
async def test_a_chat_upstream_gets_what_its_kind_takes(model, dialect, adapter, own, callers):
    async with (
        engine(Upstream, model) as worker,
        before(worker, protocol="chat", dialect=dialect) as s,
    ):
        await ask(s, "sql")
        assert adapter.items() <= worker.body.items() and not BOTH.keys() & worker.body.keys()
        status, _, warnings = await ask(s, **BOTH)
        assert status == own and bool(warnings) == (dialect == "openai")
        assert (BOTH.items() <= worker.body.items()) == (own == 200)
        assert (await ask(s, key="search"))[0] == callers


async def test_llamacpp_is_told_the_base_models_scales_so_that_it_drops_an_adapters_cache(model):
    async with engine(Upstream, model) as worker, before(worker, protocol="chat") as s:
        await ask(s)
        assert worker.body["lora"] == [{"id": 0, "scale": 0}, {"id": 1, "scale": 0}]
        await ask(s, lora=(own := [{"id": 0, "scale": 0.5}]))
        assert worker.body["lora"] == own
