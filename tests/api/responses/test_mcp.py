import asyncio

import openai
import pytest
import pytest_asyncio

from tests.api.rig import LEDGER, kinds, rigged, shared_loop, user
from tests.harness import call

pytestmark = shared_loop

FREE = {"type": "mcp", "server_label": "ledger", "require_approval": "never"}
GUARDED = FREE | {"require_approval": "always"}
CLOCK = {"type": "function", "name": "clock", "parameters": None, "strict": False}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(
        tmp_path_factory.mktemp("rig"),
        server={"api_keys": ["alice", "bob"]},
        mcp={"servers": {"ledger": LEDGER | {"attach": "on_request"}}},
        hosted_tools={"code_interpreter": {"server": "ledger", "tools": ["add"]}},
    ) as rig:
        yield rig


def answer(response, approve=True, **more):
    request = response.output[-1]
    assert request.type == "mcp_approval_request"
    return {
        "type": "mcp_approval_response",
        "approval_request_id": request.id,
        "approve": approve,
    } | more


async def copies(rig, entry):
    """How often `entry` was recorded before now."""
    response = await rig.create(call("record", entry=entry), "Ok.", input="Hi", tools=[FREE])
    return int(response.output[1].output.removeprefix("copies=")) - 1


async def test_calls_and_failures_are_items_and_replay(rig):
    script = "Adding.\n" + call("add", a=1, b=2) + "\n" + call("jam")
    response = await rig.response(script, "Three.", tools=[FREE])
    assert kinds(response.output) == [
        "mcp_list_tools",
        "message",
        "mcp_call",
        "mcp_call",
        "message",
    ]
    listing, _, added, jammed, _ = response.output
    assert {tool.name for tool in listing.tools} == {"add", "record", "jam"}
    assert (added.status, added.output, added.server_label) == ("completed", "sum=3", "ledger")
    assert jammed.status == "failed" and "jammed" in jammed.error.content
    assert [
        e["type"].removeprefix("response.") for e in rig.events if e.get("output_index") == 2
    ] == [
        *("output_item.added", "mcp_call.in_progress", "mcp_call_arguments.delta"),
        *("mcp_call_arguments.done", "mcp_call.completed", "output_item.done"),
    ]
    await rig.create("Ok.", input=[user("Hi"), *response.output, user("And?")], tools=[FREE])
    assert rig.prompt.count("sum=3") == rig.prompt.count("jammed") == 1


async def test_a_turn_that_mixes_both_kinds_replays_as_one(rig):
    tools, script = [FREE, CLOCK], call("clock") + "\n" + call("add", a=2, b=2)
    first = await rig.response(script, tools=tools)
    (mine,) = (item for item in first.output if item.type == "function_call")
    result = {"type": "function_call_output", "call_id": mine.call_id, "output": "noon"}
    await rig.create("Ok.", input=[result], previous_response_id=first.id, tools=tools)
    assert script in rig.prompt and rig.prompt.count("sum=4") == 1
    assert rig.prompt.index("noon") < rig.prompt.index("sum=4")


async def test_max_tool_calls_still_ends_in_an_answer(rig):
    response = await rig.response(call("add", a=1, b=1), "Two.", tools=[FREE], max_tool_calls=1)
    assert (response.output_text, response.max_tool_calls) == ("Two.", 1)
    assert rig.worker.requests[-1].grammar is not None


@pytest.mark.parametrize("name", [None, "add"])
async def test_tool_choice_names_a_server_or_its_tool(rig, name):
    choice = {"type": "mcp", "server_label": "ledger", "name": name}
    await rig.response(call("add", a=1, b=1), "Two.", tools=[FREE, CLOCK], tool_choice=choice)
    forced = rig.worker.requests[-2].grammar.value
    assert "add" in forced and "clock" not in forced
    assert ("record" in forced) is (name is None)


async def test_a_hosted_tool_has_a_stand_in(rig):
    hosted = {"type": "code_interpreter"}
    tools = [hosted | {"container": {"type": "auto"}}]
    response = await rig.response(call("add", a=1, b=4), "Five.", tools=tools, tool_choice=hosted)
    assert [tool.name for tool in response.output[0].tools] == ["add"]
    assert (response.output[1].output, rig.warnings) == ("sum=5", "")


async def test_an_approval_runs_its_call_once_for_its_caller(rig):
    asked = await rig.response(call("record", entry="once"), tools=[GUARDED])
    history = [user("Hi"), *asked.output, answer(asked)]
    with pytest.raises(openai.BadRequestError):
        bob = rig.openai.with_options(api_key="bob")
        await bob.responses.create(model="m", input=history, tools=[GUARDED])
    body = {"input": [answer(asked)], "previous_response_id": asked.id, "tools": [GUARDED]}
    outcomes = await asyncio.gather(
        rig.stream("Done.", **body), rig.create(**body), return_exceptions=True
    )
    (ran,) = (outcome for outcome in outcomes if not isinstance(outcome, openai.BadRequestError))
    (item,) = (item for item in ran.output if item.type == "mcp_call")
    assert (item.approval_request_id, item.output) == (asked.output[-1].id, "copies=1")
    await rig.create("Ok.", input="Thanks.", previous_response_id=ran.id, tools=[GUARDED])
    assert rig.prompt.count("copies=1") == 1
    assert await copies(rig, "once") == 1


@pytest.mark.parametrize("form", ["edited", "reference"])
async def test_an_approval_is_bound_to_the_call_that_was_shown(rig, form):
    asked = await rig.create(call("record", entry=form), input="Hi", tools=[GUARDED], store=False)
    shown = asked.output[-1].to_dict()
    sent = shown | {"arguments": '{"entry": "forged"}'} if form == "edited" else {"id": shown["id"]}
    await rig.stream("Done.", input=[user("Hi"), sent, answer(asked)], tools=[GUARDED], store=False)
    assert "forged" not in rig.prompt
    assert await copies(rig, form) == 1


async def test_counting_tokens_leaves_an_approval_unused(rig):
    asked = await rig.create(call("record", entry="count"), input="Hi", tools=[GUARDED])
    body = {"input": [answer(asked)], "previous_response_id": asked.id, "tools": [GUARDED]}
    assert (await rig.openai.responses.input_tokens.count(model="m", **body)).input_tokens > 0
    assert await copies(rig, "count") == 0
    assert (await rig.create("Done.", **body)).output_text == "Done."


async def test_a_denied_or_unanswered_call_never_runs(rig):
    asked = await rig.create(call("record", entry="no"), input="Hi", tools=[GUARDED])
    body = {"previous_response_id": asked.id, "tools": [GUARDED]}
    await rig.create("Ok.", input="Never mind.", **body)
    assert "no answer" in rig.warnings
    denied = await rig.stream("Sorry.", input=[answer(asked, False, reason="too risky")], **body)
    assert "too risky" in rig.prompt
    await rig.create("Ok.", input="Why?", **body | {"previous_response_id": denied.id})
    assert "too risky" in rig.prompt
    assert await copies(rig, "no") == 0


@pytest.mark.parametrize("store", [True, False])
async def test_a_client_that_drops_mcp_items_gets_its_rounds_back(rig, store):
    body = {"tools": [{"type": "code_interpreter", "container": "c"}, CLOCK], "store": store}
    first = await rig.stream(
        "One." + call("add", a=3, b=4), "Two." + call("clock"), input="Hi", **body
    )
    assert first.output_text == "One.Two."
    mine = first.output[-1]
    result = {"type": "function_call_output", "call_id": mine.call_id, "output": "noon"}
    for kept in [mine], first.output:
        await rig.create("Ok.", input=[user("Hi"), *kept, result], **body)
        assert rig.prompt.count("sum=7") == 1


async def test_an_unknown_label_lists_the_known(rig):
    with pytest.raises(openai.BadRequestError, match="ledger"):
        await rig.stream(input="Hi", tools=[FREE | {"server_label": "other"}])


async def test_credentials_are_neither_echoed_nor_stored(tmp_path):
    server = {"type": "mcp", "server_label": "far", "server_url": "http://127.0.0.1:{}/hush-url"}
    server |= {"authorization": "hush-token", "headers": {"x-key": "hush-header"}}
    async with await asyncio.start_server(lambda _, w: w.close(), "127.0.0.1", 0) as mute:
        server["server_url"] = server["server_url"].format(mute.sockets[0].getsockname()[1])
        settings = {"store": {"path": str(tmp_path / "store.db")}}
        async with rigged(
            tmp_path, mcp={"allowed_urls": [server["server_url"]]}, **settings
        ) as rig:
            added = {"type": "additional_tools", "role": "developer"}
            added["tools"] = [server | {"server_label": "added"}]
            choice = {"type": "allowed_tools", "mode": "auto", "tools": [server]}
            body = {"input": [added, user("Hi")], "tools": [server], "tool_choice": choice}
            response = await rig.stream("Ok.", **body)
    assert [tool.server_label for tool in response.tools] == ["far", "added"]
    assert "response.mcp_list_tools.failed" in [event["type"] for event in rig.events]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*"))
    assert response.id.encode() in stored
    assert b"hush" not in stored and "hush" not in str(rig.events)


async def test_a_full_store_does_not_invite_a_second_run(tmp_path):
    store = {"path": str(tmp_path / "store.db"), "max_mb": 0.0001}
    async with rigged(tmp_path, store=store, mcp={"servers": {"ledger": LEDGER}}) as rig:
        rig.worker.queue(call("record", entry="x"), "Done.")
        with pytest.raises(openai.InternalServerError, match="store"):
            patient = rig.openai.with_options(max_retries=2)
            await patient.responses.create(model="m", input="Hi", tools=[FREE])
        assert len(rig.worker.requests) == 2
