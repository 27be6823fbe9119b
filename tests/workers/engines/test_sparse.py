"""Workers that serve only some of their engine's routes, as other versions and gateways do."""

import pytest
from aiohttp import web

from proxy.testing import ScriptedWorker
from tests.workers.engines import grpc_servers, http_servers
from tests.workers.engines.jobs import job, run


def without(server, absent):
    class Sparse(server):
        def handlers(self):
            methods = super().handlers().items()
            return {name: each for name, each in methods if name.split("/")[1] not in absent}

        @web.middleware
        async def errors(self, http, handler):
            if http.path in absent:
                raise web.HTTPNotFound
            return await super().errors(http, handler)

    return Sparse


async def assert_serves(adapter, protocol):
    await adapter.check()
    assert (await adapter.describe()).protocol == protocol
    output = await run(adapter, job())
    assert (output.ids[:2], output.finish) == (list(b"ok"), "stop")


@pytest.mark.parametrize(
    ("server", "protocol", "absent"),
    [
        (ScriptedWorker, "vllm", {"GetServerInfo", "HealthCheck"}),
        (ScriptedWorker, "vllm", {"GetServerInfo", "GetModelInfo"}),
        (grpc_servers.VllmNative, "vllm-native", {"GetServerInfo", "Check"}),
        (grpc_servers.SglangGrpc, "sglang", {"Check", "GetServerInfo"}),
        (grpc_servers.SglangNative, "sglang-native", {"GetServerInfo", "ListModels"}),
        (grpc_servers.SglangNative, "sglang-native", {"HealthCheck"}),
        (grpc_servers.Trtllm, "trtllm", {"HealthCheck"}),
        (http_servers.VllmHttp, "vllm", {"/health"}),
        (http_servers.SglangHttp, "sglang", {"/ready", "/server_info"}),
        (http_servers.SglangHttp, "sglang", {"/ready", "/v1/models"}),
        (http_servers.LlamaCpp, "llamacpp", {"/props"}),
        (http_servers.LlamaCpp, "llamacpp", {"/v1/models", "/health"}),
    ],
)
@pytest.mark.parametrize("reach", ["grpcio"], indirect=True)
async def test_a_route_about_the_worker_may_be_absent(folder, reach, server, protocol, absent):
    async with without(server, absent)(folder, "ok", "ok") as worker:
        await assert_serves(await reach(worker.url), protocol)
        await assert_serves(await reach(worker.url, protocol=protocol), protocol)


@pytest.mark.parametrize("reach", ["grpcio"], indirect=True)
class TestOverHttp:
    async def test_a_named_protocol_needs_no_list_of_models(self, folder, reach):
        async with without(http_servers.VllmHttp, {"/v1/models"})(folder, "ok") as worker:
            adapter = await reach(worker.url, protocol="vllm", served_name="scripted")
            await assert_serves(adapter, "vllm")

    @pytest.mark.parametrize(
        ("server", "card", "tokenizer", "protocol"),
        [
            (http_servers.LlamaCpp, {}, None, "llamacpp"),
            (http_servers.SglangHttp, {}, None, "sglang"),
            (http_servers.VllmHttp, {}, None, "chat"),
            (http_servers.VllmHttp, {}, "org/model", "vllm"),
            (http_servers.VllmHttp, {"owned_by": "us", "max_model_len": 9}, "org/model", "vllm"),
            (http_servers.VllmHttp, {"owned_by": "library"}, "org/model", "chat"),
        ],
    )
    async def test_a_list_that_no_engine_signed(
        self, folder, reach, server, card, tokenizer, protocol
    ):
        class Unsigned(server):
            async def models(self, _):
                return web.json_response({"data": [{"id": "scripted", **card}]})

        async with Unsigned(folder) as worker:
            adapter = await reach(worker.url, tokenizer=tokenizer)
            assert (await adapter.describe()).protocol == protocol

    @pytest.mark.parametrize(("limit", "finish"), [(9, "stop"), (1, "length")])
    async def test_llamacpp_need_not_say_why_it_stopped(self, folder, reach, limit, finish):
        class Older(http_servers.LlamaCpp):
            async def events(self, *arguments):
                async for event in super().events(*arguments):
                    yield {name: value for name, value in event.items() if name != "stop_type"}

        async with Older(folder, "ok") as worker:
            assert (await run(await reach(worker.url), job(max_tokens=limit))).finish == finish

    async def test_usage_may_come_with_the_last_token(self, folder, reach):
        class Joined(http_servers.VllmHttp):
            async def events(self, *_):
                choice = {"token_ids": [1], "finish_reason": "stop"}
                usage = {"prompt_tokens_details": {"cached_tokens": 4}}
                yield {"choices": [choice], "usage": usage}

        async with Joined(folder, "ok") as worker:
            assert (await run(await reach(worker.url), job())).cached == 4
