"""Each kind of chat upstream is asked in its own way, and nothing asked for is dropped unsaid."""

import json
import re

import jsonschema
import openai
import pytest

from tests.backends.test_chat import (
    HI,
    HOLD,
    IMAGE,
    PARAMETERS,
    TOOLS,
    A,
    ask,
    call,
    calls,
    delta,
    ending,
    line,
    proxy,
)
from tests.backends.test_chat import upstream as upstream
from tests.workers.pool.rig import until

NAMED = {"type": "function", "function": {"name": "g"}}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
CONSTRAINTS = {
    "regex": "[0-9]{3}",
    "choice": ["a.", 'b"'],
    "grammar": 'root ::= "a"',
    "structural_tag": TAG,
}
ANSWER = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
SHAPE = {"type": "json_schema", "json_schema": {"name": "sum", "schema": ANSWER}}
PARSED = {"choices": [{"message": {"content": "~"}}]}
"""llama.cpp's reply to the trial of a grammar that it can parse."""


def being(upstream, server, **options):
    upstream.version = "0.24.0" if server == "ollama" else None
    upstream.models = [{"id": "theirs", "owned_by": "library" if server == "ollama" else server}]
    return proxy(upstream, **options)


def saying(server, text):
    if server == "ollama":
        return [*map(line, text), line(done="stop")]
    return [*(delta(content=letter) for letter in text), *ending()]


async def warned(client, messages=HI, **options):
    create = client.chat.completions.with_raw_response.create
    return (await create(model="m", messages=messages, **options)).headers.get("x-proxy-warning")


VLLM = {kind: {"structured_outputs": {kind: value}} for kind, value in CONSTRAINTS.items()}
VLLM["structural_tag"] = {
    "structured_outputs": {"structural_tag": json.dumps(TAG, separators=(",", ":"))}
}
CARRIED = {
    "vllm": VLLM,
    "vllm-frontend-rs": VLLM,
    "sglang": {
        "regex": {"regex": "[0-9]{3}"},
        "choice": {"regex": '(a\\.|b")'},
        "grammar": {"ebnf": 'root ::= "a"'},
        "structural_tag": {"response_format": TAG},
    },
    "llamacpp": {
        "choice": {"grammar": 'root ::= "a." | "b\\x22"'},
        "grammar": {"grammar": 'root ::= "a"'},
    },
    "ollama": {},
    "organization_owner": {},
    "openai": {},
}


@pytest.mark.parametrize("server", CARRIED)
async def test_a_constraint_is_sent_as_the_server_takes_it_or_refused(upstream, server):
    async with being(upstream, server) as client:
        for kind, value in CONSTRAINTS.items():
            upstream.bodies.clear()
            upstream.replies = [PARSED] * (server == "llamacpp") + [saying(server, "a.")]
            asking = ask(client, extra_body={"structured_outputs": {kind: value}})
            if fields := CARRIED[server].get(kind):
                await asking
                assert upstream.bodies[-1].items() >= fields.items()
                continue
            with pytest.raises(openai.BadRequestError, match=f"cannot enforce a {kind}") as caught:
                await asking
            assert (caught.value.param, upstream.bodies) == (f"structured_outputs.{kind}", [])


async def test_an_operator_can_name_the_server_behind_a_gateway(upstream):
    async with being(upstream, "gateway", dialect="sglang") as client:
        await ask(client, extra_body={"structured_outputs": {"regex": "a"}})
    assert upstream.bodies[0]["regex"] == "a"


@pytest.mark.parametrize("server", ["ollama", "llamacpp"])
async def test_calls_go_under_a_schema_where_tool_choice_does_not_bind(upstream, server):
    made, answer = {"name": "g", "arguments": {"a": 1}}, {"sum": 1}
    outputs = [
        made,
        made | {"name": "f"},
        [made, made],
        answer,
        made | {"arguments": {"a": ""}},
        "",
    ]

    async def run(output, **options):
        upstream.replies.append(saying(server, json.dumps(output, separators=(",", ":"))))
        reply = await ask(client, tools=TOOLS, **options)
        body = upstream.bodies[-1]
        assert "tool_choice" not in body
        schema = body.get("format") or body["response_format"]["json_schema"]["schema"]
        return reply, list(filter(jsonschema.Draft202012Validator(schema).is_valid, outputs))

    async with being(upstream, server) as client:
        reply, allowed = await run(made, tool_choice=NAMED)
        assert (calls(reply), allowed) == ([("g", A)], [made])
        assert (reply.choices[0].finish_reason, reply.choices[0].message.content) == (
            "tool_calls",
            None,
        )
        reply, allowed = await run([made, made], tool_choice="required")
        assert (calls(reply), allowed) == ([("g", A)] * 2, outputs[:3])
        # A schema for the answer alone would shut the tools out.
        reply, allowed = await run(answer, response_format=SHAPE)
        assert (reply.choices[0].message.content, allowed) == ('{"sum":1}', outputs[:5])
        with pytest.raises(openai.APIStatusError, match="made no call"):
            await run("Prose.", tool_choice="required")


async def test_llamacpp_is_held_to_what_it_would_pass_over(upstream):
    grammar = {"structured_outputs": {"grammar": "root ::= x"}}
    async with being(upstream, "llamacpp") as client:
        upstream.replies.append({"choices": [{"message": {"content": "It"}}]})
        with pytest.raises(openai.BadRequestError, match="cannot parse the grammar"):
            await ask(client, extra_body=grammar)
        upstream.replies.append(PARSED)
        assert "no tool can be called" in await warned(client, tools=TOOLS, extra_body=grammar)
        assert upstream.bodies[-1]["tool_choice"] == "none"
        penalty = {"repetition_penalty": 1.5}
        await ask(client, response_format={"type": "json_object"}, extra_body=penalty)
    assert upstream.bodies[-1]["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert upstream.bodies[-1]["repeat_penalty"] == 1.5


async def test_ollama_is_asked_and_read_in_its_own_api(upstream):
    made = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": A}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look."}, IMAGE]},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    theirs = [{"id": n, "function": {"name": n, "arguments": {"a": 1}}} for n in "fg"]
    text = line("So.") | {"logprobs": [{"token": "So.", "logprob": -1}]}
    upstream.replies.append(
        [line(thinking="Ah."), text, line(tool_calls=theirs), line(done="stop")]
    )
    extra = {"top_k": 5, "options": {"num_ctx": 8192}}
    async with being(upstream, "ollama") as client:
        reply = await ask(
            client, messages, tools=TOOLS, max_tokens=9, reasoning_effort="low", extra_body=extra
        )
        assert await warned(client, logit_bias={"5": 1}) == "Ollama ignores logit_bias"
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        assert await warned(client, extra_body=off) is None
    body = upstream.bodies[0]
    assert (upstream.paths[0], body["think"], body["tools"]) == ("/api/chat", "low", TOOLS)
    assert upstream.bodies[-1]["think"] is False
    assert body["options"] == {"num_ctx": 8192, "top_k": 5, "num_predict": 9}
    past = {"id": "c1", "function": {"name": "f", "arguments": {"a": 1}}}
    assert body["messages"] == [
        {"role": "user", "content": "Look.", "images": ["AAAA"]},
        {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [past]},
        {"role": "tool", "content": "2", "tool_call_id": "c1", "tool_name": "f"},
    ]
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Ah.", "So.")
    assert (calls(reply), choice.logprobs.content[0].logprob) == ([("f", A), ("g", A)], -1)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 3)


async def test_ollama_is_asked_again_if_the_model_skips_the_thought_that_starts_a_schema(upstream):
    upstream.thinks, answer = True, saying("ollama", '{"sum":1}')
    upstream.replies += [
        [line(), line(thinking="Hm."), *answer],
        [line(), line("One"), HOLD],
        answer,
    ]
    async with being(upstream, "ollama") as client:
        for thought in "Hm.", None:
            message = (await ask(client, response_format=SHAPE)).choices[0].message.to_dict()
            assert (message.get("reasoning_content"), message["content"]) == (thought, '{"sum":1}')
        await until(lambda: upstream.active == 0)
    assert [body["think"] for body in upstream.bodies] == [True, True, False]


async def test_ollama_refuses_a_long_prompt_in_place_of_cutting_it(upstream):
    upstream.replies += [(400, "the input length exceeds the context length")] * 2
    async with being(upstream, "ollama") as client:
        for asking in ask(client), client.completions.create(model="m", prompt="a"):
            with pytest.raises(openai.BadRequestError, match="OLLAMA_CONTEXT_LENGTH") as caught:
                await asking
            assert caught.value.code == "context_length_exceeded"
    assert [(body["truncate"], body["shift"]) for body in upstream.bodies] == [(False, False)] * 2
    assert (upstream.paths[1], upstream.bodies[1]["raw"]) == ("/api/generate", True)


async def test_ollamas_failures_are_put_down_to_whoever_caused_them(upstream):
    link = [{"role": "user", "content": [IMAGE | {"image_url": {"url": "https://a.test/b.png"}}]}]
    cases = [
        ((500, "invalid JSON schema in format"), HI, 400),
        ([line("Hi"), {"error": "out of memory"}], HI, 502),
        ([line("Hi")], HI, 502),
        ([line("Hi"), {"done": True}], HI, 502),
        ([line(done="stop")], link, 400),
    ]
    async with being(upstream, "ollama") as client:
        for reply, messages, status in cases:
            upstream.replies = [reply]
            with pytest.raises(openai.APIStatusError) as caught:
                await ask(client, messages)
            assert caught.value.status_code == status


@pytest.mark.parametrize(
    ("server", "refusals", "tried"),
    [
        ("ollama", ['"smol" does not support thinking'], ["high", None]),
        ("ollama", ['invalid think value: "xhigh"'], ["xhigh", "high"]),
        ("ollama", ["invalid think value", "does not support thinking"], ["minimal", "low", None]),
        ("vllm", ["Harmony does not support reasoning_effort='none'"], ["none", "low"]),
    ],
)
async def test_a_refused_effort_gives_way_with_a_warning(upstream, server, refusals, tried):
    upstream.replies += [(400, refusal) for refusal in refusals]
    async with being(upstream, server) as client:
        assert f"refused the reasoning effort {tried[0]!r}" in await warned(
            client, reasoning_effort=tried[0]
        )
    assert [body.get("think") or body.get("reasoning_effort") for body in upstream.bodies] == tried
    assert not upstream.bodies[-1].get("chat_template_kwargs")


async def test_an_upstream_that_refuses_every_remedy_is_not_asked_for_ever(upstream):
    upstream.replies += [(400, "reasoning_effort; Use 'max_completion_tokens'")] * 9
    async with being(upstream, "openai") as client:
        with pytest.raises(openai.BadRequestError):
            await ask(client, reasoning_effort="none", max_tokens=5)
    assert len(upstream.bodies) == 4


async def test_lm_studio_gets_a_named_call_as_its_only_tool(upstream):
    upstream.replies.append([call(0, "g", A), *ending()])
    async with being(upstream, "organization_owner", off=["tool_choice"]) as client:
        await ask(client, tools=TOOLS, tool_choice=NAMED)
    assert (upstream.bodies[0]["tool_choice"], upstream.bodies[0]["tools"]) == (
        "required",
        TOOLS[1:],
    )


async def test_names_that_an_upstream_would_refuse_are_changed_and_changed_back(upstream):
    names = ["tide.get", "tide_get", "tide/get", "x" * 100, "x" * 99 + "y"]
    tools = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in names]
    async with being(upstream, "openai") as client:
        await ask(client, tools=tools)
        sent = [tool["function"]["name"] for tool in upstream.bodies[0]["tools"]]
        assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in sent)
        assert (len(set(sent)), sent[1]) == (len(names), "tide_get")

        upstream.replies.append([*(call(at, name, A) for at, name in enumerate(sent)), *ending()])
        reply = await ask(client, tools=tools)
        assert calls(reply) == [(name, A) for name in names]

        turn = reply.choices[0].message
        results = [{"role": "tool", "tool_call_id": c.id, "content": "2"} for c in turn.tool_calls]
        upstream.replies.append([call(0, sent[0], A), *ending()])
        choice = {"type": "function", "function": {"name": names[0]}}
        await ask(client, [*HI, turn, *results], tools=tools, tool_choice=choice)
    body = upstream.bodies[-1]
    assert [made["function"]["name"] for made in body["messages"][1]["tool_calls"]] == sent
    assert body["tool_choice"]["function"]["name"] == sent[0]
