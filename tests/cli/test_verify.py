"""`proxy verify`, against the real proxy and against a server that answers as it is told."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager
from itertools import count

import pytest
from aiohttp import web

from proxy.cli import main
from proxy.schema.validation import unusable
from proxy.testing import Reply, ScriptedWorker
from tests.harness import ROOT, TIDE, call, command, free_port, model_table, stack

CORK = '{"port": "Cork"}'


@pytest.fixture
def verify(capsys, monkeypatch):
    """The command, in a thread of this process: its exit status, output and errors."""
    monkeypatch.setattr("proxy.telemetry.logs.configure", lambda _: None)  # It is process-wide.

    async def run(*words):
        capsys.readouterr()
        return await asyncio.to_thread(main, ["verify", *map(str, words)]), *capsys.readouterr()

    return run


@pytest.fixture
def requests(tmp_path):
    """Writes a file of requests. Each is named by what its user says, and offers one tool."""

    def write(**lines):
        bodies = (
            {"messages": [{"role": "user", "content": name}], "tools": [TIDE]}
            | fields
            | {"verify": {"name": name} | fields.get("verify", {})}
            for name, fields in lines.items()
        )
        (path := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        return "--requests", path

    return write


def says(content="", *calls, finish="stop", tokens=5):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return content, functions, finish, tokens


def tide(arguments, **end):
    return says("", ("get_tide", arguments), **end)


@asynccontextmanager
async def frontend(answer, key=None):
    """Another server's Chat Completions. `answer` gives `says(...)` or a response for a body."""

    async def models(request):
        if key and request.headers.get("authorization") != f"Bearer {key}":
            return web.Response(status=401)
        return web.json_response({"data": [{"id": "theirs"}]})

    async def chat(request):
        body = await request.json()
        if "absent" in str(body.get("tool_choice")):
            return web.json_response({"error": {"message": "no tools"}}, status=400)
        if isinstance(reply := answer(body), web.Response):
            return reply
        content, functions, finish, tokens = reply
        usage = {"completion_tokens": tokens}
        if not body.get("stream"):
            message = {"content": content, "tool_calls": [{"function": x} for x in functions]}
            choice = {"message": message, "finish_reason": finish}
            return web.json_response({"choices": [choice], "usage": usage})
        deltas = [{"content": letter} for letter in content]
        for index, function in enumerate(functions):
            parts = [{"name": function["name"]}, *({"arguments": x} for x in function["arguments"])]
            deltas += [{"tool_calls": [{"index": index, "function": x}]} for x in parts]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks += [{"choices": [{"finish_reason": finish}]}, {"choices": [], "usage": usage}]
        text = "".join(f"data: {x}\n\n" for x in [*map(json.dumps, chunks), "[DONE]"])
        return web.Response(text=text, content_type="text/event-stream")

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    await (runner := web.AppRunner(app)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def table(text):
    return {title: cells for title, *cells in (re.split(r"   +", x) for x in text.splitlines())}


async def test_the_proxy_a_variant_and_another_server_stand_side_by_side(model, tmp_path, requests):
    async with (
        ScriptedWorker(model, respond=lambda _: call("get_tide", port="Cork")) as worker,
        frontend(lambda _: tide('{"port": 7}')) as url,
    ):
        # A server that could not start shows that none is started.
        mcp = '[mcp.servers.absent]\ncommand = "absent"\nrequired = true\n'
        (tmp_path / "proxy.toml").write_text(model_table(worker, model) + mcp)
        code, out, errors = await command(
            *("verify", *requests(cork={"verify": {"due": 1}})),
            *("--with", "middleware.tool_calls.enabled=false", "--against", url, "name=engine"),
            cwd=tmp_path,
        )
    assert (code, errors) == (0, "")
    rows = table(out)
    assert "proxy, enabled=false   engine" in out and out.endswith("ok    proxy passed\n")
    assert rows["Model"] == ["m", "m", "theirs"]
    assert rows["Calls made when due"] == ["2/2 (100%)", "0/2 (0%)", "2/2 (100%)"]
    assert rows["Calls valid against their schema"] == ["2/2 (100%)", "-", "0/2 (0%)"]
    assert rows["Markup leaked into content"] == ["0/2 (0%)", "2/2 (100%)", "0/2 (0%)"]


async def test_each_fault_is_counted_in_its_own_row(verify, requests):
    named = {"tool_choice": {"type": "function", "function": {"name": "get_wind"}}}
    schema = {"type": "json_schema", "json_schema": {"schema": {"required": ["age"]}}}
    odd = {"type": "function", "function": {"name": "get_tide", "parameters": {"$ref": "#/no"}}}
    twice = says("", ("get_tide", CORK), ("get_tide", CORK))
    cases = {
        "good": ({}, tide(CORK), []),
        "silent": ({}, says("No."), ["due"]),
        "too few": ({"verify": {"due": 3}}, twice, ["due"]),
        "eager": ({"verify": {"due": 0}}, tide(CORK), ["undue"]),
        "unlabelled": ({"verify": {}}, tide(CORK), ["unknown"]),
        "mistyped": ({}, tide('{"port": 7}'), ["calls"]),
        "missing": ({}, tide("{}"), ["calls"]),
        "undeclared": ({}, says("", ("get_moon", "{}")), ["calls"]),
        "broken off": ({}, tide('{"po', finish="length"), ["calls"]),
        "cut": ({}, tide('{"po', finish="tool_calls", tokens=50), ["cut", "cut_calls"]),
        "cut later": (
            {},
            says("", ("get_tide", "{}"), ("get_tide", "{"), finish="length", tokens=50),
            ["calls", "cut", "cut_calls"],
        ),
        "leak": ({}, says(call("get_tide")), ["due", "markup"]),
        "bare": ({}, says('{"name": "get_tide", "arguments": {}}'), ["due", "markup"]),
        "Spell <think>": ({"verify": {"due": 0}}, says("<think>"), []),
        "unforced": ({"tool_choice": "required"}, says("No."), ["choice", "due"]),
        "forbidden": ({"tool_choice": "none"}, tide(CORK), ["choice"]),
        "another": (named, tide(CORK), ["choice"]),
        "surplus": ({"parallel_tool_calls": False}, twice, ["choice"]),
        "answer": ({"response_format": schema, "verify": {}}, says("{}"), ["answers"]),
        "odd schema": ({"tools": [odd]}, tide(CORK), ["unchecked"]),
        "endless": ({}, tide(CORK, finish=None), ["errors"]),
    }
    file = requests(**{name: {"verify": {"due": 1}} | case[0] for name, case in cases.items()})
    async with frontend(lambda body: cases[body["messages"][0]["content"]][1]) as url:
        code, out, errors = await verify("--url", url, *file, "--max-tokens", 50, "--json")
    report = json.loads(out)
    assert (code, report["passed"], report["requests"]) == (1, False, len(cases))
    for streamed in (False, True):
        found = {name: [] for name in cases}
        for miss in report["servers"][0]["misses"]:
            if miss["streamed"] == streamed:
                found[miss["request"]] = sorted([*found[miss["request"]], miss["row"]])
        assert found == {name: case[2] for name, case in cases.items()}
    assert table(errors)["Calls cut by length"] == ["4"]
    assert table(errors)["Calls valid against their schema"] == ["18/28 (64%)"]


async def test_allowances_decide_the_exit_status(verify, requests):
    def answer(body):
        if body["messages"][0]["content"] == "bad":
            return tide("{}")
        return tide(CORK.replace("Cork", "Cobh") if body.get("stream") else CORK)

    async with frontend(answer) as url:
        words = ("--url", url, *requests(bad={}, differs={}))
        code, out, _ = await verify(*words)
        assert code == 1 and "FAIL  calls: 2 of 4 missed" in out and "  bad: " in out
        assert table(out)["Streamed equal to unstreamed"] == ["1/2 (50%)"]
        assert (await verify(*words, "--allow", "calls=50"))[0] == 0
        assert (await verify(*words, "--allow", "calls=50", "equal=49.9%"))[0] == 1


async def test_the_built_in_set_is_served_and_a_model_that_never_calls_fails(model, verify):
    async with stack(model, respond=lambda _: Reply("{}", per_chunk=9)) as proxy:
        off = {"tool_choice": "auto", "response_format": None}
        code, out, _ = await verify("--url", proxy.url, "--extra", json.dumps(off))
    assert code == 1 and "calls were due, and not one whole call came" in out
    assert table(out)["Errors"] == ["0/96 (0%)"]
    for line in (ROOT / "proxy/cli/verify/requests.jsonl").read_text("utf-8").splitlines():
        tools = json.loads(line).get("tools", ())
        assert not any(unusable(each["function"]["parameters"]) for each in tools)


async def test_a_proxy_that_would_run_mcp_tools_is_sent_nothing(model, verify):
    time = {"command": sys.executable, "args": ["-m", "mcp_server_time"], "required": True}
    async with stack(model, mcp={"servers": {"time": time}}) as proxy:
        code, _, errors = await verify("--url", proxy.url)
    assert code == 2 and "adds MCP tools" in errors and not proxy.worker.requests


async def test_a_file_is_sent_as_written_but_for_model_and_stream(verify, tmp_path):
    body = {"model": "k2", "stream": True, "temperature": 0.6, "max_tokens": 9, "user": "ü\u2028"}
    line = json.dumps(
        body | {"messages": [{"role": "_input", "content": "Hi"}]}, ensure_ascii=False
    )
    (path := tmp_path / "saved.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    seen = []
    async with frontend(lambda body: seen.append(body) or says("Hello.")) as url:
        code, out, _ = await verify("--url", f"{url}/v1/", "--requests", path, "--extra", '{"a":1}')
    sent = body | {"model": "theirs", "messages": [{"role": "system", "content": "Hi"}], "a": 1}
    assert seen[1] == sent | {"stream_options": {"include_usage": True}}
    assert seen[0] | {"stream": True} == sent and "stream" not in seen[0]
    assert code == 0 and table(out)["Streamed equal to unstreamed"] == ["-"]  # It is sampled.


async def test_a_servers_errors_show_no_key_and_steer_no_terminal(verify, requests, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "sk-secret\n")
    turn = count()
    page = "sk-secret \x1b[2J is over its quota"

    def answer(_):
        return web.Response(status=429, text=page) if next(turn) else web.Response(text="<html>")

    async with frontend(answer, key="sk-secret") as url:
        code, _, errors = await verify("--url", url)
        assert code == 2 and "key_env" in errors
        code, out, errors = await verify(
            "--url", url, "key_env=THEIR_KEY", *requests(a={}), "--json"
        )
    assert code == 1 and table(errors)["Errors"] == ["2/2 (100%)"]
    assert "HTTP 429: *** \\x1b[2J" in errors and "sk-secret" not in out + errors


async def test_a_bad_command_line_is_one_message(model, verify, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    (config := tmp_path / "proxy.toml").write_text(
        f'[[models]]\nname = "m"\nworkers = ["{url}"]\ntokenizer = "{model}"\n'
    )
    (broken := tmp_path / "broken.jsonl").write_text('{"messages": [{}]}\n{"messages": []}')
    (empty := tmp_path / "empty.jsonl").write_text("\n")
    for words, message in [
        (("--url", url), url),
        (("--url", "http://me:sk-secret@127.0.0.1"), "no credentials"),
        (("--url", url, "key=sk-secret"), "key_env=VARIABLE"),
        (("--url", url, "key_env=sk-secret"), "should name a variable"),
        (("--url", url, "--config", config), "--config does not go with --url"),
        (("--url", url, "--with", "a=1"), "--with does not go with --url"),
        (("--url", url, "--requests", broken), "line 2"),
        (("--url", url, "--requests", empty), "holds no request"),
        (("--url", url, "--extra", "[]"), "JSON object"),
        (("--url", url, "--allow", "cals=5"), "the rows are"),
        (("--url", url, "--concurrency", 0), "above 0"),
        (("-c", config, "--port", 1), "picks its own address"),
        (("-c", config, "--with", "models.tool_format=hermes"), "a string needs quotes"),
        (("-c", config, "--with", "models.tool_fromat='hermes'"), "did you mean tool_format"),
        (("-c", config, "--with", "middleware.tool_calls.enabled=true"), "changes nothing"),
        (("-c", config, "--model", "other"), "should be one of m"),
        (("-c", config), f"worker {url}"),
    ]:
        code, _, errors = await verify(*words)
        assert code == 2 and message in errors and "sk-secret" not in errors, words
