"""No token is computed twice while a real agent searches for tools and is asked a second thing.

The model writes its calls in a spacing that no template has, and thinks before each one.
"""

import json

import pytest

from tests.api.rig import LEDGER, rigged, think
from tests.clients.test_agents import CODEX
from tests.mcp.servers import old
from tests.model.models import SHARED, needs_public
from tests.search.rig import assert_grows, head, unspaced

OWN_SERVER = {key: old()[key] for key in ("command", "args")}
"""The agent starts this MCP server itself. The proxy's own, the ledger, is deferred too."""


@pytest.fixture(params=[None, pytest.param("qwen3", marks=needs_public)])
async def rig(tmp_path, request):
    model = {"context_length": 150_000, "aliases": ["gpt-5.5"], "keep_thoughts": True}
    if request.param:
        model["chat_template"] = str(SHARED / f"{request.param}.jinja")
    servers = {"ledger": LEDGER | {"defer": True}}
    async with rigged(tmp_path, model=model, mcp={"servers": servers}) as rig:
        yield rig


def queue(rig, *steps):
    rig.worker.queue(*(think(f"Step {index}.") + step for index, step in enumerate(steps)))


def assert_nothing_was_computed_twice(rig, rounds):
    assert len(rig.worker.requests) == rounds
    assert_grows(rig.worker.requests)
    assert rig.prompt.count("Step 0.") == 2 and "copies=1" in rig.prompt
    assert '"name": "record"' not in head(rig.prompt)


async def test_claude_code(rig, claude_code, project):
    reads = []
    for index in range(6):
        (page := project / f"{index}.txt").write_text(f"PAGE {index}\n")
        reads.append(unspaced("Read", file_path=page))
    servers = json.dumps({"mcpServers": {"old": OWN_SERVER}})
    options = "--mcp-config", servers, "--allowedTools", "mcp__old"
    search = unspaced("ToolSearch", query="select:mcp__old__add")
    queue(rig, *reads[:2], search, unspaced("mcp__old__add"), reads[2] + "\n" + reads[3], "Read.")
    assert await claude_code("Read the pages.", *options) == "Read."
    ours = unspaced("tool_search", query="write entry"), unspaced("record", entry="x")
    again = unspaced("ToolSearch", query="select:mcp__old__pid"), unspaced("mcp__old__pid")
    queue(rig, reads[4], *ours, *again, reads[5], "Noted.")
    assert await claude_code("Now note it.", "--continue", *options) == "Noted."
    assert_nothing_was_computed_twice(rig, 13)
    assert all(f"PAGE {index}" in rig.prompt for index in range(6))
    assert 'Tool available: {"name": "mcp__old__add"' in rig.prompt
    assert "<tool_response>\n0\n" in rig.prompt and "mcp__old__add" not in head(rig.prompt)
    assert "DeferredToolPlaceholder" not in rig.prompt


async def test_codex(rig, run, newest_codex, tmp_path):
    server = "".join(f"{key} = {json.dumps(value)}\n" for key, value in OWN_SERVER.items())
    config = CODEX.format(model="gpt-5.5", url=rig.url) + f"[mcp_servers.old]\n{server}"
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(
        f'{config}required = true\ndefault_tools_approval_mode = "approve"\n'
    )
    codex = newest_codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"
    reads = [unspaced("exec_command", cmd=f"echo page {index} | tr a-z A-Z") for index in range(6)]
    search = unspaced("tool_search", query="pid")
    queue(rig, *reads[:2], search, unspaced("pid"), reads[2] + "\n" + reads[3], "Read.")
    assert await run(*codex, "Read the pages.", PROXY_KEY="alice") == "Read."
    ours = unspaced("server_tool_search", query="write entry"), unspaced("record", entry="x")
    again = unspaced("tool_search", query="env"), unspaced("env")
    queue(rig, reads[4], *ours, *again, reads[5], "Noted.")
    assert await run(*codex, "resume", "--last", "Now note it.", PROXY_KEY="alice") == "Noted."
    assert_nothing_was_computed_twice(rig, 13)
    assert all(f"PAGE {index}" in rig.prompt for index in range(6))
    assert 'Tool available: {"name": "pid"' in rig.prompt and "unsupported call" not in rig.prompt
    assert '"name": "pid"' not in head(rig.prompt)


async def test_the_agents_sdk_has_the_proxy_search(rig, python_agent):
    home = unspaced("tool_search", query="lives"), unspaced("home", person="Ann")
    weather = unspaced("tool_search", query="weather"), unspaced("weather", city="Tromso")
    queue(rig, *home, *weather, "Ann has sleet.")
    assert await python_agent("agents-searching") == "Ann has sleet."
    assert_grows(rig.worker.requests)
    assert "\nsleet\n" in rig.prompt and "The weather in a city" not in head(rig.prompt)
