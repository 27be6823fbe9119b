import openai
import pytest

from tests.api.rig import CITY, assistant, kinds, user
from tests.harness import call
from tests.search.rig import assert_grows, function, head, sent_back, unspaced

pytestmark = pytest.mark.asyncio(loop_scope="package")

CLOCK, WEATHER = function("clock"), function("get_weather")
LATER = [function(name, defer_loading=True) for name in ("get_weather", "bookHotel")]
SKY = {"type": "namespace", "name": "sky", "description": "All above.", "tools": LATER[:1]}
SEARCH = {"type": "tool_search"}
OWN_SEARCH = SEARCH | {"execution": "client", "description": "Look it up.", "parameters": CITY}
HARBOUR = {"type": "mcp", "server_label": "harbour"}


def result(item):
    return {"type": "function_call_output", "call_id": item.call_id, "output": "Wet."}


def found(item, *tools):
    fields = {"call_id": item.call_id, "execution": "client", "tools": list(tools)}
    return {"type": "tool_search_output"} | fields


def update(**fields):
    return {"type": "configuration_update"} | fields


async def test_the_client_searches(rig):
    tools, items = [CLOCK, OWN_SEARCH], [user("Rain?")]
    first = await rig.response(unspaced("tool_search", city="rain"), input=items, tools=tools)
    [search] = first.output
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"city": "rain"} and "Look it up." in head(rig.prompt)
    items += [*sent_back(first), found(search, SKY)]
    second = await rig.create(unspaced("get_weather", city="Oslo"), input=items, tools=tools)
    assert (second.output[0].namespace, second.output[0].name) == ("sky", "get_weather")
    assert "get_weather" not in head(rig.prompt)
    assert rig.prompt.count("All above.\\nForecast of rain") == 1
    await rig.create(
        "Wet.", input=[result(second.output[0])], previous_response_id=second.id, tools=tools
    )
    assert_grows(rig.worker.requests[-3:])


async def test_a_found_tool_does_not_rename_an_earlier_one(rig):
    tools = [WEATHER, OWN_SEARCH]
    first = await rig.create(call("tool_search", city="rain"), input="Sun?", tools=tools)
    second = await rig.create(
        call("sky__get_weather", city="a") + call("get_weather", city="b"),
        input=[found(first.output[0], SKY)],
        previous_response_id=first.id,
        tools=tools,
    )
    assert [item.namespace for item in second.output] == ["sky", None]
    assert_grows(rig.worker.requests[-2:])


async def test_a_cut_search_holds_what_the_model_wrote(rig):
    script = call("tool_search", city="x" * 99)
    cut = await rig.response(script, tools=[OWN_SEARCH], max_output_tokens=60)
    assert cut.output[0].status == "incomplete" and cut.output[0].arguments.startswith('{"city')


@pytest.mark.parametrize("stored", [False, True])
async def test_the_proxy_searches(rig, stored):
    tools, items = [SEARCH, SKY, LATER[1]], [user(f"Rain? {stored}")]
    script = unspaced("tool_search", query="will it rain"), unspaced("get_weather", city="Oslo")
    first = await rig.response(*script, input=items, tools=tools)
    assert kinds(first.output) == ["tool_search_call", "tool_search_output", "function_call"]
    search, output, made = first.output
    assert (search.execution, search.arguments) == ("server", {"query": "will it rain"})
    assert output.call_id == search.call_id and sent_back(first)[1]["tools"] == [SKY]
    assert made.namespace == "sky"
    assert "sky: All above." in head(rig.prompt) and "Forecast" not in head(rig.prompt)
    assert "Reserve a room" not in rig.prompt
    history = {"previous_response_id": first.id} if stored else {}
    items = [] if stored else items + sent_back(first)
    await rig.create("Wet.", input=[*items, result(made)], tools=tools, **history)
    assert_grows(rig.worker.requests[-3:])


async def test_a_found_function_without_a_namespace_is_its_own(rig):
    tools = [SEARCH, *LATER]
    script = unspaced("tool_search", query="room"), unspaced("bookHotel", city="Oslo")
    first = await rig.create(*script, input="A bed", tools=tools)
    made = first.output[-1]
    assert made.namespace == made.name == "bookHotel"
    await rig.create("Ok.", input=[result(made)], previous_response_id=first.id, tools=tools)
    assert_grows(rig.worker.requests[-3:])


async def test_the_vendors_own_searches_have_no_ids(rig):
    both = {"call_id": None, "execution": "server"}
    search = {"type": "tool_search_call", "arguments": {"query": "rain"}} | both
    output = {"type": "tool_search_output", "tools": LATER[:1]} | both
    await rig.create("Ok.", input=[user("Hi"), search, output], tools=[SEARCH, *LATER])
    assert '<tool_response>\nTool available: {"name": "get_weather"' in rig.prompt


async def test_a_search_may_find_nothing_or_be_malformed(rig):
    script = call("tool_search", query='zebra" OR *'), call("tool_search", words=1), "No."
    response = await rig.response(*script, tools=[SEARCH, *LATER])
    outputs = [(item.status, item.tools) for item in response.output[1:4:2]]
    assert outputs == [("completed", []), ("incomplete", [])]
    assert "No tool matches" in rig.prompt and "query" in rig.prompt.rpartition("Error")[2]


async def test_a_required_call_is_still_due_after_a_search_and_only_found_tools_can_be_it(rig):
    script = call("tool_search", query="rain"), call("get_weather", city="Oslo")
    await rig.create(*script, input="Hi", tools=[SEARCH, *LATER], tool_choice="required")
    before, after = (each.grammar.value for each in rig.worker.requests[-2:])
    assert "get_weather" not in before and "get_weather" in after and "bookHotel" not in after


@pytest.mark.parametrize("search", [SEARCH, OWN_SEARCH])
async def test_a_chosen_tool_needs_no_search(rig, search):
    choice = {"type": "function", "name": "bookHotel"}
    script = call("bookHotel", city="Oslo")
    response = await rig.create(script, input="Hi", tools=[search, *LATER], tool_choice=choice)
    assert kinds(response.output) == ["function_call"] and "Reserve a room" in head(rig.prompt)


async def test_a_search_keeps_to_the_allowed_tools(rig):
    allowed = [SEARCH, {"type": "function", "name": "bookHotel"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    script = call("tool_search", query="rain room"), "Ok."
    response = await rig.create(*script, input="Hi", tools=[SEARCH, *LATER], tool_choice=choice)
    assert [tool.name for tool in response.output[1].tools] == ["bookHotel"]


async def test_without_a_search_deferred_tools_are_offered_at_once(rig):
    await rig.create("Ok.", input="Hi", tools=[CLOCK, *LATER])
    assert "Reserve a room" in head(rig.prompt)


async def test_a_found_mcp_tool_still_needs_approval(rig, harbour):
    server = HARBOUR | {"defer_loading": True, "require_approval": "always"}
    tools = [SEARCH, server | {"server_description": "Berths."}]
    script = unspaced("tool_search", query="book"), unspaced("book", key="found")
    first = await rig.create(*script, input="A berth", tools=tools)
    assert kinds(first.output) == ["tool_search_call", "tool_search_output", "mcp_approval_request"]
    assert sent_back(first)[1]["tools"] == [HARBOUR | {"allowed_tools": ["book"]}]
    assert "harbour: Berths." in head(rig.prompt) and harbour.count("booked found") == 0
    answer = {"type": "mcp_approval_response", "approval_request_id": first.output[2].id}
    body = {"input": [answer | {"approve": True}], "previous_response_id": first.id}
    await rig.create("Booked.", tools=tools, **body)
    assert harbour.count("booked found") == 1
    assert_grows(rig.worker.requests[-3:])


async def test_tools_are_added_and_removed_where_the_item_stands(rig):
    async def turn(reply, *items):
        history.extend(items)
        response = await rig.create(reply, input=history, tools=[CLOCK])
        history.extend(sent_back(response))
        return response.output[0]

    history = []
    await turn("Hello.", user("Changes"))
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    made = await turn(call("get_weather", city="a"), added, user("Rain?"))
    assert rig.prompt.index("Hello.") < rig.prompt.index("Forecast") < rig.prompt.index("Rain?")
    clock = {"type": "function", "name": "clock"}
    change = {"remove": [clock], "add": [{"definition": SKY}]}
    refused = await turn(call("clock", city="a"), result(made), update(tools=change), user("When?"))
    assert refused.type == "message" and "no longer available: clock" in rig.prompt
    assert_grows(rig.worker.requests[-3:])
    only = update(tools={"replace": [{"reference": clock}]})
    assert (await turn(call("clock", city="a"), only)).type == "function_call"
    assert rig.prompt.count("no longer available") == 3
    history.pop()
    assert (await turn(call("get_weather", city="a"))).type == "message"


async def test_a_replacement_may_bring_the_search_and_its_tools_back(rig):
    again = update(tools={"replace": [{"definition": x} for x in (SEARCH, LATER[0])]})
    script = call("tool_search", query="rain room"), "Ok."
    response = await rig.create(*script, input=[user("Hi"), again], tools=[OWN_SEARCH, *LATER])
    assert [tool.name for tool in response.output[1].tools] == ["get_weather"]
    assert "Look it up." not in rig.prompt and "no longer" not in rig.prompt


async def test_a_stored_update_stays_in_effect(rig):
    shape = {"type": "json_schema", "name": "place", "schema": CITY}
    settings = {"reasoning": {"effort": "none"}, "text": {"format": shape}}
    item = update(tools={"add": [{"definition": WEATHER}]}, **settings)
    first = await rig.create('{"city": "a"}', input=[user("Hi"), item], tools=[CLOCK])
    body = {"input": "More", "previous_response_id": first.id, "tools": [CLOCK]}
    await rig.create('{"city": "b"}', **body)
    assert rig.prompt.endswith("</think>\n\n") and "Forecast" in rig.prompt
    assert "get_weather" in rig.worker.requests[-1].grammar.value


async def test_an_update_switches_mcp_tools(rig):
    async def offered(*changes):
        items = [user("Hi"), assistant("Yes?"), *(update(tools=x) for x in changes), user("Go")]
        response = await rig.create("Ok.", input=items, tools=[server])
        return [tool.name for tool in response.output[0].tools]

    server = HARBOUR | {"allowed_tools": ["book", "pay"]}
    assert await offered({"remove": [HARBOUR | {"name": "pay"}]}) == ["book"]
    pay = {"add": [{"reference": HARBOUR | {"name": "pay"}}]}
    assert await offered({"replace": []}, pay) == ["pay"]
    again = {"add": [{"reference": HARBOUR}]}
    assert await offered({"remove": [HARBOUR]}, again) == ["book", "pay"]


async def test_references_cannot_multiply_a_definition_without_bound(rig):
    again = update(tools={"add": [{"reference": {"type": "function", "name": "clock"}}] * 200})
    with pytest.raises(openai.BadRequestError, match="changes of tools"):
        await rig.create(input=[user("Hi"), again], tools=[CLOCK | {"description": "x" * 99_000}])
