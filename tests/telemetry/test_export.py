import json
import socket
import sys

import pytest
from openai import BadRequestError

from proxy.testing import ScriptedWorker
from tests.harness import call, clients, model_table, server
from tests.mcp.servers import old
from tests.telemetry.receiver import attributes, receiving

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
SERVER = f"""
[mcp.servers.old]
command = "{sys.executable}"
args = {json.dumps(old()["args"])}
env = {{ PLACE = "Tokyo Bay" }}
required = true
"""
QUESTION = [{"role": "user", "content": "Where in Tokyo am I?"}]
REPLIES = call("env", city="Tokyo"), "You are in Tokyo."


async def ask_the_place(model, folder, config, env=None):
    async with ScriptedWorker(model, *REPLIES) as worker:
        config = model_table(worker, model) + SERVER + config
        async with server(folder, config=config, env=env) as served:
            async with clients(served.url, worker) as proxy:
                await proxy.streamed(QUESTION, extra_headers=TRACED, temperature=0.5)
                with pytest.raises(BadRequestError):
                    await proxy.chat(QUESTION, tool_choice={"function": {"name": "Tokyo"}})
            return worker, await served.stop()


async def test_an_mcp_request_is_one_tree_under_the_caller(model, tmp_path):
    async with receiving("grpc") as receiver:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        worker, log = await ask_the_place(model, tmp_path, "", env)
    spans = [span for span in receiver.spans() if span.trace_id.hex() == TRACE]
    spans.sort(key=lambda span: span.start_time_unix_nano)

    def tree(parent):
        children = [span for span in spans if span.parent_span_id.hex() == parent]
        return [(span.name, tree(span.span_id.hex())) for span in children]

    stages = "tool_choice", "prompt", "constraints", "tool_calls", "reasoning", "workers"
    one_round = "chat m", [(f"stage {name}", []) for name in stages]
    tool = "execute_tool env", [("MCP send tools/call env", [])]
    request = "POST /v1/chat/completions", [("stage mcp", []), one_round, tool, one_round]
    assert tree(CALLER) == [request]

    rounds = [span for span in spans if span.name == "chat m"]
    for span, sent in zip(rounds, worker.requests, strict=True):
        assert sent.headers["traceparent"].startswith(f"00-{TRACE}-{span.span_id.hex()}-")
        found = attributes(span)
        assert found["gen_ai.usage.input_tokens"] == len(sent.ids)
        assert found["gen_ai.usage.cache_read.input_tokens"] == sent.cached_tokens
        assert (found["gen_ai.provider.name"], found["gen_ai.request.temperature"]) == ("vllm", 0.5)

    metrics = receiver.last_metrics()
    [first_token] = metrics["gen_ai.server.time_to_first_token"].histogram.data_points
    assert (first_token.count, sum(first_token.bucket_counts)) == (1, 1)
    assert attributes(first_token) == {"gen_ai.request.model": "m"}
    assert metrics["proxy_mcp_tool_calls"].sum.data_points[0].as_double == 1

    lines = [line for line in log if line["event"] == "request"]
    assert [line["status"] for line in lines] == [200, 400]
    assert (lines[0]["trace_id"], lines[0]["component"]) == (TRACE, "api")
    assert lines[0]["request_id"] == attributes(spans[0])["proxy.request.id"]
    assert "Tokyo" not in str(receiver.traces.exports) + str(receiver.metrics.exports) + str(log)


async def test_content_is_captured_on_request(model, tmp_path):
    async with receiving("http") as receiver:
        config = f"""
            [telemetry]
            endpoint = "{receiver.url}/"
            headers = {{ Authorization = "Bearer s3cret" }}
            capture_content = true
            [logging]
            levels = {{ api = "warning" }}
        """
        _, log = await ask_the_place(model, tmp_path, config)
    spans = {
        span.name: attributes(span) for span in receiver.spans() if span.trace_id.hex() == TRACE
    }
    assert "Tokyo Bay" in spans["execute_tool env"]["gen_ai.tool.call.result"]
    messages = json.loads(spans["chat m"]["gen_ai.input.messages"])
    assert [message["parts"][0]["type"] for message in messages] == [
        "text",
        "tool_call",
        "tool_call_response",
    ]
    [answer] = json.loads(spans["chat m"]["gen_ai.output.messages"])
    assert answer["parts"] == [{"type": "text", "content": "You are in Tokyo."}]
    assert receiver.traces.headers["authorization"] == "Bearer s3cret"
    assert "proxy_stage_duration_seconds" in receiver.last_metrics()
    assert "s3cret" not in str(log)
    components = {line["component"] for line in log}
    assert "app" in components and "api" not in components


async def test_a_collector_that_never_answers_holds_up_nothing(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "1000",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "OTEL_METRICS_EXPORTER": "none",
        }
        async with ScriptedWorker(model, respond=lambda _: "Noon.") as worker:
            async with server(tmp_path, config=model_table(worker, model), env=env) as served:
                async with clients(served.url, worker) as proxy:
                    for _ in range(20):
                        assert (await proxy.chat()).choices[0].message.content == "Noon."
                await served.stop()


async def test_values_meant_for_other_programs_are_warned_of_and_stop_nothing(model, tmp_path):
    async with receiving("http") as receiver, ScriptedWorker(model, "Noon.") as worker:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
            "OTEL_TRACES_EXPORTER": "zipkin, OTLP",
            "OTEL_METRICS_EXPORTER": "prometheus,console",
        }
        async with server(tmp_path, config=model_table(worker, model), env=env) as served:
            async with clients(served.url, worker) as proxy:
                await proxy.chat()
            log = await served.stop()
    assert "chat m" in [span.name for span in receiver.spans()]
    assert not receiver.metrics.exports
    warned = [line.get("exporters") or line["used"] for line in log if line["level"] == "warning"]
    assert warned == [["zipkin"], "http/protobuf", ["console"]]
