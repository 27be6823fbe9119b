"""What every engine must do behind the proxy. Each engine's module inherits the parts it can."""

import asyncio
import json
import re
from datetime import UTC, datetime
from uuid import uuid4

import openai
import pytest

from proxy.cli import demo

COUNT = "Count from 1 to 30, separated by commas: 1, 2, 3,"
NAME = {"enum": ["Paris", "Rome"]}
CITY = {
    "type": "object",
    "properties": {"city": NAME, "sunny": {"type": "boolean"}},
    "required": ["city", "sunny"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city",
        "parameters": CITY | {"properties": {"city": NAME}, "required": ["city"]},
    },
}
STRICT_WEATHER = {"type": "function", "function": WEATHER["function"] | {"strict": True}}


def chat(client, text, **fields):
    fields = {"temperature": 0, "max_tokens": 80} | fields
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="demo", messages=messages, **fields)


async def constrained(client, prompt, **constraint):
    reply = await client.completions.create(
        model="demo",
        prompt=prompt,
        temperature=0,
        max_tokens=20,
        extra_body={"structured_outputs": constraint},
    )
    assert reply.choices[0].finish_reason == "stop"
    return reply.choices[0].text


async def check_choice(client):
    assert await constrained(client, "Pick one:", choice=["tea", "coffee"]) in ("tea", "coffee")


async def check_regex(client):
    assert re.fullmatch(r"\d{3}-[a-c]", await constrained(client, "Code:", regex=r"\d{3}-[a-c]"))


async def check_call(client, question="Say hello. I am in Paris.", **fields):
    fields = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False} | fields
    (choice,) = (await chat(client, question, **fields)).choices
    assert choice.message.tool_calls, choice
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) in ({"city": "Paris"}, {"city": "Rome"})
    assert choice.finish_reason == "tool_calls"


async def check_strict_call(client):
    question = "Call get_weather for Paris."
    await check_call(client, question, tools=[STRICT_WEATHER], tool_choice="auto")


async def check_schema(client):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY, "strict": True}}
    (choice,) = (await chat(client, "Write a poem about Rome.", response_format=shape)).choices
    value = json.loads(choice.message.content)
    assert value.keys() == {"city", "sunny"}
    assert value["city"] in ("Paris", "Rome")
    assert choice.finish_reason == "stop"


async def check_hang_up(engine, client, stream):
    async def read():
        long = {"max_tokens": 1900, **engine.endless}
        async with await chat(client, COUNT, stream=stream, **long) as chunks:
            async for _ in chunks:
                pass

    await engine.until_running(0)
    reading = asyncio.create_task(read())
    await engine.until_running(1)
    assert reading.cancel()
    await engine.until_running(0)


async def check_chat_constraints(client):
    """Every kind that is not JSON, on the chat route."""
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "7-b"}}
    kinds = {"regex": "7-b", "choice": ["7-b"], "grammar": 'root ::= "7-b"', "structural_tag": tag}
    for kind, value in kinds.items():
        reply = await chat(client, "Hello", extra_body={"structured_outputs": {kind: value}})
        assert reply.choices[0].message.content == "7-b", kind


SEQUENCE = [check_choice, check_call, check_schema, check_strict_call, check_regex]


async def ask_the_time(engine, question):
    """The demo's own request must be answered from the real tool."""
    async with engine.client(**demo.MCP) as client:
        request = demo.request(question) | {"stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(**request) as stream:
            reply = await stream.get_final_completion()
    (choice,) = reply.choices
    (call,) = choice.message.mcp_calls
    assert (call["name"], call["is_error"]) == ("get_current_time", False), json.dumps(call)
    result = json.loads(call["output"])
    told = datetime.fromisoformat(result["datetime"])
    assert result["timezone"] == "Asia/Tokyo"
    assert abs(datetime.now(UTC) - told).total_seconds() < 1200
    assert f"{told:%M}" in choice.message.content
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


class Basics:
    question = demo.QUESTION

    async def test_streamed_and_whole_replies_agree(self, client):
        question = "What is the capital of France?"
        whole = await chat(client, question)
        stream = await chat(client, question, stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == whole.choices[0].message.content
        assert "Paris" in text
        assert "<|" not in text
        assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
        assert last.usage.total_tokens == whole.usage.total_tokens

    async def test_usage_is_exact(self, client):
        reply = await chat(client, COUNT, max_tokens=7)
        assert reply.choices[0].finish_reason == "length"
        # 42 is what transformers counts for this message in our template.
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (42, 7)

    async def test_a_stop_string_ends_the_text_and_the_work(self, engine, client):
        text = (await chat(client, COUNT, max_tokens=16)).choices[0].message.content
        stop = text[-9:-4]
        long = {"max_tokens": 1900, "extra_body": {"ignore_eos": True}}
        (choice,) = (await chat(client, COUNT, stop=[stop], **long)).choices
        assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
        await engine.until_running(0)

    async def test_logprobs_spell_the_text(self, client):
        (choice,) = (await chat(client, COUNT, max_tokens=6, logprobs=True, top_logprobs=3)).choices
        tokens = choice.logprobs.content
        assert "".join(token.token for token in tokens) == choice.message.content
        for token in tokens:
            best, *others = token.top_logprobs
            assert (best.token, best.logprob) == (token.token, pytest.approx(token.logprob))
            assert len(others) == 2
            assert 0 >= best.logprob >= others[0].logprob >= others[1].logprob

    async def test_the_chosen_tokens_logprobs_alone(self, client):
        reply = await chat(client, "What is the capital of France?", logprobs=True)
        tokens = reply.choices[0].logprobs.content
        text = "".join(token.token for token in tokens).removesuffix("<|im_end|>")
        assert text == reply.choices[0].message.content
        assert all(token.logprob <= 0 and not token.top_logprobs for token in tokens)

    async def test_a_seed_repeats_a_sample_and_choices_differ(self, client):
        async def sample(**fields):
            reply = await chat(client, "Invent a word.", temperature=1.5, max_tokens=8, **fields)
            return [choice.message.content for choice in reply.choices]

        await sample(seed=1)  # From here on, the same part of the prompt is cached.
        assert await sample(seed=2**40) == await sample(seed=2**40)
        assert len(set(await sample(seed=3, n=2))) == 2

    async def test_logit_bias(self, client):
        reply = await chat(client, "Hello", max_tokens=3, logit_bias={"39": 100})
        assert reply.choices[0].message.content == "777"

    async def test_characters_of_several_tokens_arrive_whole(self, client):
        schema = {"name": "word", "schema": {"enum": ["é🦀語"]}}
        shape = {"type": "json_schema", "json_schema": schema}
        stream = await chat(client, "A word?", stream=True, response_format=shape)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        assert json.loads(text) == "é🦀語"

    @pytest.mark.parametrize("stream", [True, False])
    async def test_hanging_up_frees_the_engine(self, engine, client, stream):
        await check_hang_up(engine, client, stream)

    @pytest.mark.parametrize("stream", [True, False])
    async def test_an_over_long_prompt_is_a_400(self, client, stream):
        with pytest.raises(openai.BadRequestError) as caught:
            await chat(client, "word " * 9000, stream=stream)
        assert caught.value.code == "context_length_exceeded"

    @pytest.mark.parametrize("stream", [True, False])
    async def test_a_bad_grammar_is_a_400_and_the_engine_stays_in_use(self, engine, stream):
        # Unchecked, so that the refusal is the engine's own.
        async with engine.client(middleware={"constraints": {"compile_seconds": 0}}) as client:
            bad = {"structured_outputs": {"grammar": "root ::= nowhere"}}
            with pytest.raises(openai.BadRequestError):
                await chat(client, "Hello", stream=stream, extra_body=bad)
            assert (await chat(client, "Hello", max_tokens=1)).usage.completion_tokens == 1

    async def test_a_json_schema(self, client):
        await check_schema(client)

    async def test_a_forced_call(self, client):
        await check_call(client)

    async def test_a_named_call(self, client):
        await check_call(
            client, tool_choice={"type": "function", "function": {"name": "get_weather"}}
        )

    async def test_the_demos_question(self, engine):
        await ask_the_time(engine, self.question)


class Tags:
    """For engines that take structural tags and report their cache."""

    first_order = 1
    """Which order meets the engine fresh; vLLM's first constrained request picks its backend."""

    async def test_constraints_of_every_kind_in_both_orders(self, client):
        for check in SEQUENCE[:: self.first_order] + SEQUENCE[:: -self.first_order]:
            await check(client)

    async def test_the_cache_covers_the_whole_round_before_a_resumed_one(self, engine):
        async def ask(tag, padding, **fields):
            """The tag comes first, so that no earlier request shares a block with this one."""
            request = demo.request(demo.QUESTION) | fields
            request["messages"].insert(0, {"role": "system", "content": tag + " a" * padding})
            return (await client.chat.completions.create(**request)).usage

        async with engine.client(**demo.MCP) as client:
            unpadded = (await ask("1", 0, max_tokens=1)).prompt_tokens
            # vLLM counts whole blocks of 128, so one is made to end 16 tokens into the call.
            padding = -(unpadded + 16) % 128
            usage = await ask("2", padding)
        assert usage.prompt_tokens_details.cached_tokens >= unpadded + padding + 16


async def check_salt(client):
    """Only the same salt finds a prompt cached, and a priority is taken without a flag."""

    async def cached(**fields):
        reply = await chat(client, f"{salt} {COUNT * 12}", max_tokens=1, extra_body=fields)
        # Earlier tests have left the template's opening in the cache.
        return reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 2

    salt = uuid4().hex
    asked = [{"cache_salt": salt}, {"cache_salt": salt, "priority": -3}, {"cache_salt": "b"}, {}]
    assert [await cached(**fields) for fields in asked] == [False, True, False, False]
