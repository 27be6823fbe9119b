"""Vercel's AI SDK checks each reply against its own schemas, which are stricter than OpenAI's."""

import json
from pathlib import Path

import pytest

from tests.api.rig import LEDGER, rigged, think
from tests.clients.node import NODE, needs_node
from tests.clients.test_agents import ADD, assert_remembered
from tests.harness import call
from tests.mcp.servers import old

pytestmark = needs_node


@pytest.fixture
async def rig(tmp_path):
    """One server's tools have no descriptions, one server is down, and every wait is a silence."""
    servers = {"ledger": LEDGER, "old": old() | {"deny": ["add"]}, "down": {"command": "./none"}}
    server = {"keep_alive_interval": 0.002}
    async with rigged(tmp_path, mcp={"servers": servers}, server=server) as rig:
        yield rig


@pytest.mark.parametrize("mode", ["generate", "stream"])
@pytest.mark.parametrize("provider", ["default", "chat", "anthropic"])
async def test_a_task_with_tools_on_both_sides(rig, run, provider, mode):
    first = think("First her city.") + call("home", person="Ann")
    rig.worker.queue(ADD, call("jam"), first, "Ann has sleet.")
    printed = await run(
        *(NODE, Path(__file__).with_name("vercel.mjs"), provider, mode),
        **dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], f"{rig.url}/v1"),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "alice"),
    )
    result = json.loads(printed.splitlines()[-1])
    assert result["text"] == "Ann has sleet." and result["calls"][-1] == "home"
    assert_remembered(rig, "sum=42", "the ledger is jammed", "\nTromso\n")
