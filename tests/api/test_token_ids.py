"""`return_token_ids` gives the ids that a worker read, and those of the output that was kept."""

import json
import re

import pytest
import pytest_asyncio

from proxy.testing import Reply, running_proxy
from tests.api.rig import shared_loop, think
from tests.harness import ASK, TIDE, call, clients, stack
from tests.mcp.servers import harbour  # noqa: F401
from tests.workers.engines.http_servers import LlamaCpp

pytestmark = shared_loop
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
END = "<|im_end|>"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def proxy(model, harbour):  # noqa: F811
    middleware = {"tool_calls": {"repair": True}, "constraints": {"compile_seconds": 0}}
    mcp = {"servers": {"harbour": harbour.table(attach="on_request")}}
    settings = {"thinking": {"closing": " Enough."}}
    async with stack(model, model_settings=settings, middleware=middleware, mcp=mcp) as proxy:
        yield proxy


async def ask(proxy, stream, *replies, **body):
    """The reply's chunks, or its one body, and its warnings."""
    proxy.worker.requests.clear()
    proxy.worker.queue(*replies)
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    body = {"model": "m", "return_token_ids": True, "stream": stream} | body
    reply = await proxy.http.post(
        route, json=body if "prompt" in body else body | {"messages": ASK}
    )
    text = await reply.text()
    assert reply.ok, text
    bodies = re.findall(r"^data: ({.*)$", text, re.M) if stream else [text]
    return [*map(json.loads, bodies)], reply.headers.get("x-proxy-warning", "")


def choices(bodies, index=0):
    return [x for body in bodies for x in body["choices"] if x["index"] == index]


def output(bodies, index=0):
    return [id for choice in choices(bodies, index) for id in choice.get("token_ids", ())]


@both_ways
async def test_a_chat_has_its_prompt_once_and_each_choice_its_output(proxy, stream):
    # Spelled in other tokens than the tokenizer would choose.
    replies = Reply(ids=list(b"A <tool_response>")), think("Hm.") + "🌊"
    bodies, warnings = await ask(proxy, stream, *replies, n=2)
    sent = proxy.worker.requests
    assert bodies[0]["prompt_token_ids"] == sent[0].ids and not warnings
    assert sum("prompt_token_ids" in body for body in bodies) == (2 if stream else 1)
    assert sorted(output(bodies, index) for index in (0, 1)) == sorted(x.output for x in sent)


@both_ways
async def test_a_completion_has_its_prompt_in_each_choice(proxy, stream):
    bodies, _ = await ask(proxy, stream, *["Hi"] * 4, prompt=["a", "bc"], n=2)
    for index, prompt in enumerate([b"a", b"a", b"bc", b"bc"]):
        assert choices(bodies, index)[0]["prompt_token_ids"] == list(prompt)
        assert output(bodies, index) == proxy.worker.encode("Hi" + END)


async def test_choices_first_appear_in_their_order_and_after_the_prompt(proxy):
    slow = Reply("Late.", hold_at=0)
    proxy.worker.respond = lambda got: "Soon." if got.sampling.seed else slow
    options = {"n": 2, "seed": 0, "extra_body": {"return_token_ids": True}}
    async with await proxy.chat(stream=True, **options) as chunks:
        first, second = await anext(chunks), await anext(chunks)
    assert [chunk.choices[0].index for chunk in (first, second)] == [0, 1]
    assert first.model_extra["prompt_token_ids"] == proxy.worker.requests[-1].ids


async def test_ids_flow_with_their_text(proxy):
    proxy.worker.queue(Reply("High water.", hold_at="High"))
    async with await proxy.chat(stream=True, extra_body={"return_token_ids": True}) as chunks:
        text, ids = "", []
        while text != "High":
            (choice,) = (await anext(chunks)).choices
            text += choice.delta.content or ""
            ids += choice.model_extra.get("token_ids", ())
    assert bytes(ids) == b"High"


@both_ways
async def test_the_ids_are_the_kept_output_of_all_leases(proxy, stream):
    good = call("get_tide", port="Cork")
    schema = {"type": "json_object"}
    for replies, body, kept in [
        ((Reply("High water.", break_at=3), "h water."), {}, "High water." + END),
        ((Reply("<thi", break_at=2), "{}"), {"response_format": schema}, "{}" + END),
        (("So.\n" + call("get_tide"), good), {"tools": [TIDE]}, "So.\n" + good + END),
        ((Reply(call("get_tide"), per_chunk=99), good), {"tools": [TIDE]}, good + END),
        (
            ("<think>" + "x" * 50, "Noon."),
            {"thinking_token_budget": 3},
            "<think>xx Enough.</think>\n\nNoon." + END,
        ),
        (("High <tool_ca water",), {"stop": "<to"}, "High <to"),
        (("High water",), {"max_tokens": 4}, "High"),
    ]:
        bodies, _ = await ask(proxy, stream, *replies, **body)
        assert bodies[0]["prompt_token_ids"] == proxy.worker.requests[0].ids
        assert proxy.worker.decode(output(bodies)).replace("\n", "") == kept.replace("\n", "")
        assert stream or bodies[0]["usage"]["completion_tokens"] == len(output(bodies))


@both_ways
async def test_each_mcp_round_is_a_pair_that_the_worker_saw(proxy, stream):
    replies = call("echo", text="a"), call("echo", text="b"), "Done."
    tools = [{"type": "mcp", "server_label": "harbour"}]
    bodies, _ = await ask(proxy, stream, *replies, tools=tools)
    later = [each for choice in choices(bodies) for each in choice.get("later_rounds", ())]
    pairs = [(bodies[0]["prompt_token_ids"], output(bodies))]
    pairs += [(each["prompt_token_ids"], each["token_ids"]) for each in later]
    assert pairs == [(each.ids, each.output) for each in proxy.worker.requests]


async def test_no_ids_unless_they_are_asked_for_and_may_be_shown(proxy):
    for body in {"return_token_ids": False}, {"include_reasoning": False}:
        bodies, warnings = await ask(proxy, False, think("Hm.") + "Noon.", **body)
        assert "token_ids" not in str(bodies)
        assert ("token ids are not returned" in warnings) == ("include_reasoning" in body)
    bodies, _ = await ask(proxy, False, "Hi", prompt="a", max_tokens=0)
    assert [choices(bodies)[0][key] for key in ("prompt_token_ids", "token_ids")] == [[97], []]


async def test_ids_that_a_worker_withholds_are_not_made_up(model):
    async with LlamaCpp(model) as worker:
        entry = {"name": "m", "workers": [worker.url], "tokenizer": str(model)}
        async with running_proxy({"models": [entry]}) as url, clients(url, worker) as proxy:
            for stream in False, True:
                bodies, warnings = await ask(proxy, stream, "Cork")
                assert (output(bodies), warnings) == (worker.requests[-1].output, "")
                bodies, warnings = await ask(proxy, stream, "Cóbh")
                assert [x["token_ids"] for x in choices(bodies) if "token_ids" in x] == [None]
                assert stream or "the worker withheld some" in warnings
