import asyncio
import json
import sys

import openai
import pytest

from proxy.config.load import validate
from proxy.core.errors import ConfigError
from proxy.server.guard import Guard
from proxy.testing import Reply, ScriptedWorker
from tests.api.test_passthrough import Pooling, before
from tests.harness import ASK, call, clients, eventually, stack
from tests.redis_server import redis_server, redis_servers  # noqa: F401
from tests.server.reloading import following, mcp_server, models, text_of, until
from tests.store.test_redis_topology import SLOTS, cluster_mode, formed
from tests.telemetry.test_metrics import scrape, value


def noon(_):
    return "Noon."


def caller(name, *keys, **more):
    return {"name": name, "api_keys": list(keys or [name]), **more}


def table(name, *keys, **more):
    pairs = caller(name, *keys, **more).items()
    return "[[callers]]\n" + "".join(f"{key} = {json.dumps(each)}\n" for key, each in pairs)


def using(proxy, key):
    return proxy.client.with_options(api_key=key)


async def chat(proxy, key, text="When?", model="m", **options):
    messages = [{"role": "user", "content": text}]
    return await using(proxy, key).chat.completions.create(
        model=model, messages=messages, **options
    )


async def refused(proxy, key, limit):
    with pytest.raises(openai.RateLimitError, match=limit) as caught:
        await chat(proxy, key)
    assert caught.value.code == "rate_limit_exceeded"
    return int(caught.value.response.headers["retry-after"])


async def test_a_caller_sees_and_uses_only_its_models_and_servers(model, tmp_path):
    async with ScriptedWorker(model, call("clock"), respond=noon) as worker:
        text = (
            '[server]\napi_keys = ["root", "ann"]\n'
            + table("ann", models=["also"], mcp_servers=["clock"])
            + table("bob", models=[])
            + table("eve", mcp_servers=[])
            + models(model, worker, more='aliases = ["also"]')
            + models(model, worker, name="secret")
            + mcp_server("clock")
            + mcp_server("vault")
        )
        async with following(tmp_path, text) as served, clients(served.url, worker) as proxy:
            reply = await using(proxy, "ann").responses.create(input="When?")
            assert [item.type for item in reply.output].count("mcp_call") == 1
            assert not any("vault" in request.text for request in worker.requests)
            await chat(proxy, "eve")
            assert "clock" not in worker.requests[-1].text
            await chat(proxy, "root", model="secret")
            assert "vault" in worker.requests[-1].text

            for key, names in {"ann": ["m", "also"], "bob": []}.items():
                client = using(proxy, key)
                assert [each.id async for each in client.models.list()] == names
                for name in "secret", "absent":
                    listed = f"The models are: {', '.join(names) or 'none'}\\."
                    with pytest.raises(openai.NotFoundError, match=listed):
                        await chat(proxy, key, model=name)
                    with pytest.raises(openai.NotFoundError, match=listed):
                        await client.models.retrieve(name)
            for source in {"server_label": "vault"}, {"server_label": "x", "server_url": proxy.url}:
                with pytest.raises(openai.PermissionDeniedError, match="It may use: clock"):
                    await using(proxy, "ann").responses.create(
                        input="When?", tools=[{"type": "mcp", **source}]
                    )
            for key, status in {"ann": 403, "root": 200, "stranger": 401}.items():
                async with proxy.http.get("/status", headers={"x-api-key": key}) as answer:
                    assert answer.status == status


async def test_limits_outlast_a_reload_and_touch_no_other_caller(model, tmp_path):
    def text(suffix="", requests=2):
        return (
            table("ann", f"ann{suffix}", requests_per_minute=requests)
            + table("bob", f"bob{suffix}", tokens_per_minute=5)
            + table("eve", f"eve{suffix}", concurrent_requests=1)
            + models(model, worker)
        )

    held = Reply("High water", hold_at=4)
    async with (
        ScriptedWorker(model, held, respond=noon) as worker,
        following(tmp_path, text()) as served,
        clients(served.url, worker) as proxy,
    ):
        earlier = await scrape(proxy)
        stream = await chat(proxy, "eve", stream=True)
        usage = (await chat(proxy, "bob")).usage
        await chat(proxy, "ann", n=2)
        await chat(proxy, "ann")
        assert await served.reload(text("-next", requests=3)) is None

        await chat(proxy, "ann-next")
        assert 1 < await refused(proxy, "ann-next", "requests_per_minute = 3") <= 60
        assert 1 < await refused(proxy, "bob-next", "tokens_per_minute = 5") <= 60
        assert await refused(proxy, "eve-next", "concurrent_requests = 1") == 1
        await using(proxy, "ann-next").models.list()
        held.release()
        assert await text_of(stream) == "High water"
        await chat(proxy, "eve-next")
        with pytest.raises(openai.AuthenticationError):
            await chat(proxy, "eve")

        after = await scrape(proxy)
        for name, labels, more in [
            ("proxy_caller_tokens_total", {"kind": "input", "model": "m"}, usage.prompt_tokens),
            ("proxy_caller_tokens_total", {"kind": "output"}, usage.completion_tokens),
            ("proxy_caller_refusals_total", {"limit": "tokens_per_minute"}, 1),
        ]:
            labels["caller"] = "bob"
            assert value(after, name, **labels) - value(earlier, name, **labels) == more
        assert "every API key" in await served.reload(models(model, worker))


async def test_the_engines_other_routes_have_the_same_limits(model):
    callers = [caller("ann", tokens_per_minute=7), caller("bob", models=[])]
    async with Pooling(model) as worker, before(worker, callers=callers) as proxy:
        await using(proxy, "ann").embeddings.create(model="m", input="tide")
        for key, error in ("ann", openai.RateLimitError), ("bob", openai.NotFoundError):
            with pytest.raises(error):
                await using(proxy, key).embeddings.create(model="m", input="tide")
        assert len(worker.posts) == 1


async def test_hanging_up_frees_the_place_and_is_charged(model):
    limits = caller("leaver", tokens_per_minute=5, concurrent_requests=1)
    async with stack(model, Reply("High water", hold_at=4), callers=[limits]) as proxy:
        await (await chat(proxy, "leaver", stream=True)).close()

        async def written():
            page = await scrape(proxy)
            return value(page, "proxy_caller_tokens_total", caller="leaver", kind="output")

        assert 1 <= await eventually(written) <= 4
        await refused(proxy, "leaver", "tokens_per_minute")


async def test_a_round_that_nobody_reads_is_charged_its_true_prompt(model, tmp_path):
    (tmp_path / "late.py").write_text(
        "from proxy import InvalidRequest\n"
        "async def refuse(request, call_next):\n"
        "    async with await call_next(request):\n"
        "        raise InvalidRequest('Not after all.')\n"
    )
    tables = {"callers": [caller("unread")], "plugins": [{"use": f"{tmp_path}/late.py:refuse"}]}
    async with stack(model, "Noon.", **tables) as proxy:
        with pytest.raises(openai.BadRequestError, match="Not after all"):
            await chat(proxy, "unread")
        page = await scrape(proxy)
    charged = value(page, "proxy_caller_tokens_total", caller="unread", kind="input")
    assert charged == len(proxy.worker.requests[0].ids)


@pytest.mark.parametrize("where", ["sqlite", "redis"])
async def test_records_follow_the_name_and_a_key_keeps_its_own(model, tmp_path, where, request):
    redis = request.getfixturevalue("redis_server") if where == "redis" else None
    async with ScriptedWorker(model, call("clock"), respond=noon) as worker:
        rest = models(model, worker) + mcp_server("clock")
        rest += f'[store]\nurl = "{redis.url}"\n' if redis else ""
        async with (
            following(tmp_path, '[server]\napi_keys = ["old"]\n' + rest) as served,
            clients(served.url, worker) as proxy,
        ):
            old, new, bob = (using(proxy, key) for key in ("old", "new", "bob"))
            await old.chat.completions.create(model="m", messages=ASK)
            early = await old.responses.create(input="Is it spring tide?")
            assert await served.reload(table("ann", "old", "new") + table("bob") + rest) is None

            history = [*ASK, {"role": "assistant", "content": "Noon."}, *ASK]
            if redis:
                redis.client.config_resetstat()
            await old.chat.completions.create(model="m", messages=history)
            assert "pid=" in worker.requests[-1].text
            if redis:
                scripts = redis.client.info("commandstats")["cmdstat_evalsha"]
                assert scripts["calls"] - scripts["failed_calls"] == 1  # A new one is loaded first.

            late = await old.responses.create(input="And then?", previous_response_id=early.id)
            await new.responses.create(input="Sure?", previous_response_id=late.id)
            assert "spring tide" in worker.requests[-1].text
            for client, response in (new, early), (bob, early), (bob, late):
                with pytest.raises(openai.NotFoundError):
                    await client.responses.retrieve(response.id)
            for response in early, late:
                await old.responses.delete(response.id)
                with pytest.raises(openai.NotFoundError):
                    await old.responses.retrieve(response.id)


@pytest.mark.parametrize("cluster", [False, True])
async def test_replicas_share_limits_and_count_alone_without_redis(model, redis_servers, cluster):  # noqa: F811
    nodes = [redis_servers(*cluster_mode()) for _ in range(2)] if cluster else [redis_servers()]
    if cluster:
        for index, node in enumerate(nodes):
            node.client.cluster("addslots", *range(index * SLOTS // 2, (index + 1) * SLOTS // 2))
        [bus] = nodes[1].client.config_get("cluster-port").values()
        nodes[0].client.cluster("meet", "127.0.0.1", nodes[1].port, bus)
        await formed(*nodes)
    callers = [
        caller("ann", requests_per_minute=1),
        caller("bob", tokens_per_minute=5),
        caller("eve", concurrent_requests=1),
    ]
    held = Reply("High water", hold_at=4)
    async with (
        stack(model, held, respond=noon, callers=callers, store={"url": nodes[0].url}) as one,
        stack(model, respond=noon, callers=callers, store={"url": nodes[-1].url}) as two,
    ):
        stream = await chat(one, "eve", stream=True)
        await chat(one, "ann")
        await chat(one, "bob")
        assert 1 < await refused(two, "ann", "requests_per_minute") <= 60
        assert 1 < await refused(two, "bob", "tokens_per_minute") <= 60
        await refused(two, "eve", "concurrent_requests")
        held.release()
        await text_of(stream)
        await chat(two, "eve")
        assert all(0 < n.client.ttl(key) <= 60 for n in nodes for key in n.client.keys("*"))

        for node in nodes:
            node.kill()
        for name in "ann", "bob", "eve":
            await chat(two, name)
        await refused(two, "ann", "requests_per_minute")
        await refused(two, "bob", "tokens_per_minute")


async def test_the_place_of_a_replica_that_died_comes_free(model, redis_server):  # noqa: F811
    callers, now = [caller("eve", concurrent_requests=1)], redis_server.client.time()[0]
    async with stack(model, "Noon.", callers=callers, store={"url": redis_server.url}) as proxy:
        redis_server.client.zadd("llm-edge-proxy:callers:eve:running", {"lost": now + 600})
        await refused(proxy, "eve", "concurrent_requests")
        redis_server.client.zadd("llm-edge-proxy:callers:eve:running", {"lost": now})
        await chat(proxy, "eve")


@pytest.mark.parametrize(
    ("priority", "order"), [(0, "a1 b1 a2 b2 a3 b3"), (2, "b1 b2 b3 a1 a2 a3")]
)
async def test_a_burst_neither_fills_the_queue_nor_goes_first(model, tmp_path, priority, order):
    held = Reply("High water", hold_at=4)
    async with ScriptedWorker(model, held, respond=noon) as worker:
        text = table("a") + table("b", priority=priority)
        text += models(model, worker, more="pool = { max_active = 1, max_queued = 6 }")
        async with following(tmp_path, text) as served, clients(served.url, worker) as proxy:
            pool = served.service.current.gateway.models[0].pool
            stream, tasks = await chat(proxy, "a", stream=True), {}
            for name in "a1", "a2", "a3", "a4", "a5", "a6":
                tasks[name] = asyncio.create_task(chat(proxy, "a", f"({name})"))
                await until(lambda: pool.queued == len(tasks))
            tasks.pop("a6").cancel()
            await until(lambda: pool.queued == 5)
            tasks["b1"] = asyncio.create_task(chat(proxy, "b", "(b1)"))
            await until(lambda: pool.queued == 6)
            for name, loser in ("b2", "a5"), ("b3", "a4"):
                tasks[name] = asyncio.create_task(chat(proxy, "b", f"({name})"))
                with pytest.raises(openai.RateLimitError, match="queue is full"):
                    await tasks.pop(loser)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                await chat(proxy, "b")
            held.release()
            await asyncio.gather(text_of(stream), *tasks.values())
    seen = [name for each in worker.requests for name in tasks if f"({name})" in each.text]
    assert seen == order.split()


async def test_the_name_reaches_a_plugin(model, tmp_path):
    (tmp_path / "named.py").write_text(
        "from proxy import InvalidRequest\n"
        "async def tell(request, call_next):\n"
        "    raise InvalidRequest(f'{request.caller.name} as {request.caller.id}')\n"
    )
    plugins = [{"use": f"{tmp_path}/named.py:tell"}]
    async with stack(model, callers=[caller("ann", "one", "two")], plugins=plugins) as proxy:
        for key in "one", "two":
            with pytest.raises(openai.BadRequestError, match="ann as caller:ann"):
                await chat(proxy, key)


async def test_nothing_is_imported_without_callers(model, monkeypatch):
    monkeypatch.delattr("proxy.callers", raising=False)
    for name in "proxy.callers", "limits":
        monkeypatch.setitem(sys.modules, name, None)
    async with stack(model, "Noon.", server={"api_keys": ["key"]}) as proxy:
        assert (await proxy.chat()).choices[0].message.content == "Noon."


@pytest.mark.parametrize(
    ("callers", "message"),
    [
        ([{"name": "ann"}], "give api_keys or api_key_files"),
        ([caller("a b")], "only ASCII letters"),
        ([caller("ann", "1"), caller("ann", "2")], "'ann' is used twice"),
        (
            [caller("ann", "hush"), caller("bob", "hush\n")],
            "^the callers ann and bob have the same",
        ),
        ([caller("ann", models=["qwen"])], "'qwen' is not configured; did you mean qwen3"),
        ([caller("ann", mcp_servers=["off", "of"])], "'of' is not configured; did you mean off"),
        ([caller("ann", request_per_minute=1)], "did you mean requests_per_minute"),
    ],
)
def test_a_fault_is_named(tmp_path, callers, message):
    values = {
        "models": [{"name": "qwen3", "workers": ["http://127.0.0.1:1"]}],
        "mcp": {"servers": {"off": {"enabled": False}}},
    }
    with pytest.raises(ConfigError, match=message):
        settings = validate(values | {"callers": callers}, tmp_path)
        Guard(settings.server, settings.callers)
