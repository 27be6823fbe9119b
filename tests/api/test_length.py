"""A `max_tokens` of zero, and one beyond the context."""

import openai
import pytest
import pytest_asyncio

from tests.api.rig import LEDGER, rigged, shared_loop, think, user
from tests.backends.test_chat import HI, delta, ending, proxy, upstream  # noqa: F401
from tests.harness import ASK

CONTEXT = 8192


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    tables = {"mcp": {"servers": {"ledger": LEDGER | {"attach": "on_request"}}}}
    async with rigged(tmp_path_factory.mktemp("rig"), **tables) as rig:
        yield rig


@shared_loop
async def test_no_tokens_warms_the_cache_with_the_whole_prompt(rig):
    body = {"beta": True, "tools": [{"type": "mcp_toolset", "mcp_server_name": "ledger"}]}
    message = await rig.message(think("Hm.") + "Noon.", max_tokens=0, **body)
    warmed = rig.worker.requests[-1]
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert (message.usage.output_tokens, warmed.sampling.max_tokens) == (0, 1)
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(warmed.ids)
    await rig.message("Noon.", **body)
    assert rig.worker.requests[-1].ids == warmed.ids


@shared_loop
async def test_echo_with_no_tokens_gives_the_prompts_back(rig):
    body = {"model": "m", "prompt": ["High", "Low"], "echo": True, "max_tokens": 0}
    rig.worker.queue(*["water"] * 4)
    whole = await rig.openai.completions.create(**body)
    chunks = [chunk async for chunk in await rig.openai.completions.create(**body, stream=True)]
    for choices in whole.choices, [chunk.choices[0] for chunk in chunks]:
        found = sorted((choice.text, choice.finish_reason) for choice in choices)
        assert found == [("High", "length"), ("Low", "length")]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (7, 0)


@shared_loop
async def test_a_limit_beyond_the_context_is_lowered_with_a_warning(rig):
    chat = rig.openai.chat.completions.with_raw_response
    rig.worker.queue(*["Noon."] * 4)
    for raw in (
        await chat.create(model="m", messages=ASK, max_tokens=32000),
        await chat.create(model="m", messages=ASK, max_completion_tokens=32000),
        await rig.openai.responses.with_raw_response.create(input=ASK, max_output_tokens=32000),
    ):
        room = CONTEXT - len(rig.worker.requests[-1].ids)
        assert raw.headers["x-proxy-warning"].endswith(f"room left in the context, {room}")
    assert [each.sampling.max_tokens for each in rig.worker.requests[-3:]] == [room] * 3
    exact = await chat.create(model="m", messages=ASK, max_tokens=room)
    assert "x-proxy-warning" not in exact.headers


@shared_loop
async def test_it_is_refused_where_almost_no_room_is_left_and_on_completions(rig):
    full = {"model": "m", "messages": [user("x" * (CONTEXT - 100))]}
    for create, body, param in (
        (rig.openai.chat.completions.create, full, "max_tokens"),
        (rig.openai.chat.completions.create, full, "max_completion_tokens"),
        (rig.openai.completions.create, {"model": "m", "prompt": "a"}, "max_tokens"),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            await create(**body, **{param: 32000})
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", param)
    rig.worker.queue("Noon.")
    assert (await rig.openai.chat.completions.create(**full, max_tokens=9)).choices


def too_large(prompt):
    return 400, (
        "'max_tokens' is too large: 9000. This model's maximum context length is 4096 tokens and "
        f"your request has {prompt} input tokens (9000 > 4096 - {prompt})."
    )


async def test_a_chat_upstreams_refusal_tells_the_room(upstream):  # noqa: F811
    upstream.replies += too_large(96), [delta(content="Noon."), *ending()], too_large(4090)
    async with proxy(upstream) as client:
        create = client.chat.completions.with_raw_response.create
        lowered = await create(model="m", messages=HI, max_tokens=9000)
        with pytest.raises(openai.BadRequestError, match="4090 input tokens"):
            await create(model="m", messages=HI, max_tokens=9000)
        empty = await client.post(
            "/messages", cast_to=object, body={"model": "m", "messages": HI, "max_tokens": 0}
        )
    assert lowered.headers["x-proxy-warning"].endswith("context, 4000")
    assert (empty["content"], empty["stop_reason"]) == ([], "max_tokens")
    assert [body["max_tokens"] for body in upstream.bodies] == [9000, 4000, 9000, 1]
