import sys
from pathlib import Path

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site

from proxy.testing import ScriptedWorker
from tests.harness import call, clients, free_port, model_table, server
from tests.telemetry.receiver import receiving
from tests.telemetry.test_export import TRACE, TRACED

PRIVATE = "hush-hush"


async def test_no_secret_and_no_text_of_a_user_is_logged_or_exported(model, tmp_path):
    async def elsewhere(_):
        return web.Response(status=307, headers={"location": f"{dead}/mcp?token={PRIVATE}"})

    dead = f"http://127.0.0.1:{free_port()}"
    moved = web.Application()
    moved.router.add_route("*", "/mcp", elsewhere)
    replies = call("tell", text=PRIVATE), PRIVATE, PRIVATE, PRIVATE
    async with (
        receiving("http") as receiver,
        ScriptedWorker(model, *replies) as worker,
        Site(moved) as site,
    ):
        config = f"""
            {model_table(worker, model)}
            connection.api_key = "{PRIVATE}-worker"
            [server]
            api_keys = ["{PRIVATE}-key"]
            [logging]
            level = "debug"
            [store]
            url = "{dead.replace("http://", f"redis://:{PRIVATE}@")}"
            [mcp.servers.tattler]
            command = "{sys.executable}"
            args = ["-S", "{Path(__file__).with_name("tattler.py")}"]
            env.TOKEN = "{PRIVATE}"
            legacy = true
            required = true
            [mcp.servers.moved]
            url = "{site.make_url("/mcp")}?token={PRIVATE}"
            headers.authorization = "Bearer {PRIVATE}"
        """
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"key={PRIVATE},authorization: {PRIVATE}",
        }
        async with (
            server(tmp_path, config=config, env=env) as served,
            clients(served.url, worker) as proxy,
        ):
            question = [{"role": "user", "content": PRIVATE}]
            proxy.client.api_key = f"{PRIVATE}-wrong"
            with pytest.raises(openai.AuthenticationError) as refused:
                await proxy.chat(question)
            proxy.client.api_key = f"{PRIVATE}-key"
            await proxy.chat(question, extra_headers=TRACED | {"baggage": "who=me"})
            with pytest.raises(openai.InternalServerError, match="breaks its constraint"):
                await proxy.chat(question, response_format={"type": "json_object"})
            with pytest.raises(openai.InternalServerError, match="The store") as unstored:
                await proxy.client.responses.retrieve("resp_" + "0" * 32)
            async with proxy.http.get("/metrics") as reply:
                page = await reply.text()
            log = await served.stop()

    spans = receiver.spans()
    [sent] = [span for span in spans if span.name.startswith("MCP send")]
    assert (sent.name, sent.status.code) == ("MCP send tools/call tell", 2)
    seen_by_server = worker.requests[1].text
    assert f"00-{TRACE}-{sent.span_id.hex()}-" in seen_by_server and "who=me" not in seen_by_server
    assert receiver.traces.headers["key"] == PRIVATE
    assert {"mcp", "opentelemetry", "store"} <= {line["component"] for line in log}
    exported = receiver.traces.exports, receiver.metrics.exports
    for place in *log, *exported, page, refused.value, unstored.value:
        assert PRIVATE not in str(place)
