"""Web search and fetch with an MCP server in the vendor's place."""

import json
import sys
from pathlib import Path

import anthropic
import openai
import pytest
import pytest_asyncio

from proxy.api.web.hits import hits
from tests.api.rig import assistant, kinds, rigged, shared_loop, user
from tests.api.search_server import PAGES
from tests.harness import call

WEB = {
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("search_server.py"))],
    "required": True,
    "attach": "on_request",
    "aliases": {"find": "lookup"},
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FETCH = {"type": "web_fetch_20250910", "name": "web_fetch"}
CLAUDE_CODE = {"user-agent": "claude-cli/2.1.358 (external, sdk-cli)"}
URLS = [page["url"] for page in PAGES]
FIND = call("lookup", q="pelicans")
ROUNDS = "Let me look." + FIND, "They eat fish."


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(
        tmp_path_factory.mktemp("web"),
        mcp={"servers": {"web": WEB}},
        server={"api_keys": ["alice", "bob"]},
        hosted_tools={
            "web_search": {"server": "web", "tools": ["find", "read"]},
            "web_fetch": {"server": "web", "tools": ["read", "read_all"]},
        },
    ) as rig:
        yield rig


@shared_loop
async def test_messages_gets_search_blocks(rig):
    message = await rig.message(*ROUNDS, tools=[SEARCH])
    assert kinds(message.content) == ["text", "server_tool_use", "web_search_tool_result", "text"]
    _, use, result, _ = message.content
    assert (use.name, use.input, use.id) == (
        "web_search",
        {"query": "pelicans"},
        result.tool_use_id,
    )
    assert [(x.title, x.url) for x in result.content] == [(x["title"], x["url"]) for x in PAGES]
    assert message.stop_reason == "end_turn"
    assert message.usage.server_tool_use.web_search_requests == 1


@shared_loop
async def test_messages_gets_fetch_blocks(rig):
    message = await rig.message(call("read", url=URLS[0]), "Fish.", tools=[SEARCH, FETCH])
    use, result, _ = message.content
    assert (use.name, use.input, result.content.url) == ("web_fetch", {"url": URLS[0]}, URLS[0])
    assert result.content.content.source.data == "Page: A pouch for fish."
    assert message.usage.server_tool_use.web_fetch_requests == 1


@shared_loop
async def test_responses_gets_search_items(rig):
    tools = [{"type": "web_search"}]
    response = await rig.response(FIND + call("read", url=URLS[0]), "Fish.", tools=tools)
    assert kinds(response.output) == ["web_search_call", "web_search_call", "message"]
    search, page, _ = response.output
    assert (search.status, search.action.query) == ("completed", "pelicans")
    assert [source.url for source in search.action.sources] == URLS
    assert [result.snippet for result in search.results] == [x["snippet"] for x in PAGES]
    assert (page.action.type, page.action.url) == ("open_page", URLS[0])
    assert kinds(response.tools) == ["web_search"]
    own = [x["type"].rpartition(".")[2] for x in rig.events if x.get("item_id") == search.id]
    assert own == ["in_progress", "searching", "completed"]


@shared_loop
async def test_a_failed_search_says_so(rig):
    rounds = call("lookup", q="outage"), "No luck."
    message = await rig.message(*rounds, tools=[SEARCH])
    assert message.content[1].content.error_code == "unavailable"
    response = await rig.response(*rounds, tools=[{"type": "web_search_preview"}])
    assert response.output[0].status == "failed" and "the index is down" in rig.prompt


@shared_loop
@pytest.mark.parametrize(
    "first", [FIND, FIND + call("lookup", q="outage"), call("read", url=URLS[1])]
)
async def test_messages_history_extends_the_prompt(rig, first):
    tools = [SEARCH, FETCH]
    message = await rig.message("Let me look." + first, "They eat fish.", tools=tools)
    before = rig.prompt + "They eat fish."
    copy = assistant([block.to_dict() for block in message.content])
    await rig.message("Yes.", tools=tools, messages=[user("Hi"), copy, user("Sure?")])
    assert rig.prompt.startswith(before) and rig.prompt.count(first) == 1 and not rig.warnings


@shared_loop
@pytest.mark.parametrize("client", ["stored", "whole", "bare"])
async def test_responses_history_extends_the_prompt(rig, client):
    tools = [{"type": "web_search"}]
    response = await rig.create(*ROUNDS, tools=tools, input=client)
    before = rig.prompt + ROUNDS[-1]
    copy = [item.to_dict() for item in response.output]
    if client == "bare":  # As Codex keeps it.
        copy[1] = {key: copy[1][key] for key in ("type", "status", "action")}
    body = {"input": [user(client), *copy, user("Sure?")]}
    if client == "stored":
        body = {"input": "Sure?", "previous_response_id": response.id}
    await rig.create("Yes.", tools=tools, **body)
    assert rig.prompt.startswith(before) and rig.prompt.count(FIND) == 1 and not rig.warnings


@shared_loop
async def test_a_search_before_a_clients_call_is_read_once(rig):
    rounds, clock = (FIND, call("clock")), {"name": "clock", "input_schema": {"type": "object"}}
    message = await rig.message(*rounds, tools=[SEARCH, clock])
    before = rig.prompt + rounds[-1]
    noon = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "Noon."}
    history = [user("Hi"), assistant([x.to_dict() for x in message.content]), user([noon])]
    await rig.message("Fish.", tools=[SEARCH, clock], messages=history)
    assert rig.prompt.startswith(before) and rig.prompt.count("Two kilos") == 1

    tools = [{"type": "web_search"}, {"type": "function", "name": "clock"}]
    response = await rig.create(*rounds, tools=tools, input="Hi")
    before = rig.prompt + rounds[-1]
    noon = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "12"}
    await rig.create("Fish.", tools=tools, input=[noon], previous_response_id=response.id)
    assert rig.prompt.startswith(before) and rig.prompt.count("Two kilos") == 1


@shared_loop
async def test_a_history_has_its_searches_without_the_store(rig):
    message = await rig.message(*ROUNDS, tools=[SEARCH])
    copy = assistant([block.to_dict() for block in message.content])
    await rig.message("Yes.", messages=[user("Other"), copy, user("Sure?")])
    assert FIND in rig.prompt and "Two kilos a day." in rig.prompt
    response = await rig.create(*ROUNDS, tools=[{"type": "web_search"}], input="Hi")
    items = [user("Other"), *(item.to_dict() for item in response.output), user("Sure?")]
    await rig.create("Yes.", tools=[{"type": "web_search"}], input=items)
    assert rig.prompt.count(FIND) == 1 and "Two kilos a day." in rig.prompt


@shared_loop
async def test_the_vendors_own_searches_are_read(rig):
    use = {"type": "server_tool_use", "name": "web_search", "input": {"query": "tides"}}
    hit = {"type": "web_search_result", "url": URLS[0], "title": "Tides", "encrypted_content": "Eq"}
    result = {"type": "web_search_tool_result", "content": [hit]}
    blocks = [use | {"id": "s1"}, result | {"tool_use_id": "s1"}, {"type": "text", "text": "So."}]
    blocks += [use | {"id": "paused"}, result | {"tool_use_id": "earlier"}]
    await rig.message("Yes.", messages=[user("Hi"), assistant(blocks), user("Sure?")])
    assert rig.prompt.count(f"Tides ({URLS[0]})") == rig.prompt.count('"tides"') == 1


@shared_loop
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"allowed_domains": ["birds.example"]}, [0]),
        ({"allowed_domains": [" HTTPS://Zoo.Example./keep/ "]}, [1]),
        ({"allowed_domains": ["zoo.example/kee"]}, []),
        ({"blocked_domains": ["birds.example"]}, [1, 2]),
    ],
)
async def test_the_model_reads_only_allowed_domains(rig, options, kept):
    message = await rig.message(FIND, "Fish.", tools=[SEARCH | options])
    assert [hit.url for hit in message.content[1].content] == [URLS[at] for at in kept]
    assert [at for at, page in enumerate(PAGES) if page["snippet"] in rig.prompt] == kept


@shared_loop
async def test_an_excluded_page_is_not_opened(rig):
    tools = [{"type": "web_search", "filters": {"allowed_domains": ["zoo.example"]}}]
    refused = URLS[0], "https://zoo.example@birds.example/", "https://birds.example\\@zoo.example/"
    calls = "".join(call("read", url=url) for url in (*refused, URLS[1]))
    response = await rig.create(calls, "Done.", tools=tools, input="Hi")
    assert [item.status for item in response.output[:4]] == ["failed"] * 3 + ["completed"]
    assert rig.prompt.count("does not allow this address") == 3


@shared_loop
async def test_every_address_of_a_call_is_checked(rig):
    tool = FETCH | {"allowed_domains": ["birds.example"]}
    message = await rig.message(call("read_all", urls=URLS[:2]), "No.", tools=[tool])
    assert message.content[1].content.error_code == "url_not_allowed"
    assert "Two kilos" not in rig.prompt


@shared_loop
async def test_max_uses_holds(rig):
    tool = SEARCH | {"max_uses": 1, "user_location": {"type": "approximate", "city": "Oslo"}}
    message = await rig.message(FIND, FIND, "Fish.", tools=[tool])
    assert message.content[3].content.error_code == "max_uses_exceeded"
    assert message.usage.server_tool_use.web_search_requests == 1
    assert rig.prompt.count("Two kilos") == 1 and "user_location" in rig.warnings


@shared_loop
async def test_a_filter_that_is_no_domain_is_refused(rig):
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].allowed_domains"):
        await rig.anthropic.messages.create(
            model="m",
            max_tokens=9,
            messages=[user("Hi")],
            tools=[SEARCH | {"allowed_domains": ["two words"]}],
        )


@shared_loop
async def test_claude_codes_search_request_must_search(rig):
    await rig.message("From memory.", tools=[SEARCH])
    assert rig.worker.requests[-1].grammar is None
    await rig.message(FIND, "Fish.", tools=[SEARCH], extra_headers=CLAUDE_CODE)
    first, second = rig.worker.requests[-2:]
    assert first.grammar is not None and second.grammar is None


@shared_loop
async def test_claude_code_turns_thinking_off_by_silence(rig):
    async def prompt(**body):
        await rig.message("Hi.", output_config={"effort": "high"}, **body)
        return rig.prompt

    off = await prompt(thinking={"type": "disabled"})
    assert await prompt(extra_headers=CLAUDE_CODE) == off != await prompt()
    assert await prompt(extra_headers=CLAUDE_CODE, thinking={"type": "adaptive"}) != off


@shared_loop
async def test_a_request_for_nothing_but_an_unmapped_tool_is_refused(rig):
    code = {"type": "code_execution_20250825", "name": "code_execution"}
    with pytest.raises(anthropic.BadRequestError, match=r"\[hosted_tools.code_execution\]"):
        await rig.anthropic.messages.create(
            model="m", max_tokens=9, messages=[user("Hi")], tools=[code]
        )
    files = {"type": "file_search", "vector_store_ids": []}
    with pytest.raises(openai.BadRequestError, match=r"\[hosted_tools.file_search\]"):
        await rig.create(input="Hi", tools=[files])
    await rig.create("Hi.", input="Hi", tools=[files], tool_choice="none")
    await rig.create("Hi.", input="Hi", tools=[files, {"type": "web_search"}])
    assert "file_search is not available" in rig.warnings


async def test_searches_can_be_reported_as_mcp_calls(tmp_path):
    hosted = {"web_search": {"server": "web", "report": "mcp"}}
    async with rigged(tmp_path, mcp={"servers": {"web": WEB}}, hosted_tools=hosted) as rig:
        tools = [{"type": "web_search", "filters": {"allowed_domains": ["zoo.example"]}}]
        response = await rig.create(FIND, "Fish.", tools=tools, input="Hi")
    assert kinds(response.output) == ["mcp_list_tools", "mcp_call", "message"]
    assert [url in response.output[1].output for url in URLS] == [False, True, False]


LAYOUTS = {
    "json": json.dumps({"url": "https://engine.example/?q=x", "results": PAGES}),
    "cut json": "Found:\n" + json.dumps({"web": {"hits": [*PAGES, PAGES[0]]}})[:-30],
    "other keys": json.dumps([{"Name": x["title"], "link": x["url"]} for x in PAGES]),
    "labels": "\r\n".join(
        "Title: {title}\r\nText: See https://else.example\r\n\r\nURL: {url}".format(**x)
        for x in PAGES
    ),
    "numbered": "Found 3:\n\n"
    + "\n\n".join("1. {title}\n   URL: {url}\n   Summary: {snippet}".format(**x) for x in PAGES),
    "markdown": "\n".join("- [{title}]({url}): {snippet}".format(**x) for x in PAGES),
    "links": "\n".join("[link to {title}: {url}]".format(**x) for x in PAGES),
    "paragraphs": "\n\n".join("## {title}\n{url}.\n{snippet}".format(**x) for x in PAGES),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_of_results(layout):
    found = hits(LAYOUTS[layout])
    assert [(hit.title, hit.url) for hit in found] == [(x["title"], x["url"]) for x in PAGES]


@pytest.mark.parametrize("text", ["No results.", '{"a":' * 5000, "[" * 5000, '{"url": 1}', ""])
def test_a_result_may_name_no_page(text):
    assert hits(text) == []
