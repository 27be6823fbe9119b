"""What the three uses share: the operation that a plugin gets too, and the trace."""

import re

from proxy.testing import Reply, ScriptedWorker
from tests.continuing.writer import written
from tests.harness import ROOT, TIDE, call, clients, model_table, server, stack
from tests.telemetry.receiver import attributes, receiving


async def test_the_manuals_plugin_steers_beside_a_budget(model, tmp_path):
    manual = (ROOT / "docs/plugins.md").read_text()
    (tmp_path / "sum_up.py").write_text(re.search(r"(?s)async def sum_up.*?(?=```)", manual)[0])
    plugins = [{"use": f"{tmp_path}/sum_up.py:sum_up", "before": "workers"}]
    replies = "<think>" + "x" * 99, Reply("y" * 999, per_chunk=64), " noon."
    async with stack(model, *replies, plugins=plugins) as proxy:
        reply = await proxy.chat(extra_body={"thinking_token_budget": 9})
    assert reply.choices[0].message.content.endswith("y\n\nIn short, noon.")
    output = written(proxy.worker.requests[-1]).removesuffix("\n\nIn short,")
    assert len(proxy.worker.encode(output)) == 500


async def test_each_use_is_an_event_in_the_trace(model, tmp_path):
    replies = Reply("<think>xx", break_at=2), "x" * 99, call("get_tide"), call("get_tide", port="a")
    async with receiving("grpc") as receiver, ScriptedWorker(model, *replies) as worker:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        config = model_table(worker, model) + "[middleware.tool_calls]\nrepair = true"
        async with server(tmp_path, config=config, env=env) as served:
            async with clients(served.url, worker) as proxy:
                await proxy.streamed(tools=[TIDE], extra_body={"thinking_token_budget": 9})
            await served.stop()
    events = [event for span in receiver.spans() for event in span.events]
    causes = [attributes(event)["cause"] for event in events if event.name == "continued"]
    assert causes == ["worker_lost", "thinking_budget", "repair"]


async def test_a_budget_without_the_reasoning_middleware_is_a_warning(model):
    async with stack(model, "Noon.", middleware={"reasoning": {"enabled": False}}) as proxy:
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        reply = await proxy.http.post(
            "/v1/chat/completions", json=body | {"thinking_token_budget": 9}
        )
    assert "does not enforce the thinking budget" in reply.headers["x-proxy-warning"]
