"""An operator's week, on two replicas that share Redis and one configuration file."""

import asyncio
import json
from contextlib import AsyncExitStack

import openai
import pytest

from proxy.testing import Reply, ScriptedWorker
from tests.harness import ASK, call, clients, server
from tests.redis_server import redis_server, redis_servers  # noqa: F401
from tests.server.reloading import mcp_server, models, save, text_of, until

USE_THE_TOOL = [{"role": "user", "content": "Use the tool."}]


def respond(request):
    if "Use the tool." not in request.text:
        return Reply("Noon.", pace=0.1)
    return "It ran." if "pid=" in request.text else call("clock")


async def test_keys_workers_servers_and_limits_change_under_open_streams(
    model,
    tmp_path,
    redis_server,  # noqa: F811
):
    def configuration(keys, workers, servers=""):
        return f"""
            server.watch_interval = 0.1
            store.url = "{redis_server.url}"
            {models(model, *workers)}
            {servers}
            [[callers]]
            name = "search"
            api_keys = {json.dumps(keys)}
            [[callers]]
            name = "steady"
            api_keys = ["steady"]
            [[callers]]
            name = "batch"
            api_keys = ["batch"]
            concurrent_requests = 2
        """

    async def change(*settings):
        def reloads():
            return [each.log.read_text().count('"reloaded"') for each in replicas]

        wanted = [count + 1 for count in reloads()]
        save(tmp_path / "proxy.toml", configuration(*settings))
        await until(lambda: reloads() == wanted)

    def ask(proxy, key, messages=ASK, **options):
        client = proxy.client.with_options(api_key=key)
        return client.chat.completions.create(model="m", messages=messages, **options)

    async def keep_streaming(proxy):
        while not done.is_set():
            assert await text_of(await ask(proxy, "steady", stream=True)) == "Noon."

    held, done = [Reply("High water", hold_at=4) for _ in range(4)], asyncio.Event()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        first = await enter(ScriptedWorker(model, *held, respond=respond))
        second = await enter(ScriptedWorker(model, respond=respond))
        save(tmp_path / "proxy.toml", configuration(["old"], [first]))
        replicas = [await enter(server(tmp_path, "-c", tmp_path / "proxy.toml")) for _ in "ab"]
        both = a, b = [await enter(clients(each.url, first)) for each in replicas]
        streams = [await ask(each, key, stream=True) for each in both for key in ("old", "batch")]

        async with asyncio.TaskGroup() as load:
            for each in both:
                load.create_task(keep_streaming(each))

            stored = await a.client.with_options(api_key="old").responses.create(
                model="m", input="?"
            )
            await change(["old", "new"], [first])
            for each in both:
                await ask(each, "old"), await ask(each, "new")
            await change(["new"], [first])
            for each in both:
                with pytest.raises(openai.AuthenticationError):
                    await ask(each, "old")
            found = await b.client.with_options(api_key="new").responses.retrieve(stored.id)
            assert found.output_text == "Noon."

            await change(["new"], [first, second])
            for each in replicas:
                await until(lambda each=each: second.url in each.log.read_text())
            for each in both:  # The first worker has the open streams, so the second is less busy.
                await ask(each, "new", [{"role": "user", "content": "Anyone else?"}])

            await change(["new"], [first, second], mcp_server("clock", "required = true"))
            for each in both:
                assert (await ask(each, "new", USE_THE_TOOL)).choices[
                    0
                ].message.content == "It ran."

            # Each replica has one of this caller's two streams, which began four reloads ago.
            for each in both:
                with pytest.raises(openai.RateLimitError, match="concurrent_requests") as refusal:
                    await ask(each, "batch")
                assert refusal.value.response.headers["retry-after"] == "1"

            for reply in held:
                reply.release()
            assert [await text_of(stream) for stream in streams] == ["High water"] * 4
            await ask(a, "batch")
            done.set()
        logs = [await each.stop() for each in replicas]

    for log in logs:
        lines = [line for line in log if line["event"] == "request"]
        failed = [(line.get("caller"), line["status"]) for line in lines if line["status"] != 200]
        assert failed == [(None, 401), ("batch", 429)]
        assert {line["worker"] for line in lines if "worker" in line} == {first.url, second.url}
        assert any(line.get("caller") == "steady" for line in lines)
