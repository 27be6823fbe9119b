import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from proxy.testing import Reply
from tests.harness import ASK, TIDE, WIND, call, stack

THOUGHT = "<think>\nLook it up.\n</think>\n\n"


def reading(completion):
    return [
        (
            choice.finish_reason,
            getattr(choice.message, "reasoning_content", None),
            choice.message.content,
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
        )
        for choice in completion.choices
    ]


async def events(proxy, **fields):
    body = {"model": "m", "messages": ASK, "stream": True} | fields
    async with proxy.http.post("/v1/chat/completions", json=body) as reply:
        assert reply.content_type == "text/event-stream"
        *chunks, done = (await reply.text()).removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


@pytest.mark.parametrize("per_chunk", [1, 7, 1000])
async def test_a_reply_is_the_same_streamed_and_not(model, per_chunk):
    output = f"{THOUGHT}Checking ⚓.{call('get_tide', port='Cork')}\n{call('get_wind', port='Ayr')}"
    async with stack(model, respond=lambda _: Reply(output, per_chunk=per_chunk)) as proxy:
        whole = await proxy.chat(tools=[TIDE, WIND])
        streamed = await proxy.streamed(tools=[TIDE, WIND])
    calls = [("get_tide", '{"port": "Cork"}'), ("get_wind", '{"port": "Ayr"}')]
    assert reading(whole) == [("tool_calls", "Look it up.", "Checking ⚓.", calls)]
    assert reading(streamed) == reading(whole)
    ChatCompletion.model_validate(whole.model_dump())


async def test_chunks_are_valid_and_share_one_id(model):
    async with stack(model, THOUGHT + call("get_tide", port="Cork")) as proxy:
        chunks = await events(proxy, tools=[TIDE], stream_options={"include_usage": True})
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant"}
    assert not any("content" in c["choices"][0]["delta"] for c in chunks[:-1])
    assert [c["choices"][0]["finish_reason"] for c in chunks[-3:-1]] == [None, "tool_calls"]
    assert [chunk["usage"] is None for chunk in chunks[-2:]] == [True, False]
    assert chunks[-1]["choices"] == []


async def test_arguments_arrive_while_the_model_is_still_writing(model):
    reply = Reply(call("get_tide", port="Cork harbour"), hold_at="Cork")
    async with stack(model, reply) as proxy:
        arguments = ""
        async for chunk in await proxy.chat(tools=[TIDE], stream=True):
            for delta in chunk.choices[0].delta.tool_calls or ():
                arguments += delta.function.arguments
            if arguments == '{"port": "Cork':
                reply.release()
    assert arguments == '{"port": "Cork harbour"}'


async def test_a_call_cut_by_the_length_holds_only_what_was_written(model):
    output = call("get_tide", port="Cork")
    async with stack(model, output, output) as proxy:
        cut = len(proxy.worker.encode(output[: output.index("rk")]))
        whole = await proxy.chat(tools=[TIDE], max_completion_tokens=cut)
        streamed = await proxy.streamed(tools=[TIDE], max_tokens=cut)
    assert reading(whole) == [("length", None, None, [("get_tide", '{"port": "Co')])]
    assert reading(streamed) == reading(whole)


async def test_usage_is_exact(model):
    output = "<think>abc</think>Noon."
    async with stack(model, output, output) as proxy:
        await proxy.chat()
        usage = (await proxy.chat()).usage
        sent = proxy.worker.requests[1]
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(sent.ids), 11)
    assert usage.total_tokens == len(sent.ids) + 11
    assert usage.prompt_tokens_details.cached_tokens == sent.cached_tokens > 0
    assert usage.completion_tokens_details.reasoning_tokens == 5


async def test_sampling_parameters_reach_the_worker(model):
    asked = {"temperature": 0.5, "top_p": 0.25, "seed": 7, "presence_penalty": 1.5, "max_tokens": 9}
    async with stack(model, "Noon.") as proxy:
        await proxy.chat(**asked, logit_bias={"65": -100}, extra_body={"top_k": 3})
        sampling = proxy.worker.requests[0].sampling
    assert {name: getattr(sampling, name) for name in asked} == asked
    assert (sampling.logit_bias, sampling.top_k) == ({65: -100}, 3)


async def test_stop_strings_match_content_alone(model):
    async with stack(model, "<think>at noon</think>It is at noon, I think.") as proxy:
        reply = await proxy.chat(stop=["noon"])
    assert reading(reply) == [("stop", "at noon", "It is at ", [])]


async def test_logprobs(model):
    async with stack(model, "é!", "é!") as proxy:
        whole = await proxy.chat(logprobs=True, top_logprobs=1)
        streamed = await proxy.streamed(logprobs=True, top_logprobs=1)
    tokens = whole.choices[0].logprobs.content
    assert [(t.bytes, t.logprob) for t in tokens] == [([195], -0.5), ([169], -0.5), ([33], -0.5)]
    assert [len(token.top_logprobs) for token in tokens] == [1, 1, 1]
    assert streamed.choices[0].logprobs.content == tokens


async def test_choices_are_independent_runs(model):
    def respond(received):
        return f"<think>{received.sampling.seed}</think>" + "ab"[received.sampling.seed % 2]

    async with stack(model, respond=respond) as proxy:
        whole = await proxy.chat(n=3, seed=4)
        streamed = await proxy.streamed(n=3, seed=4)
        prompt = len(proxy.worker.requests[0].ids)
    assert reading(whole) == [
        ("stop", "4", "a", []),
        ("stop", "5", "b", []),
        ("stop", "6", "a", []),
    ]
    assert reading(streamed) == reading(whole)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 15)


async def test_reasoning_can_stay_in_content_or_take_another_name(model):
    settings = {"reasoning": {"field": "reasoning"}}
    async with stack(model, respond=lambda _: THOUGHT + "Noon.", middleware=settings) as proxy:
        renamed = (await proxy.chat()).choices[0].message
        inline = (await proxy.chat(extra_body={"separate_reasoning": False})).choices[0].message
    assert (renamed.reasoning, renamed.content) == ("Look it up.", "Noon.")
    assert (inline.model_extra, inline.content) == ({}, THOUGHT + "Noon.")


async def test_a_reply_can_be_sent_back_as_history(model):
    async with stack(model, THOUGHT + call("get_tide", port="Cork"), "Noon.") as proxy:
        message = (await proxy.chat(tools=[TIDE])).choices[0].message
        parts = [{"type": "text", "text": "12:00"}, {"type": "text", "text": "4.1 m"}]
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}
        await proxy.chat([*ASK, message.model_dump(), result], tools=[TIDE])
        prompt = proxy.worker.requests[1].text
    assert call("get_tide", port="Cork") in prompt
    assert "12:00\n4.1 m" in prompt


async def test_template_arguments_and_prefill_shape_the_prompt(model):
    async with stack(model, "Noon.", " noon.") as proxy:
        await proxy.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        begun = [*ASK, {"role": "assistant", "content": "It is at"}]
        reply = await proxy.chat(begun, extra_body={"continue_final_message": True})
        closed, prefilled = (request.text for request in proxy.worker.requests)
    assert closed.rstrip().endswith("</think>")
    assert prefilled.endswith("It is at")
    assert reply.choices[0].message.content == " noon."


async def test_a_field_that_nothing_uses_is_named_in_a_warning(model):
    async with stack(model, "Noon.") as proxy:
        body = {"model": "m", "messages": ASK, "mirostat\r\nx-evil: 1": 2, "unset": None}
        async with proxy.http.post("/v1/chat/completions", json=body) as reply:
            [warning] = reply.headers.getall("x-proxy-warning")
    assert reply.status == 200
    assert "mirostat" in warning and "unset" not in warning and "x-evil" not in reply.headers


async def test_models_and_aliases(model):
    async with stack(model, "Noon.", model_settings={"aliases": ["org/other"]}) as proxy:
        assert [card.id async for card in proxy.client.models.list()] == ["m", "org/other"]
        assert (await proxy.client.models.retrieve("org/other")).id == "org/other"
        reply = await proxy.client.chat.completions.create(model="org/other", messages=ASK)
    assert (reply.model, reply.choices[0].message.content) == ("org/other", "Noon.")


async def test_only_a_field_that_could_change_the_answer_is_warned_of(model):
    hints = {"user": "u", "prompt_cache_key": "k", "metadata": {"a": "b"}, "store": False}
    routes = {"/v1/chat/completions": {"messages": ASK}, "/v1/completions": {"prompt": "a"}}
    async with stack(model, respond=lambda _: "Noon.") as proxy:
        for route, body in routes.items():
            for extra, warning in [
                ({}, None),
                ({"store": True}, "unknown fields were ignored: store"),
            ]:
                async with proxy.http.post(
                    route, json={"model": "m"} | body | hints | extra
                ) as reply:
                    assert (reply.status, reply.headers.get("x-proxy-warning")) == (200, warning)
