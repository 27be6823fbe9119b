"""A long list of deferred tools is read once. No request may notice, or change it for the next."""

import json

import httpx2
import pytest

from tests.api.rig import CITY, rigged, user
from tests.harness import call
from tests.search.rig import function, head, tool

pytestmark = pytest.mark.asyncio(loop_scope="package")

FILLER = [{"name": f"t{n}", "description": "z" * 900, "defer_loading": True} for n in range(40)]
FUNCTIONS = [
    {"type": "tool_search"},
    {"type": "code_interpreter"},
    function("get_weather", defer_loading=True),
    {"type": "namespace", "name": "sky", "description": "", "tools": [function("clock")]},
    *(each | {"type": "function"} for each in FILLER),
]
TOOLS = [
    {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"},
    tool("get_weather", defer_loading=True),
    tool("clock"),
    *(each | {"input_schema": CITY} for each in FILLER),
]


async def post(url, path, body, key="alice"):
    data = body if isinstance(body, bytes) else json.dumps({"model": "m"} | body)
    headers = {"content-type": "application/json", "x-api-key": key}
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        return await http.post(f"{url}/v1/{path}", content=data, headers=headers)


async def hits(url):
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        page = (await http.get(f"{url}/metrics", headers={"x-api-key": "alice"})).text
    return float(page.partition('cache="tool_lists",result="hit"} ')[2].split()[0])


async def test_a_response_does_not_change_the_next_ones_tools(rig):
    async def ask(*items):
        replies = call("tool_search", query="rain"), call("get_weather", city="Oslo")
        response = await rig.response(*replies, input=[*items, user("Rain?")], tools=FUNCTIONS)
        return rig.prompt, rig.warnings, response.tools, response.output[-1].namespace

    before, first = await hits(rig.url), await ask()
    assert "Forecast" in first[0] and "code_interpreter" in first[1] and len(first[2]) == 43
    more = {"type": "namespace", "name": "sky", "tools": [function("bookHotel")]}
    changes = {"add": [{"definition": more}], "remove": [{"type": "function", "name": "t0"}]}
    changed = await ask({"type": "configuration_update", "tools": changes})
    assert "bookHotel" in changed[0] and len(changed[2]) == 44
    assert await ask() == first
    changes = {"remove": [{"type": "namespace", "name": "sky"}]}
    prompt, *_ = await ask({"type": "configuration_update", "tools": changes})
    assert "no longer available: clock" in prompt and "bookHotel" not in prompt
    assert await hits(rig.url) == before + 7


async def test_a_message_does_not_change_the_next_ones_tools(rig):
    async def ask(*messages, tools=TOOLS, **more):
        replies = call("tool_search_tool_bm25", query="rain"), "Wet."
        await rig.message(
            *replies, beta=True, messages=[user("Rain?"), *messages], tools=tools, **more
        )
        return rig.prompt

    assert "Forecast" in (first := await ask())
    weather = {"type": "tool_reference", "name": "get_weather"}
    removal = {"role": "system", "content": [{"type": "tool_removal", "tool": weather}]}
    assert "Forecast" not in await ask(removal)
    assert "whoami" in head(await ask(mcp_servers=[{"type": "url", "name": "harbour"}]))
    assert await ask() == first
    edited = [TOOLS[0], TOOLS[1] | {"description": "Forecast of rain and fog."}, *TOOLS[2:]]
    assert "and fog" in await ask(tools=edited)


async def test_a_known_list_is_its_callers_alone_and_hides_no_fault(tmp_path):
    settings = {"server": {"api_keys": ["alice", "bob"]}, "limits": {"values": 1000}}
    async with rigged(tmp_path, **settings) as rig:
        path, body = "messages/count_tokens", {"messages": [user("Hi")], "tools": TOOLS}
        before = await hits(rig.url)
        for key, hit in ("alice", 0), ("bob", 0), ("alice", 1):
            assert (await post(rig.url, path, body, key)).status_code == 200
            assert await hits(rig.url) == before + hit
        for bad, cause in (
            (body | {"metadata": [0] * 800}, "limits.values"),
            (body | {"metadata": json.loads("[" * 130 + "]" * 130)}, "limits.nesting"),
            (body | {"tools": [*TOOLS, 1]}, "tools[43]: Expected `object`"),
            (body | {"tools": [*TOOLS, TOOLS[1]]}, "Two tools are named"),
            (body | {"tools": {"all": TOOLS}}, "tools: Expected `array`"),
            (json.dumps(body).encode()[:-1], "not valid JSON"),
            (json.dumps(body).encode().replace(b"Hi", b"\xff"), "not valid JSON"),
        ) * 2:
            reply = await post(rig.url, path, bad)
            assert reply.status_code == 400 and cause in reply.text
