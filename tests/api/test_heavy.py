"""Requests and replies with very many values. The fault benchmark measures their cost."""

import asyncio
import gc
import json

import aiohttp
import pytest
import pytest_asyncio

from proxy.core.aside import HEAVY
from proxy.core.encoding import encoded
from proxy.core.events import Logprob
from proxy.testing import Reply, write_model
from proxy.workers.adapter import Chunk, TokenLogprob
from proxy.workers.engines.base import DecodedChunks
from proxy.workers.transport.inbox import Inbox
from tests.api.rig import rigged, shared_loop, think, user
from tests.harness import call, stack
from tests.images.pictures import RED, image

pytestmark = shared_loop

CHAT = "chat/completions"
LIMITS = {"values": 150_000, "logprobs": 40_000}
ODD = [None, True, -1.5e300, 2**63, 'é"\\😀', {"": [{}], "logprobs": []}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heavy")
    settings = {"limits": LIMITS, "store": {"path": str(folder / "store.db")}}
    async with rigged(folder, model={"context_length": 2**20}, **settings) as rig:
        yield rig


async def post(rig, path, body):
    data = body if isinstance(body, str) else json.dumps({"model": "m"} | body, indent=1)
    url, headers = f"{rig.url}/v1/{path}", {"content-type": "application/json"}
    async with aiohttp.request("POST", url, data=data.encode(), headers=headers) as reply:
        return reply.status, await reply.json()


def members(count):
    return {f"key {at}": 1 for at in range(count)}


@pytest.mark.parametrize("api", [CHAT, "responses", "messages"])
async def test_many_parts_reach_the_model_in_order(rig, api):
    kind, field = ("input_text", "input") if api == "responses" else ("text", "messages")
    texts = [str(at) for at in range(18_000)]
    content = [{"type": kind, "text": text} for text in texts]
    rig.worker.queue("Fine.")
    status, reply = await post(rig, api, {field: [user(content)], "max_tokens": 9})
    assert status == 200 and "Fine." in json.dumps(reply)
    assert "\n".join(texts) in rig.prompt


async def test_a_heavy_body_keeps_its_values_also_in_the_store(rig):
    schema = {"type": "object", "default": {"odd": ODD * 6_000}}
    rig.worker.queue("Fine.")
    tools = [{"type": "function", "name": "f", "parameters": schema}]
    _, reply = await post(rig, "responses", {"input": "Hi", "tools": tools, "tool_choice": "none"})
    async with aiohttp.request("GET", f"{rig.url}/v1/responses/{reply['id']}") as stored:
        assert await stored.json() == reply and reply["tools"][0]["parameters"] == schema


@pytest.mark.parametrize(
    ("junk", "said"),
    [
        (json.dumps(members(55_000)), "count several times"),
        ("[" * 200 + '"a", ' * 60_000 + "0" + "]" * 200, "limits.nesting"),
        ("[" + '"a", ' * 60_000 + "]", "not valid JSON"),
        ("[" + '"a", ' * 60_000 + '"\\ud800"]', "not valid JSON"),
    ],
    ids=["wide", "deep", "comma", "surrogate"],
)
async def test_a_fault_in_a_heavy_body_is_named(rig, junk, said):
    status, reply = await post(rig, CHAT, f' {{"junk": {junk}}}')
    assert status == 400 and said in reply["error"]["message"]


async def test_a_long_text_is_the_same_json_when_written_in_pieces():
    value = {"a": [{"text": 'é"\\😀\n' * 150_000}, *ODD], "b": "x" * 2**18}
    plain, heavy = await encoded(value), HEAVY.set(True)
    try:
        assert await encoded(value) == plain and json.loads(plain) == value
    finally:
        HEAVY.reset(heavy)


async def test_thousands_of_old_images_each_leave_their_note(rig):
    rig.worker.queue("Fine.")
    history = [user([image(RED)] * 1001), {"role": "assistant", "content": "Red."}, user("So?")]
    assert (await post(rig, CHAT, {"messages": history}))[0] == 200
    assert rig.prompt.count("The image here is left out") == 1001


async def test_a_heavy_request_has_its_tools_written_as_any_other(rig):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": ODD}}}]
    rig.worker.queue("Fine.", "Fine.")
    body = {"messages": [user("Hi")], "tools": tools, "tool_choice": "auto"}
    assert (await post(rig, CHAT, body | {"user": "x" * 2**22}))[0] == 200
    heavy = rig.prompt
    assert (await post(rig, CHAT, body))[0] == 200
    assert rig.prompt == heavy and json.dumps(ODD, ensure_ascii=False) in heavy


@pytest.mark.parametrize(("logprobs", "most"), [((), 64), ([TokenLogprob(1, 0.0)], 8)])
async def test_other_tasks_run_while_a_backlog_of_tokens_is_read(logprobs, most):
    class Filled(Inbox):
        cancel = _reopen = lambda _: None

    inbox, ran = Filled(b""), asyncio.Event()
    inbox.waiting.extend([b"a"] * 1000)
    chunks = DecodedChunks(inbox, lambda _: Chunk([1], None, logprobs))
    asyncio.get_running_loop().call_soon(ran.set)
    sizes = [len((await chunks.read()).ids) for _ in range(2)]
    assert ran.is_set() and sizes == [most] * 2 and len(inbox.waiting) == 1000 - 2 * most


async def test_arguments_of_very_many_lists_reach_the_prompt_as_written(tmp_path):
    arguments = '{"a":[%s0]}' % ("[]," * 51_000)
    made = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c", "content": "done"}
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [made]}, result]
    async with stack(write_model(tmp_path, context_length=2**18), "Done.") as proxy:
        await proxy.chat(messages=messages)
        assert arguments in proxy.worker.requests[-1].text


async def test_attachments_are_counted_for_each_request_as_they_are_read(rig):
    def history(*counts):
        return {"messages": [*(user([{"type": "x"}] * n) for n in counts), user("Well?")]}

    rig.worker.queue("Fine.", "Fine.")
    assert [(await post(rig, CHAT, history(6000)))[0] for _ in range(2)] == [200, 200]
    body = history(6000, 6000)
    body["messages"].append({"role": "tool"})  # It lacks its call, but reading ends before it.
    status, reply = await post(rig, CHAT, body)
    assert status == 400 and "10,000 attachments" in reply["error"]["message"]


async def test_many_unknown_fields_are_ignored(rig):
    rig.worker.queue("Fine.")
    assert (await post(rig, CHAT, {"messages": [user("Hi")]} | members(55_000)))[0] == 200


async def test_a_long_unstreamed_reply_is_whole(rig):
    thought, text, values = "so " * 100 + "yes", "word " * 60 + "end", list(range(90))
    written = think(thought) + text + call("f", values=values) * 2
    rig.worker.queue(written, written)
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = await rig.openai.chat.completions.create(
        model="m", messages=[user("Hi")], tools=tools, n=2, logprobs=True, top_logprobs=1
    )
    for choice in reply.choices:
        assert (choice.message.reasoning_content, choice.message.content) == (thought, text)
        calls = choice.message.tool_calls
        assert [json.loads(each.function.arguments) for each in calls] == [{"values": values}] * 2
        assert "".join(each.token for each in choice.logprobs.content) == written


async def test_logprobs_that_a_reply_keeps_are_bounded(rig):
    body = {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 20}
    rig.worker.queue(*[Reply("a" * 2000, per_chunk=100)] * 2)
    status, reply = await post(rig, CHAT, body)
    assert status == 400 and "40000 logprobs (limits.logprobs)" in reply["error"]["message"]
    create = rig.openai.chat.completions.with_streaming_response.create
    async with create(model="m", stream=True, **body) as stream:
        assert (await stream.text()).count('"top_logprobs"') == 2000


async def test_a_stream_keeps_none_of_the_logprobs_that_it_has_sent(rig):
    rig.worker.queue(reply := Reply("a" * 600, per_chunk=10, hold_at=500))
    scored = 0
    async for chunk in await rig.openai.chat.completions.create(
        model="m", messages=[user("Hi")], stream=True, logprobs=True, top_logprobs=1
    ):
        scored += sum(len(x.logprobs.content) for x in chunk.choices if x.logprobs)
        if scored == 500 and not reply.released.is_set():
            kept = sum(type(each) is Logprob for each in gc.get_objects())
            reply.release()
    assert kept < 2 * 500


async def test_stored_logprobs_come_back_and_do_not_end_a_chain(rig):
    rig.worker.queue(Reply("a" * 900, per_chunk=100), "Fine.")
    _, first = await post(rig, "responses", {"input": "Hi", "top_logprobs": 20})
    async with aiohttp.request("GET", f"{rig.url}/v1/responses/{first['id']}") as stored:
        assert await stored.json() == first
    assert len(first["output"][0]["content"][0]["logprobs"]) == 900
    status, _ = await post(rig, "responses", {"input": "So?", "previous_response_id": first["id"]})
    assert status == 200 and "a" * 900 in rig.prompt
