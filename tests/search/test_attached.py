"""A server with `defer = true`, and clients that know nothing of it."""

import pytest
import pytest_asyncio

from tests.api.rig import assistant, kinds, rigged, shared_loop, user
from tests.backends import test_chat_apis as over_chat
from tests.backends.test_chat import upstream as upstream
from tests.harness import call
from tests.search.rig import assert_grows, function, head, sent_back, tool, unspaced

SCRIPT = unspaced("tool_search", query="echoes"), unspaced("echo", text="ahoy"), "Done."
BM25 = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}


def deferring(harbour, **keys):
    return {"servers": {"harbour": harbour.table(defer=True, **keys)}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory, harbour):
    servers = deferring(harbour, description="Berths and boats.", deny=["pay"])
    async with rigged(tmp_path_factory.mktemp("rig"), mcp=servers) as rig:
        yield rig


async def chat(rig, history, *replies):
    rig.worker.queue(*replies)
    completion = await rig.openai.chat.completions.create(model="m", messages=history)
    return [assistant(completion.choices[0].message.content)]


async def responses(rig, history, *replies):
    return sent_back(await rig.create(*replies, input=history))


async def responses_without_mcp_items(rig, history, *replies):
    return [x for x in await responses(rig, history, *replies) if x["type"] == "message"]


async def messages(rig, history, *replies, tools=()):
    rig.worker.queue(*replies)
    body = {"model": "m", "max_tokens": 999, "messages": history, "tools": tools}
    return [assistant(sent_back(await rig.anthropic.messages.create(**body)))]


@shared_loop
@pytest.mark.parametrize("ask", [chat, responses, responses_without_mcp_items, messages])
async def test_a_tool_is_found_once_and_stays(rig, ask):
    history = [user(ask.__name__)]
    history += [*await ask(rig, history, *SCRIPT), user("Again")]
    await ask(rig, history, unspaced("echo", text="avast"), "Done again.")
    assert "harbour: Berths and boats." in head(rig.prompt) and "echo" not in head(rig.prompt)
    assert rig.prompt.count('Tool available: {"name": "echo"') == 1
    assert "\nahoy\n" in rig.prompt and "\navast\n" in rig.prompt and "book" not in rig.prompt
    assert_grows(rig.worker.requests[-5:])


@shared_loop
async def test_a_tool_that_was_not_read_is_not_run(rig, harbour):
    await chat(rig, [user("Guess")], *[call("book", key="guess")] * 2, "Done.")
    assert harbour.count("booked guess") == 1
    assert 'if it fits.\nTool available: {"name": "book"' in rig.prompt


@shared_loop
async def test_a_denied_tool_is_not_found(rig):
    await chat(rig, [user("Pay")], call("tool_search", query="pay"), "No.")
    assert "No tool matches" in rig.prompt


@shared_loop
async def test_the_clients_own_search_keeps_its_name(rig):
    own = {"type": "tool_search", "execution": "client"}
    script = call("server_tool_search", query="echo"), call("tool_search", query="git")
    response = await rig.response(*script, tools=[own, function("clock")])
    assert kinds(response.output) == ["mcp_call", "tool_search_call"]


@shared_loop
async def test_shown_searches_and_hidden_calls_are_each_restored_once(rig):
    tools, history = [BM25, tool("get_weather", defer_loading=True)], [user("Both")]
    search = unspaced(BM25["name"], query="echo rain")
    history += await messages(rig, history, search, *SCRIPT[1:], tools=tools)
    assert [block["type"] for block in history[1]["content"]][1:] == [
        "tool_search_tool_result",
        "text",
    ]
    history.append(user("More"))
    history += await messages(
        rig, history, unspaced(BM25["name"], query="chart"), "So.", tools=tools
    )
    await messages(rig, [*history, user("Last")], "Bye.", tools=tools)
    assert_grows(rig.worker.requests[-6:])
    assert [rig.prompt.count(x) for x in ("Forecast", "\nahoy\n", '"name": "chart"')] == [1, 1, 1]


async def test_a_chat_upstream_is_sent_the_found_tools(upstream, harbour):
    upstream.replies += [
        over_chat.calling("tool_search", '{"query": "echo"}'),
        over_chat.calling("echo", '{"text": "ahoy"}'),
        over_chat.saying("Done."),
    ]
    async with over_chat.rigged(upstream, mcp=deferring(harbour)) as rig:
        await rig.openai.chat.completions.create(model="m", messages=[user("Hi")])
    sent = [[each["function"] for each in body["tools"]] for body in upstream.bodies]
    assert [{x["name"] for x in tools} for tools in sent[:2]] == [
        {"tool_search"},
        {"tool_search", "echo"},
    ]
    assert "harbour: tools such as book, " in sent[0][0]["description"]
    assert "deferred" not in str(upstream.bodies)
    assert upstream.bodies[2]["messages"][-1]["content"] == "ahoy"


async def test_without_the_loop_deferred_tools_are_offered_at_once(tmp_path):
    async with rigged(tmp_path, middleware={"mcp": {"enabled": False}}) as rig:
        tools = [{"type": "tool_search"}, function("clock", defer_loading=True)]
        await rig.create("Ok.", input="Hi", tools=tools)
        assert "Tell the time" in head(rig.prompt) and "middleware.mcp" in rig.warnings
