import pytest
from openai import BadRequestError

from proxy.testing import write_model
from tests.harness import stack


async def test_nothing_is_templated_or_parsed(model):
    async with stack(model, respond=lambda _: "<think>a</think>b") as proxy:
        whole = await proxy.client.completions.create(model="m", prompt="Once")
        chunks = await proxy.client.completions.create(model="m", prompt="Once", stream=True)
        streamed = "".join([chunk.choices[0].text async for chunk in chunks])
        sent = proxy.worker.requests[0]
    assert (sent.text, sent.sampling.max_tokens) == ("Once", 16)
    assert whole.choices[0].text == streamed == "<think>a</think>b"
    assert (whole.choices[0].finish_reason, whole.usage.prompt_tokens) == ("stop", 4)


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [([97, 98], ["AB"]), (["a", "bc"], ["A", "BC"]), ([[97], [98, 99]], ["A", "BC"])],
)
async def test_every_form_of_prompt(model, prompt, texts):
    async with stack(model, respond=lambda received: received.text.upper()) as proxy:
        reply = await proxy.client.completions.create(model="m", prompt=prompt, n=2)
    assert [choice.text for choice in reply.choices] == [text for text in texts for _ in "ab"]
    assert reply.usage.prompt_tokens == len("".join(texts))


async def test_echo_and_logprobs(model):
    async with stack(model, "bc", "bc") as proxy:
        echoed = await proxy.client.completions.create(model="m", prompt="a", echo=True)
        scored = await proxy.client.completions.create(model="m", prompt="a", logprobs=0)
    assert echoed.choices[0].text == "abc"
    assert scored.choices[0].logprobs.model_dump() == {
        "tokens": ["b", "c"],
        "token_logprobs": [-0.5, -0.5],
        "top_logprobs": [{"b": -0.5}, {"c": -0.5}],
        "text_offset": [0, 1],
    }


async def test_a_token_may_be_spelled_like_a_field(tmp_path):
    async with stack(write_model(tmp_path, tokens=["index"]), "indexa") as proxy:
        scored = await proxy.client.completions.create(model="m", prompt="a", logprobs=0)
    assert scored.choices[0].logprobs.top_logprobs == [{"index": -0.5}, {"a": -0.5}]


async def test_refusals_name_the_field(model):
    cases = [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        ({"prompt": ["a"] * 17, "n": 2}, "n"),
    ]
    async with stack(model) as proxy:
        for fields, param in cases:
            with pytest.raises(BadRequestError) as refusal:
                await proxy.client.completions.create(model="m", **fields)
            assert refusal.value.param == param, fields
        assert proxy.worker.requests == []
