"""All 32 combinations of the five middleware."""

import itertools

import pytest
from openai import BadRequestError

from proxy.core.errors import ConfigError
from tests.harness import ASK, TIDE, WIND, call, stack
from tests.mcp.servers import old

NAMES = "tool_choice", "constraints", "reasoning", "tool_calls", "mcp"
COMBINATIONS = [
    {name for name, on in zip(NAMES, flags, strict=True) if on}
    for flags in itertools.product([True, False], repeat=5)
]
THOUGHT = f"<think>Perhaps {call('get_wind', port='Ayr')}, or not.</think>"
TIDES, WINDS = call("get_tide", port="Cork"), call("get_wind", port="Cork")
ADDER = [{"type": "mcp", "server_label": "adder"}]


def configured(model, on, *replies, **tables):
    middleware = {name: {"enabled": name in on} for name in NAMES}
    middleware["constraints"]["compile_seconds"] = 0  # Spares a child process for each.
    return stack(model, *replies, middleware=middleware, **tables)


@pytest.mark.parametrize("on", COMBINATIONS, ids=lambda on: "+".join(sorted(on)) or "none")
async def test_each_toggle_has_its_own_effect_and_no_other(model, on):
    servers = {"mcp": {"servers": {"adder": old(attach="on_request", required=True)}}}
    if "mcp" in on and "tool_calls" not in on:
        with pytest.raises(ConfigError, match=r"MCP servers need middleware\.tool_calls"):
            async with configured(model, on, **servers):
                pass
        servers = {}
    elif "mcp" not in on:
        servers["mcp"]["servers"]["adder"]["command"] = "never-started"

    async with configured(model, on, *[THOUGHT + TIDES + WINDS] * 2, **servers) as proxy:
        named = {"type": "function", "function": {"name": "get_tide"}}
        options = {"tools": [TIDE, WIND], "tool_choice": named}
        raw = await proxy.client.chat.completions.with_raw_response.create(
            model="m", messages=ASK, **options
        )
        sent = proxy.worker.requests[0]
        assert ("get_wind" in sent.text) == ("tool_choice" not in on)
        assert ("x-proxy-warning" in raw.headers) == ("constraints" not in on)
        if "constraints" in on:
            assert "get_tide" in sent.grammar.value and "get_wind" not in sent.grammar.value
        else:
            assert sent.grammar is None

        content = "" if "reasoning" in on else THOUGHT
        if "tool_calls" not in on:
            called, content = [], content + TIDES + WINDS
        elif "tool_choice" in on:
            called, content = ["get_tide"], content + WINDS
        else:
            called = ["get_tide", "get_wind"]
        thought = THOUGHT[len("<think>") : -len("</think>")] if "reasoning" in on else None
        for [choice] in raw.parse().choices, (await proxy.streamed(**options)).choices:
            assert (choice.message.content or "") == content
            assert getattr(choice.message, "reasoning_content", None) == thought
            assert [c.function.name for c in choice.message.tool_calls or ()] == called
            assert choice.finish_reason == ("tool_calls" if called else "stop")

        if not (servers and "mcp" in on):
            with pytest.raises(BadRequestError):
                await proxy.chat(tools=ADDER)
            return
        proxy.worker.queue(call("add", numbers=[7000, 531]), "It is a lot.")
        [choice] = (await proxy.chat(tools=ADDER)).choices
        assert (choice.message.content, choice.message.tool_calls) == ("It is a lot.", None)
        assert "7531" in proxy.worker.requests[-1].text
