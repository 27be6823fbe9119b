import re
from contextlib import aclosing
from functools import partial

import openai
import pytest

from proxy.app.plugins import Plugins
from proxy.config.load import validate
from proxy.config.parts import Parts
from proxy.core.events import CallEnd, CallStart, Finish, Usage
from proxy.core.items import Call, Result, Text
from proxy.core.request import Request, Tool
from proxy.core.stream import Stream
from proxy.store import open_store
from tests.harness import ASK, TIDE, call, stack, tool
from tests.mcp.servers import key
from tests.middleware.mcp.conversation import answered, in_order, outputs, with_tools


async def test_hidden_rounds_come_back_with_the_clients_result(model, harbour):
    berth = key()
    replies = ["Booking." + call("book", key=berth), "Checking." + call("get_tide", port="Hull")]
    async with with_tools(model, harbour, *replies, respond=lambda _: "Done.") as s:
        first = await s.chat(tools=[TIDE])
        assert first.choices[0].finish_reason == "tool_calls"
        history = ASK + answered(first)
        await s.chat(history, tools=[TIDE])
        later = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks"}]
        await s.chat([{"role": "system", "content": "New."}, *history, *later], tools=[TIDE])
    for request in s.worker.requests[2:]:
        assert in_order(
            request.text, "Booking.", f"receipt {berth}", "Checking.", "Hull", "high at noon"
        )
    assert harbour.count(f"booked {berth}") == 1


@pytest.mark.parametrize("client_first", [True, False])
async def test_a_mixed_turn_loses_nothing(model, harbour, client_first):
    berth = key()
    calls = [call("book", key=berth), call("get_tide", port="Hull")]
    written = "".join(calls[::-1] if client_first else calls)
    async with with_tools(model, harbour, written, "Done.") as s:
        first = await s.streamed(tools=[TIDE])
        assert [each.function.name for each in first.choices[0].message.tool_calls] == ["get_tide"]
        assert outputs(first) == [f"receipt {berth}"]
        await s.chat(ASK + answered(first), tools=[TIDE])
    prompt = s.worker.requests[1].text
    assert in_order(prompt, f'"{berth}"', "Hull", f"receipt {berth}", "high at noon")


@pytest.mark.parametrize("kept", ["function_call", "function_call mcp_call"])
async def test_calls_that_were_shown_appear_once_whether_or_not_the_client_keeps_them(
    model, harbour, kept
):
    berth = key()
    tools = [{"type": "mcp", "server_label": "harbour"}, {"type": "function", **TIDE["function"]}]
    replies = [call("book", key=berth), call("get_tide", port="Hull"), "Done."]
    async with with_tools(model, harbour, *replies) as s:
        create = partial(s.client.responses.create, model="m", tools=tools, store=False)
        output = (await create(input=ASK)).output
        result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "noon"}
        await create(input=[*ASK, *(item for item in output if item.type in kept.split()), result])
    assert in_order(s.worker.requests[2].text, f"receipt {berth}", "Hull", "noon")


async def test_the_clients_tools_are_never_run(model, harbour):
    berth = key()
    async with with_tools(model, harbour, call("book", key=berth) + call("invented")) as s:
        reply = await s.chat(tools=[tool("book", key={"type": "string"})])
    names = [each.function.name for each in reply.choices[0].message.tool_calls]
    assert names == ["book", "invented"] and not harbour.count(f"booked {berth}")


async def test_another_caller_gets_nothing_back(model, harbour):
    replies = [call("echo", text="private"), call("get_tide", port="Hull"), "Done."]
    tables = {"mcp": {"servers": {"h": harbour.table()}}, "server": {"api_keys": ["key", "other"]}}
    async with stack(model, *replies, **tables) as s:
        first = await s.chat(tools=[TIDE])
        s.client = s.client.with_options(api_key="other")
        await s.chat(ASK + answered(first), tools=[TIDE])
    assert "private" in s.worker.requests[1].text and "private" not in s.worker.requests[2].text


@pytest.mark.parametrize("id", ["functions.confirm:1", "a1B2c3D4e", "call_confirm"])
async def test_common_ids_do_not_cross_between_conversations(harbour, tmp_path, id):
    prompts = []

    async def worker(request):
        async def events():
            if not isinstance(last := request.items[-1], Result):
                made = Call("functions.echo:0", "echo", f'{{"text": "for {last.text}"}}')
            else:
                made = Call(id, "confirm", "{}")
            yield [CallStart(made.id, made.name), CallEnd(made), Finish("tool_calls", Usage())]

        prompts.append(str(request.items))
        return Stream(events())

    async def send(*items):
        async with await loop(Request("r", "m", items, tools=(Tool("confirm"),)), worker) as stream:
            assert [batch async for batch in stream]

    model = {"name": "m", "workers": ["grpc://127.0.0.1:1"]}
    values = {"models": [model], "mcp": {"servers": {"harbour": harbour.table()}}}
    settings = validate(values | {"store": {"path": "store.db"}}, tmp_path)
    confirmed = Call(id, "confirm", "{}"), Result(id, "yes")
    async with aclosing(open_store(settings.store)) as store, aclosing(Parts()) as parts:
        loop = Plugins(settings, store, parts).loaded.builtins["mcp"]
        async with loop:
            for name in "ann", "bob":
                await send(Text("user", name))
            for name in "ann", "bob", "eve":
                await send(Text("user", name), *confirmed)
    seen = [set(re.findall(r"for (\w+)", prompt)) for prompt in prompts[-3:]]
    assert seen == [{"ann"}, {"bob"}, set()]


@pytest.mark.parametrize("effects", [True, False])
async def test_a_store_that_is_down_fails_only_what_could_repeat_a_side_effect(
    model, harbour, tmp_path, effects
):
    replies = [call("echo", text="x"), call("get_tide", port="Hull"), "Done."]
    server = {"allow": ["echo", "book"] if effects else ["echo"]}
    down = {"path": str(tmp_path)}
    async with with_tools(model, harbour, *replies, server=server, store=down) as s:
        history = ASK + answered(await s.chat(tools=[TIDE]))
        if effects:
            with pytest.raises(openai.InternalServerError, match="store"):
                await s.chat(history, tools=[TIDE])
        else:
            assert (await s.chat(history, tools=[TIDE])).choices[0].message.content == "Done."
