import asyncio

import openai
import pytest

from tests.harness import call, stack
from tests.mcp.servers import key
from tests.middleware.mcp.conversation import in_order, outputs, with_tools

HARBOUR = {"type": "mcp", "server_label": "harbour"}
ASKING = {"ask": ["book"]}


async def respond(s, items, tools=(HARBOUR,), **options):
    return await s.client.responses.create(model="m", input=items, tools=tools, **options)


def answer(response, approve=True, **fields):
    [asked] = [item for item in response.output if item.type == "mcp_approval_request"]
    reply = {"type": "mcp_approval_response", "approval_request_id": asked.id, "approve": approve}
    return [reply | fields]


async def test_an_approved_call_runs_once_however_often_it_is_approved(model, harbour):
    berth = key()
    written = call("book", key=berth) + call("echo", text="meanwhile")
    async with with_tools(model, harbour, written, *["Booked."] * 4, server=ASKING) as s:
        first = await respond(s, "Book it.", tool_choice="required")
        assert not harbour.count(f"booked {berth}") and len(s.worker.requests) == 1
        again = {"previous_response_id": first.id, "tool_choice": "required"}
        tries = (respond(s, answer(first), **again) for _ in range(4))
        replies = await asyncio.gather(*tries)
    assert [each.output_text for each in replies] == ["Booked."] * 4
    assert harbour.count(f"booked {berth}") == 1
    assert all(f"receipt {berth}" in each.text for each in s.worker.requests[1:])
    assert in_order(s.worker.requests[1].text, "\nmeanwhile", f"receipt {berth}")
    assert s.worker.requests[1].grammar is None


async def test_a_declined_call_is_told_to_the_model(model, harbour):
    berth = key()
    async with with_tools(model, harbour, call("book", key=berth), "Very well.") as s:
        tools = [HARBOUR | {"require_approval": "always"}]
        first = await respond(s, "Book it.", tools)
        declined = answer(first, False, reason="too dear")
        await respond(s, declined, tools, previous_response_id=first.id)
    assert "declined this call: too dear" in s.worker.requests[1].text
    assert not harbour.count(f"booked {berth}")


async def test_an_approval_is_bound_to_its_call_its_caller_and_its_server(model, harbour):
    berth, forged = key(), key()
    servers = {"harbour": harbour.table(attach="on_request", **ASKING)}
    tables = {"mcp": {"servers": servers}, "server": {"api_keys": ["key", "other"]}}
    async with stack(model, call("book", key=berth), "Booked.", **tables) as s:
        first = await respond(s, "Book it.", store=False)
        asked = first.output[-1].to_dict() | {"arguments": f'{{"key": "{forged}"}}'}
        history = [{"role": "user", "content": "Book it."}, asked, *answer(first)]
        with pytest.raises(openai.BadRequestError, match="not on offer"):
            await respond(s, history, [])
        with pytest.raises(openai.BadRequestError, match="unknown, expired or already"):
            await s.client.with_options(api_key="other").responses.create(
                model="m", input=history, tools=[HARBOUR]
            )
        await respond(s, history)
    assert (harbour.count(f"booked {berth}"), harbour.count(f"booked {forged}")) == (1, 0)


async def test_chat_cannot_ask_so_it_neither_offers_nor_runs_such_tools(model, harbour):
    berth = key()
    async with with_tools(model, harbour, call("book", key=berth), "No.", server=ASKING) as s:
        [told] = outputs(await s.chat())
    assert '"book"' not in s.worker.requests[0].text and "No tool named book" in told
    assert not harbour.count(f"booked {berth}")
