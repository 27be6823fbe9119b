"""`continuous_usage_stats`: the usage so far, on every chunk."""

from proxy.testing import Reply
from tests.backends.test_chat import HI, delta, ending, proxy, upstream  # noqa: F401
from tests.harness import call, stack
from tests.mcp.servers import old

OPTIONS = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


async def test_each_chunk_counts_its_own_choice(model):
    async with stack(model, respond=lambda _: "Noon.") as s:
        body = {"model": "m", "prompt": ["High", "Low"]} | OPTIONS
        *chunks, total = [chunk async for chunk in await s.client.completions.create(**body)]
    for index, prompt in enumerate([4, 3]):
        text = ""
        for chunk in (chunk for chunk in chunks if chunk.choices[0].index == index):
            text += chunk.choices[0].text  # A token is a character, and one more ends the reply.
            assert chunk.usage.prompt_tokens == prompt
            assert chunk.usage.completion_tokens in (len(text), 6)
        assert (text, chunk.usage.total_tokens) == ("Noon.", prompt + 6)
    assert total.usage.total_tokens == 19


async def test_the_count_runs_on_through_thoughts_and_mcp_rounds(model):
    first, last = "<think>Hm.</think>" + call("add", numbers=[1]), Reply("One, I say.", hold_at=",")
    async with stack(model, first, last, mcp={"servers": {"old": old(required=True)}}) as s:
        usages, text = [], ""
        async for chunk in await s.chat(**OPTIONS):
            usages.append(chunk.usage)
            text += "".join(choice.delta.content or "" for choice in chunk.choices)
            if text == "One,":
                midway = chunk.usage
                last.release()
        one, two = s.worker.requests
    assert midway.prompt_tokens == len(one.ids) + len(two.ids)
    assert midway.completion_tokens == len(one.output) + 4
    assert midway.completion_tokens_details.reasoning_tokens == 5
    totals = [usage.total_tokens for usage in usages]
    assert totals == sorted(totals) and usages[-2] == usages[-1]


async def test_a_chat_upstream_tells_its_usage_only_at_the_end(upstream):  # noqa: F811
    usage = {"usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    upstream.replies.append([delta(content="Noon.") | usage, *ending()])
    async with proxy(upstream) as client:
        stream = await client.chat.completions.create(model="m", messages=HI, **OPTIONS)
        chunks = [chunk async for chunk in stream]
    assert "only at the end" in stream.response.headers["x-proxy-warning"]
    assert [chunk.usage.total_tokens for chunk in chunks[-2:]] == [5, 5]
