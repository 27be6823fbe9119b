import pytest

from tests.api.rig import assistant, kinds, user
from tests.harness import call
from tests.search.rig import assert_grows, head, sent_back, tool, unspaced

pytestmark = pytest.mark.asyncio(loop_scope="package")

CLOCK = tool("clock")
LATER = [tool(name, defer_loading=True) for name in ("get_weather", "bookHotel")]
BM25 = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
REGEX = {"type": "tool_search_tool_regex", "name": "tool_search_tool_regex"}


def result(use, content="Wet."):
    return user([{"type": "tool_result", "tool_use_id": use.id, "content": content}])


def change(kind, **tool):
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}


def names(block):
    return [each.tool_name for each in block.content.tool_references]


async def turn(rig, messages, tools, *replies):
    """One request, whose reply joins `messages`."""
    rig.worker.queue(*replies)
    body = {"model": "m", "max_tokens": 999, "messages": messages, "tools": tools}
    message = await rig.anthropic.beta.messages.create(**body)
    messages.append(assistant(sent_back(message)))
    return message.content[-1]


async def test_the_client_searches_as_claude_code_does(rig):
    search = CLOCK | {"name": "ToolSearch"}
    placeholder = CLOCK | {"name": "DeferredToolPlaceholder", "defer_loading": True}
    messages = [user("Rain?")]
    use = await turn(rig, messages, [search, placeholder, CLOCK], unspaced("ToolSearch", city="a"))
    references = [{"type": "tool_reference", "tool_name": x} for x in ("get_weather", "gone")]
    messages.append(result(use, references))
    tools = [search, LATER[0], placeholder, CLOCK]
    use = await turn(rig, messages, tools, unspaced("get_weather", city="Oslo"))
    messages.append(result(use))
    await turn(rig, messages, tools, "Wet.")
    assert_grows(rig.worker.requests[-3:])
    assert "Placeholder" not in rig.prompt and "get_weather" not in head(rig.prompt)
    assert rig.prompt.count("Forecast") == 1 and '{"name": "gone"}' in rig.prompt


@pytest.mark.parametrize(
    ("search", "arguments"), [(BM25, {"query": "raining"}), (REGEX, {"pattern": "^GET_.*r$"})]
)
async def test_the_proxy_searches(rig, search, arguments):
    tools, messages = [search, *LATER], [user("Rain?")]
    script = unspaced(search["name"], **arguments), unspaced("get_weather", city="Oslo")
    first = await rig.message(*script, messages=messages, tools=tools)
    assert kinds(first.content) == ["server_tool_use", "tool_search_tool_result", "tool_use"]
    use, found, made = first.content
    assert (use.input, found.tool_use_id, names(found)) == (arguments, use.id, ["get_weather"])
    assert first.stop_reason == "tool_use" and "Reserve a room" not in rig.prompt
    await turn(rig, [*messages, assistant(sent_back(first)), result(made)], tools, "Wet.")
    assert_grows(rig.worker.requests[-3:])


async def test_a_search_that_is_chosen_by_name_is_forced_once(rig):
    choice = {"type": "tool", "name": BM25["name"]}
    script = call(BM25["name"], query="rain"), "Wet."
    await rig.message(*script, tools=[BM25, *LATER], tool_choice=choice)
    assert [each.grammar is None for each in rig.worker.requests[-2:]] == [False, True]


async def test_a_bad_pattern_is_the_searchs_error(rig):
    tools, messages = [REGEX, *LATER], [user("Bad")]
    await turn(rig, messages, tools, unspaced(REGEX["name"], pattern="(a"), "Sorry.")
    assert messages[1]["content"][1]["content"]["error_code"] == "invalid_tool_input"
    await turn(rig, [*messages, user("Well")], tools, "Yes.")
    assert_grows(rig.worker.requests[-3:])


async def test_a_toolset_defers_some_of_its_tools(rig):
    toolset = {"type": "mcp_toolset", "mcp_server_name": "harbour"}
    toolset |= {"default_config": {"defer_loading": True}}
    toolset |= {"configs": {"pay": {"defer_loading": False}, "slow_read": {"enabled": False}}}
    tools, messages = [BM25, toolset], [user("Slowly")]
    await turn(rig, messages, tools, unspaced(BM25["name"], query="slow"), "There is one.")
    [found] = messages[1]["content"][1]["content"]["tool_references"]
    assert found["tool_name"] == "slow_write" and '"name": "pay"' in head(rig.prompt)
    await turn(rig, [*messages, user("Good")], tools, "Yes.")
    assert_grows(rig.worker.requests[-3:])


async def test_tools_are_added_and_removed_where_the_block_stands(rig):
    tools, messages = [CLOCK, LATER[0]], [user("Changes")]
    await turn(rig, messages, tools, "Hello.")
    messages += [
        user("Rain?"),
        change("addition", type="tool_reference", name="get_weather"),
        change("addition", type="tool_definition", definition=tool("bookHotel")),
    ]
    use = await turn(rig, messages, tools, call("bookHotel", city="Oslo"))
    places = [rig.prompt.index(text) for text in ("Rain?", "Forecast", "Reserve a room")]
    assert places == sorted(places)
    messages += [result(use), change("removal", type="tool_reference", name="clock")]
    assert (await turn(rig, messages, tools, call("clock", city="Oslo"))).type == "text"
    assert "no longer available: clock" in rig.prompt
    assert_grows(rig.worker.requests[-3:])
    await rig.message(
        call("bookHotel", city="a"),
        messages=messages[:-1],
        tools=tools,
        tool_choice={"type": "any"},
    )
    grammar = rig.worker.requests[-1].grammar.value
    assert "bookHotel" in grammar and "get_weather" in grammar and "clock" not in grammar


async def test_the_model_is_told_how_to_call_a_tool_that_is_its_only_one(rig):
    added = change("addition", type="tool_definition", definition=CLOCK)
    await turn(rig, [user("Hi"), added], [], "Ok.")
    assert "Tell the time" in head(rig.prompt) and "<tools>" in rig.prompt
    added = change("addition", type="tool_reference", name="get_weather")
    choice = {"type": "tool", "name": "get_weather"}
    body = {"messages": [user("Hi"), added], "tools": [CLOCK, *LATER], "tool_choice": choice}
    await rig.message(call("get_weather", city="a"), **body)
    assert "Forecast" in head(rig.prompt) and "<tools>" in rig.prompt
