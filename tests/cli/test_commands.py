import asyncio
import json
import socket
import sys
from importlib.metadata import version

import pytest

from proxy.cli.explain import explain
from proxy.config.load import validate
from proxy.testing import ScriptedWorker
from tests.harness import (
    ASK,
    ROOT,
    TIDE,
    call,
    clients,
    command,
    free_port,
    model_table,
    server,
    tool,
)
from tests.mcp.servers import old

OLD = f'[mcp.servers.old]\ncommand = "{sys.executable}"\nargs = {json.dumps(old()["args"])}\n'


async def test_version_help_and_formats():
    assert await command("--version") == (0, f"proxy {version('llm-edge-proxy')}\n", "")
    code, out, _ = await command("--help")
    assert code == 0 and all(word in out for word in ("--worker", "check", "explain", "demo"))
    code, out, _ = await command("formats")
    assert code == 0 and "qwen3_coder" in out and "deepseek_r1" in out


async def test_a_bad_start_is_one_message(model, tmp_path):
    table = '[[models]]\nname = "m"\nworkers = ["grpc://127.0.0.1:1"]\n'
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for text, message in [
            (None, "cannot read"),
            (f'[server]\nhost = "{"é" * 70}"\n' + table, "cannot listen on"),
            (f"[server]\nport = {taken.getsockname()[1]}\n" + table, "Address already in use"),
            (f'[server]\nport = 0\nworkers = 2\n{table}tool_format = "qwem"', "qwem"),
            (f'[server]\nport = 0\n{table}tokenizer = "{tmp_path}"', "tokenizer"),
        ]:
            if text:
                (tmp_path / "proxy.toml").write_text(text)
            code, out, errors = await command("--config", tmp_path / "proxy.toml")
            assert (code, out) == (2, "")
            assert errors.startswith("proxy: ") and errors.count("\n") == 1 and message in errors


async def test_a_bad_otel_variable_is_one_message():
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_BSP_MAX_QUEUE_SIZE": "-1"}
    code, _, errors = await command("--worker", "grpc://127.0.0.1:1", "--port", 0, env=env)
    assert code == 2 and errors.count("\n") == 1 and "OTEL_BSP_MAX_QUEUE_SIZE" in errors


async def test_a_worker_alone_is_enough(model, tmp_path):
    async with (
        ScriptedWorker(model, call("get_tide", port="Cork")) as worker,
        server(tmp_path, "--worker", worker.url) as served,
        clients(served.url, worker) as proxy,
    ):
        assert [card.id async for card in proxy.client.models.list()] == ["scripted", "default"]
        create = proxy.client.chat.completions.create
        reply = await create(model="scripted", messages=ASK, tools=[TIDE])
    assert reply.choices[0].message.tool_calls[0].function.name == "get_tide"


async def test_starting_a_child_leaves_the_connection_to_a_worker_whole(model, tmp_path):
    """A fork must not disturb grpcio, which the command tunes."""
    async with (
        ScriptedWorker(model, *[call("die"), "It died."] * 2) as worker,
        server(tmp_path, config=f"{model_table(worker, model)}{OLD}required = true") as served,
        clients(served.url, worker) as proxy,
    ):
        for _ in range(2):
            reply = await proxy.client.chat.completions.create(model="m", messages=ASK)
            assert reply.choices[0].message.content == "It died."
        lines = await served.stop()
    calls = [line["outcome"] for line in lines if line["event"] == "mcp tool call"]
    assert calls == ["connection_lost"] * 2


async def test_check_reports_what_works_and_how_to_mend_the_rest(model, tmp_path):
    async with ScriptedWorker(model, "~", "~") as worker:
        good = model_table(worker, model) + OLD
        (tmp_path / "proxy.toml").write_text(good)
        code, out, _ = await command("check", cwd=tmp_path)
        assert code == 0 and "FAIL" not in out
        assert "tool_format qwen, reasoning_format qwen3" in out and "add, die, env" in out

        dead = f'[[models]]\nname = "down"\nworkers = ["grpc://127.0.0.1:{free_port()}"]\n'
        broken = '[mcp.servers.gone]\ncommand = "no-such-command"\n'
        (tmp_path / "proxy.toml").write_text(model_table(worker, model) + dead + broken)
        code, out, _ = await command("check", cwd=tmp_path)
    failed = [line.split()[1] for line in out.splitlines() if line.startswith("FAIL")]
    assert (code, failed) == (1, ["worker", "MCP"])
    assert "Start it" in out and "no-such-command" in out


async def test_explain_shows_what_a_worker_would_get(model, tmp_path):
    request = {"model": "m", "messages": ASK, "tools": [TIDE], "tool_choice": "auto"}
    request["response_format"] = {"type": "json_object"}
    (tmp_path / "request.json").write_text("\ufeff" + json.dumps(request))
    (tmp_path / "output.txt").write_text("<think>Hm…</think>" + call("get_tide", port=[4]))
    async with ScriptedWorker(model, "{}") as worker:
        config = model_table(worker, model)
        async with server(tmp_path, config=config) as served, clients(served.url, worker) as proxy:
            await proxy.chat(**{k: v for k, v in request.items() if k != "model"})
    arguments = "explain", "request.json", "--output", "output.txt"
    code, out, _ = await command(*arguments, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    [sent] = worker.requests
    assert code == 0
    assert f"--- prompt: {len(sent.ids)} tokens ---\n{sent.text}\n" in out
    assert json.dumps(json.loads(sent.grammar.value), indent=2) in out
    assert "--- reasoning ---\nHm\\u2026\n" in out
    assert "--- call: get_tide (invalid: " in out and '{"port": [4]}' in out


async def explained(model, folder, capsys, request, output):
    (folder / "request.json").write_text(json.dumps({"model": "m"} | request))
    (folder / "output.txt").write_text(output)
    entry = {"name": "m", "workers": ["grpc://127.0.0.1:1"], "tokenizer": str(model)}
    values = {"models": [entry], "middleware": {"constraints": {"compile_seconds": 0}}}
    await explain(validate(values, folder), folder / "request.json", None, folder / "output.txt")
    return capsys.readouterr().out


USED = {"type": "tool_use", "id": "a", "name": "get_tide", "input": {}}
ANSWERED = {"type": "tool_result", "tool_use_id": "a", "content": "high water"}
HISTORY = [*ASK, {"role": "assistant", "content": [USED]}, {"role": "user", "content": [ANSWERED]}]


@pytest.mark.parametrize(
    "body",
    [
        {"messages": ASK, "tools": [tool("input_schema")]},
        {"prompt": "When is high water?"},
        {"input": "When is high water?"},
        {"messages": ASK, "system": "Be brief.", "max_tokens": 9},
        {"messages": HISTORY, "max_tokens": 9},
    ],
)
async def test_explain_tells_the_api_from_the_fields(model, tmp_path, capsys, body):
    out = await explained(model, tmp_path, capsys, body, "Noon.<|im_end|>\n")
    assert "When is high water?" in out and "--- content ---\nNoon.\n" in out


async def test_explain_shows_output_that_breaks_its_constraint(model, tmp_path, capsys):
    request = {"messages": ASK, "tools": [TIDE], "tool_choice": "required"}
    out = await explained(model, tmp_path, capsys, request, "<think>Hm.</think>Noon.")
    assert "--- reasoning ---\nHm.\n" in out and "--- error ---\n502: " in out


async def test_the_example_agent_on_the_example_configuration(model, tmp_path):
    calls = call("get_current_time", timezone="Asia/Tokyo"), call("to_fahrenheit", celsius=21)
    async with ScriptedWorker(model, *calls, "It is 69.8 F.") as worker:
        arguments = "--config", ROOT / "examples/proxy.toml"
        env = {"WORKER": worker.url, "PROXY_MCP__SERVERS__TIME__REQUIRED": "true"}
        async with server(tmp_path, *arguments, env=env) as served:
            agent = await asyncio.create_subprocess_exec(
                *(sys.executable, ROOT / "examples/agent.py"),
                env={"OPENAI_BASE_URL": f"{served.url}/v1"},
                stdout=asyncio.subprocess.PIPE,
            )
            out, _ = await agent.communicate()
    assert out.decode().splitlines() == [
        'the proxy ran get_current_time({"timezone": "Asia/Tokyo"})',
        'we run to_fahrenheit({"celsius": 21})',
        "It is 69.8 F.",
    ]
    assert "+09:00" in worker.requests[2].text and "69.8" in worker.requests[2].text
