import sys
from pathlib import Path

import openai
import pytest

from proxy.app.gateway import Gateway
from proxy.config.load import validate
from proxy.core.errors import ConfigError
from proxy.server.sockets import bind, listen
from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.harness import clients, eventually, model_table, server, stack
from tests.redis_server import redis_server, redis_servers  # noqa: F401


async def status(proxy, path):
    async with proxy.http.get(path) as reply:
        return reply.status


async def answers(proxy, path, expected):
    async def check():
        return await status(proxy, path) == expected

    await eventually(check)


async def text_of(chunks):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


async def test_it_starts_before_its_workers_and_takes_their_tokenizer(model):
    async with ScriptedWorker(model, "Noon.") as worker:
        await worker.stop()
        settings = {"models": [{"name": "m", "workers": [worker.url]}]}
        async with running_proxy(settings, wait=False) as url, clients(url, worker) as proxy:
            assert (await status(proxy, "/health"), await status(proxy, "/ready")) == (200, 503)
            with pytest.raises(openai.InternalServerError) as early:
                await proxy.chat(stream=True)
            assert (early.value.status_code, early.value.code) == (503, "model_not_ready")
            await worker.start()
            await answers(proxy, "/ready", 200)
            assert (await proxy.chat()).choices[0].message.content == "Noon."


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the second bind fails")
def test_the_later_of_two_starts_on_one_port_is_told():
    values = {"server": {"port": 0}, "models": [{"name": "m", "workers": ["grpc://127.0.0.1:1"]}]}
    settings = validate(values, Path())
    with bind(settings) as first, bind(settings, first.getsockname()[1]) as second:
        listen(first)
        with pytest.raises(ConfigError, match="Address already in use"):
            listen(second)


async def test_tools_on_an_open_address_need_keys(model):
    """The check comes before any socket is opened."""

    def gateway(**keys):
        values = {
            "server": {"host": "0.0.0.0", **keys},
            "models": [{"name": "m", "workers": ["grpc://127.0.0.1:1"]}],
            "mcp": {"servers": {"time": {"command": "mcp-server-time"}}},
        }
        return Gateway(validate(values, model))

    with pytest.raises(ConfigError, match=r"set server\.api_keys"):
        gateway()
    assert gateway(api_keys=["key"]).names() == gateway(allow_unauthenticated=True).names() == ["m"]


@pytest.mark.parametrize("flags", [(), ("--fast",)])
async def test_sigterm_lets_streams_finish_until_the_deadline(model, tmp_path, flags):
    quick, stuck = Reply("High water", hold_at=4), Reply("High water", hold_at=4)
    async with ScriptedWorker(model, quick, stuck) as worker:
        config = "[server]\nshutdown_timeout = 4\n" + model_table(worker, model)
        async with (
            server(tmp_path, *flags, config=config) as served,
            clients(served.url, worker) as proxy,
        ):
            finishing, cut = await proxy.chat(stream=True), await proxy.chat(stream=True)
            served.process.terminate()
            await answers(proxy, "/ready", 503)
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                await proxy.chat()
            quick.release()
            assert await text_of(finishing) == "High water"
            with pytest.raises(openai.APIError, match="shutting down"):
                await text_of(cut)
            assert await served.process.wait() == 0
            assert ('"level":"info"' in served.log.read_text()) == (not flags)


async def test_replicas_on_one_redis_continue_each_other(model, redis_server):  # noqa: F811
    store = {"url": redis_server.url}
    async with stack(model, "Noon.", "Yes.", store=store) as one:
        async with stack(model, "Midnight.", store=store) as other:
            previous = None
            for replica, question in (one, "High?"), (other, "Next?"), (one, "Sure?"):
                reply = await replica.client.responses.create(
                    model="m", input=question, previous_response_id=previous
                )
                previous = reply.id
            prompt = one.worker.requests[1].text
    places = [prompt.index(text) for text in ("High?", "Noon.", "Next?", "Midnight.", "Sure?")]
    assert places == sorted(places)
