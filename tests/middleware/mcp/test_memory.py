"""A reply that ends in a plain answer has its MCP rounds restored too."""

import asyncio
import json
import shutil
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest

from proxy import (
    Call,
    CallEnd,
    CallStart,
    Finish,
    Request,
    Result,
    Text,
    TextDelta,
    Thought,
    ThoughtDelta,
    Tool,
    Usage,
)
from proxy.app.plugins import Plugins
from proxy.config.load import validate
from proxy.config.parts import Parts
from proxy.core.items import Media
from proxy.core.request import Caller
from proxy.core.stream import replay, usage_of
from proxy.store import open_store
from tests.api.rig import assistant, rigged, think, user
from tests.harness import ASK, TIDE, call
from tests.mcp.servers import key
from tests.middleware.mcp.conversation import in_order, with_tools
from tests.redis_server import redis_server, redis_servers  # noqa: F401
from tests.store.conftest import place  # noqa: F401

RELEASED = Path(__file__).with_name("released")
"""Both kinds of store as commit 64d74bc wrote them, and the replies that its client got."""

BOOK, NEXT = Text("user", "Book it."), Text("user", "What came back?")
ECHO, ECHOED = Call("call_1", "echo", '{"text":  "berth 7"}'), Result("call_1", "berth 7")
ROUNDS = Thought("First echo."), Text("assistant", "Booking."), ECHO, ECHOED
DONE = Thought("It worked."), Text("assistant", "Done:\n  berth")
COPY = Text("assistant", "Booking.\n\nDone:\n  berth")


@asynccontextmanager
async def bare_loop(harbour, store):
    """The MCP loop alone. `send` plays the model's turns, and returns the items of the first."""
    servers = {"harbour": harbour.table(forward_headers=["X-User"])}
    models = [{"name": "m", "workers": ["grpc://127.0.0.1:1"]}]
    settings = validate({"models": models, "mcp": {"servers": servers}, "store": store}, RELEASED)

    async def send(items, *turns, **fields):
        turns, seen = [*turns, ()], []

        async def model(request):
            seen.append(request.items)
            events = []
            for item in turns.pop(0):
                if type(item) is Call:
                    events += CallStart(item.id, item.name), CallEnd(item)
                else:
                    events.append((TextDelta if type(item) is Text else ThoughtDelta)(item.text))
            return replay([*events, Finish("stop", Usage())])

        await usage_of(await loop(Request("r", "m", tuple(items), **fields), model))
        return seen[0]

    async with aclosing(open_store(settings.store)) as opened, aclosing(Parts()) as parts:
        loop = Plugins(settings, opened, parts).loaded.builtins["mcp"]
        async with loop:
            yield send


@pytest.fixture
async def send(harbour, tmp_path):
    async with bare_loop(harbour, {"path": str(tmp_path / "store.db")}) as send:
        yield send


async def test_every_api_remembers_on_another_replica(harbour, tmp_path):
    tables = {"mcp": {"servers": {"h": harbour.table()}}, "store": {"path": str(tmp_path / "db")}}

    async def chat(rig, history):
        reply = await rig.openai.chat.completions.create(model="m", messages=history)
        return [assistant(reply.choices[0].message.content)]

    async def messages(rig, history):
        reply = await rig.anthropic.messages.create(model="m", max_tokens=999, messages=history)
        return [assistant(reply.content)]

    async def responses(rig, history):
        reply = await rig.openai.responses.create(model="m", input=history, store=False)
        return [item for item in reply.output if not item.type.startswith("mcp_")]

    async def responses_whole(rig, history):
        return (await rig.openai.responses.create(model="m", input=history, store=False)).output

    async with rigged(tmp_path / "a", **tables) as one, rigged(tmp_path / "b", **tables) as other:
        for ask in chat, messages, responses, responses_whole:
            history, berths = [], [key(), key()]
            for rig, berth in zip((one, other), berths, strict=True):
                rig.worker.queue(think("Hm.") + "Booking." + call("book", key=berth), "Done.")
                history.append(user(f"Book one on {ask.__name__}."))
                history += await ask(rig, history)
            one.worker.queue("Two receipts.")
            await ask(one, [*history, user("What came back?")])
            parts = [form % berth for berth in berths for form in ('"%s"', "receipt %s")]
            assert in_order(one.prompt, *parts), ask
            assert one.prompt.count("Booking.") == one.prompt.count("Done.") == 2


async def test_the_next_prompt_extends_the_tokens_of_the_restored_rounds(model, harbour):
    respaced = '<tool_call>\n{"name":"echo",  "arguments":{"text":"berth 7"}}\n</tool_call>'
    replies = think("Hm.") + "Looking." + respaced, think("So.") + "Done.", "Berth 7."
    async with with_tools(model, harbour, *replies, model_settings={"keep_thoughts": True}) as s:
        first = (await s.chat()).choices[0].message.content
        await s.chat([*ASK, assistant(first), user("What came back?")])
    _, answered, following = s.worker.requests
    seen = answered.ids + answered.output
    assert following.ids[: len(seen)] == seen


async def test_the_exact_items_come_back_however_the_client_keeps_the_reply(send):
    await send([BOOK], ROUNDS[:-1], DONE)
    for copy in (
        [COPY],
        [Text("assistant", " Booking.Done:\n  berth\n")],
        [Thought("First echo.It worked."), COPY],
        [ROUNDS[1], *DONE],
    ):
        assert await send([BOOK, *copy, NEXT]) == (BOOK, *ROUNDS, *DONE, NEXT)


async def test_an_edit_or_another_conversation_gets_no_rounds(send):
    before = [Text("system", "Serve Ann."), Text("user", "Hi"), Text("assistant", "Hull?"), BOOK]
    ann = Caller("app", {"x-user": "ann"})
    await send(before, ROUNDS[:-1], DONE, caller=ann)
    history = (*before, COPY, NEXT)
    assert ECHOED in await send(history, caller=ann)
    for at, item in (
        (0, Text("system", "Serve Bob.")),
        (1, Text("user", "Hello")),
        (1, Text("user", "Hi", (Media(0, {"type": "image_url"}),))),
        (2, Text("assistant", "Leith?")),
        (3, Text("user", "Cancel it.")),
        (4, Text("assistant", "Booking.\n\nFailed.")),
        (4, Text("assistant", "Booking.")),
    ):
        edited = (*history[:at], item, *history[at + 1 :])
        assert await send(edited, caller=ann) == edited
    for caller in Caller("other", ann.headers), Caller("app", {"x-user": "bob"}), Caller("app"):
        assert await send(history, caller=caller) == history


async def test_a_reply_that_is_still_known_keeps_its_calls_and_the_clients_edit(send):
    await send([BOOK], ROUNDS[:-1], DONE)
    for copy in [Thought("Mine."), COPY], [Text("assistant", "Booking.\n\nDone: berth")]:
        assert await send([BOOK, *copy, NEXT]) == (BOOK, ECHO, ECHOED, *copy, NEXT)
    own = Call(f"call_{key()}{key()}", "confirm", "{}")
    await send([BOOK], ROUNDS[:-1], [own], tools=(Tool("confirm"),))
    rest = Text("assistant", "Edited."), own, Result(own.id, "yes")
    assert await send([BOOK, *rest]) == (BOOK, ECHO, ECHOED, *rest)


async def test_a_reply_that_is_continued_keeps_its_rounds(send):
    await send([BOOK], ROUNDS[:-1], DONE)
    seen = await send([BOOK, COPY], [Text("assistant", " 7.")], prefill=True)
    assert seen == (BOOK, *ROUNDS, *DONE)
    whole = await send([BOOK, Text("assistant", COPY.text + " 7."), NEXT])
    assert whole == (BOOK, *ROUNDS, DONE[0], Text("assistant", "Done:\n  berth 7."), NEXT)
    spaced = BOOK, Text("assistant", COPY.text + "\n")
    assert await send(spaced, prefill=True) == spaced


async def test_a_call_that_waited_for_approval_comes_back_once(model, harbour):
    berth = key()
    replies = call("echo", text="free"), "May I?" + call("book", key=berth), "Done.", "Yes."
    tools = [{"type": "mcp", "server_label": "harbour", "require_approval": "never"}]
    async with with_tools(model, harbour, *replies, server={"ask": ["book"]}) as s:

        async def ask(history):
            reply = await s.client.responses.create(model="m", input=history, tools=tools)
            return history + [item for item in reply.output if item.type != "mcp_call"]

        history = await ask([user(key())])
        answer = {"type": "mcp_approval_response", "approval_request_id": history[-1].id}
        await ask([*await ask([*history, answer | {"approve": True}]), user("Sure?")])
    prompt = s.worker.requests[-1].text
    assert in_order(prompt, '"free"', "May I?", f'"{berth}"', f"receipt {berth}", "Done.")


async def test_300_long_histories_at_once_take_one_read_each(harbour, place, request):  # noqa: F811
    history = [Text(role, f"Turn {n}.") for n in range(150) for role in ("user", "assistant")]
    async with bare_loop(harbour, place) as send:
        await send([BOOK], ROUNDS[:-1], DONE)
        redis = request.getfixturevalue("redis_server").client if "url" in place else None
        await send([BOOK, COPY, NEXT])
        if redis:
            redis.config_resetstat()
        await send([BOOK, NEXT])
        seen = await asyncio.gather(*(send([BOOK, COPY, *history, NEXT]) for _ in range(300)))
    assert all(items[:7] == (BOOK, *ROUNDS, *DONE) for items in seen)
    assert not redis or redis.info("commandstats")["cmdstat_evalsha"]["calls"] == 300


async def test_a_history_without_calls_goes_on_without_the_store(model, harbour, tmp_path):
    replies = call("book", key=key()), "Done.", "Yes."
    async with with_tools(model, harbour, *replies, store={"path": str(tmp_path)}) as s:
        create = s.client.chat.completions.with_raw_response.create
        first = await create(model="m", messages=ASK)
        second = await create(model="m", messages=[*ASK, assistant("Done."), user("Sure?")])
    assert "may run its MCP calls again" in first.headers["x-proxy-warning"]
    assert "the store is unavailable" in second.headers["x-proxy-warning"]


async def test_rounds_that_the_first_release_stored_open_whole(model, harbour, place, request):  # noqa: F811
    replies = json.loads((RELEASED / "replies.json").read_bytes())
    if "url" in place:
        for command in json.loads((RELEASED / "redis.json").read_bytes()):
            request.getfixturevalue("redis_server").client.execute_command(*command)
    else:
        shutil.copy(RELEASED / "store.sqlite", place["path"])
    reply = replies["redis" if "url" in place else "sqlite"]
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "at noon"}
    async with with_tools(model, harbour, "Done.", store=place) as s:
        await s.chat([*ASK, reply, result], tools=[TIDE])
    rounds = "First the berth.", "Booking.", '"Tromsø"', "receipt Tromsø", "Checking.", "Hull"
    assert in_order(s.worker.requests[0].text, *rounds, "the berth is taken", "at noon")

    asked, tide = Text("user", ASK[0]["content"]), Call("functions.get_tide:1", "get_tide", "{}")
    async with bare_loop(harbour, place) as send:
        assert await send([asked, tide]) == (
            asked,
            Call("functions.echo:0", "echo", '{"text": "long"}'),
            Result("functions.echo:0", "lo\n[Result cut: the first 2 of 4 characters.]"),
            tide,
        )
