"""What is possible with a chat upstream is done, and the rest gets a warning."""

from contextlib import asynccontextmanager

import pytest

from proxy.testing import running_proxy
from tests.api.rig import Rig, user
from tests.backends.test_chat import DONE, HI, TOOLS, call, delta, ending
from tests.backends.test_chat import upstream as upstream

REPAIR = {"middleware": {"tool_calls": {"repair": True}}}
THINKING = {"type": "enabled", "budget_tokens": 9}


@asynccontextmanager
async def rigged(upstream, **tables):
    # With one place, a second reply can begin only when the first has ended.
    model = {"name": "m", "workers": [upstream.url], "protocol": "chat", "pool": {"max_active": 1}}
    async with running_proxy({"models": [model]} | tables) as url:
        rig = Rig(None, url)
        async with rig.openai, rig.anthropic:
            yield rig


async def warnings_of_a_message(upstream):
    async with rigged(upstream) as rig:
        create = rig.anthropic.messages.with_raw_response.create
        raw = await create(model="m", max_tokens=99, messages=[user("Hi")], thinking=THINKING)
    return raw.headers.get("x-proxy-warning")


async def test_a_budget_goes_to_an_upstream_that_enforces_it(upstream):
    upstream.models[0]["owned_by"] = "vllm"
    assert await warnings_of_a_message(upstream) is None
    assert upstream.bodies[0]["thinking_token_budget"] == 9


async def test_a_budget_that_is_refused_is_dropped_with_a_warning(upstream):
    upstream.models[0]["owned_by"] = "vllm"
    message = "thinking_token_budget is set but reasoning_config is not configured."
    upstream.replies = [[{"error": {"message": message, "code": 400}}, DONE]]
    assert "refused the thinking budget" in await warnings_of_a_message(upstream)
    assert "thinking_token_budget" not in upstream.bodies[1]


async def test_a_budget_for_any_other_upstream_is_a_warning(upstream):
    assert "not known to enforce a thinking budget" in await warnings_of_a_message(upstream)
    assert not any("budget" in key for key in upstream.bodies[0])


@pytest.mark.parametrize(
    ("again", "first"),
    [
        (['{"a": 1}'], '{"a": 1}'),
        (['{"a": []}', '{"a": 1}'], '{"a": 1}'),
        (["[", "["], '{"a": "x"}'),
    ],
)
async def test_a_broken_first_call_is_asked_for_again(upstream, again, first):
    calls = call(0, "f", '{"a": "x"}', "c1"), call(1, "g", '{"a": "y"}', "c2")
    upstream.replies = [[delta(content="So."), *calls, *ending("tool_calls")]]
    upstream.replies += [[delta(content="No."), call(0, "f", x, "c3"), *ending()] for x in again]
    async with rigged(upstream, **REPAIR) as rig:
        create = rig.openai.chat.completions.with_raw_response.create
        raw = await create(model="m", messages=HI, tools=TOOLS)
    message = raw.parse().choices[0].message
    assert [x.function.arguments for x in message.tool_calls] == [first, '{"a": "y"}']
    assert (message.content, len(upstream.bodies)) == ("So.", 1 + len(again))
    assert upstream.bodies[1]["tool_choice"]["function"] == {"name": "f"}
    assert "only a reply's first call" in raw.headers["x-proxy-warning"]


async def test_token_ids_are_a_warning(upstream):
    async with rigged(upstream) as rig:
        create = rig.openai.chat.completions.with_raw_response.create
        raw = await create(model="m", messages=HI, extra_body={"return_token_ids": True})
    assert "token ids are not returned" in raw.headers["x-proxy-warning"]
    assert "token_ids" not in raw.text
