"""Each way to continue, inside the MCP loop and on every API."""

import pytest_asyncio

from proxy.testing import Reply
from tests.api.rig import LEDGER, kinds, rigged, shared_loop, think
from tests.continuing.test_budget import CLOSING, ENDLESS, SETTINGS, budget
from tests.continuing.writer import UNCOMPILED
from tests.harness import ASK, call

pytestmark = shared_loop


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    tables = {
        "mcp": {"servers": {"ledger": LEDGER | {"attach": "always"}}},
        "middleware": UNCOMPILED | {"tool_calls": {"repair": True}},
    }
    async with rigged(tmp_path_factory.mktemp("rig"), model=SETTINGS, **tables) as rig:
        yield rig


async def test_mcp_rounds_go_on_in_every_api_and_the_prompt_only_grows(rig):
    adding = think("Hm.") + call("add", a=1, b=2)
    replies = Reply(adding, break_at='"ad'), adding.partition('"ad')[2]
    replies += Reply("Three.", break_at=2), "ree."
    assert (await rig.response(*replies)).output_text == "Three."
    message = await rig.message(*replies)
    assert (kinds(message.content), message.content[1].text) == (["thinking", "text"], "Three.")
    rig.worker.queue(*replies)
    reply = await rig.openai.chat.completions.create(model="m", messages=ASK)
    assert reply.choices[0].message.content == "Three."
    prompts = [each.text for each in rig.worker.requests[-4:]]
    assert all(map(str.startswith, prompts[1:], prompts))
    assert "sum=3" in prompts[-1]


async def test_each_mcp_round_of_each_api_is_held(rig):
    replies = ENDLESS, call("add", a=1, b=2), ENDLESS, "Three."
    response = await rig.response(*replies, **budget(10))
    thoughts = [x.content[0].text for x in response.output if x.type == "reasoning"]
    assert (thoughts, response.output_text) == (["x" * 8 + CLOSING] * 2, "Three.")
    assert not rig.warnings
    message = await rig.message(*replies, thinking={"type": "enabled", "budget_tokens": 10})
    assert "".join(x.thinking for x in message.content[:-1]).count("x") == 16
    assert (message.content[-1].text, rig.warnings) == ("Three.", "")
    rig.worker.queue(*replies)
    await rig.openai.chat.completions.create(model="m", messages=ASK, **budget(10))
    prompts = [each.text for each in rig.worker.requests[-4:]]
    assert all(map(str.startswith, prompts[1:], prompts))


async def test_an_mcp_tool_gets_only_the_repaired_call_in_each_api(rig):
    replies = call("add", a="one", b=2), call("add", a=1, b=2), "Three."
    assert (await rig.response(*replies)).output_text == "Three."
    assert (await rig.message(*replies)).content[0].text == "Three."
    _, repaired, answered = rig.worker.requests[-3:]
    assert answered.text.startswith(repaired.text + replies[1])
    assert "sum=3" in answered.text
