"""An attachment in a history never ends a conversation. One in the user's new message may."""

import base64
import json

import aiohttp
import pytest
import pytest_asyncio

from tests.api.rig import assistant, rigged, shared_loop, user
from tests.backends.test_chat import proxy, upstream  # noqa: F401

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(16)).decode()
URL = f"data:image/png;base64,{PNG}"
PDF = "data:application/pdf;base64,JVBERg=="
PARTS = {
    "chat/completions": [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "file", "file": {"file_data": PDF}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "hologram"},
    ],
    "responses": [
        {"type": "input_image", "image_url": URL},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "input_file", "file_data": PDF},
        {"type": "input_file", "file_url": "https://a.test/b.pdf"},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}},
        {"type": "document", "source": {"type": "url", "url": "https://a.test/b.pdf"}},
        {"type": "container_upload", "file_id": "file_1"},
    ],
}
EVERY = [(api, part) for api, parts in PARTS.items() for part in parts]
IMAGE, FILE = PARTS["chat/completions"][:2]


def text(api, words):
    return {"type": "input_text" if api == "responses" else "text", "text": words}


def looked(api, content, id="c1"):
    """A call, and its result."""
    if api == "responses":
        call = {"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": id, "output": content}]
    if api == "messages":
        use = {"type": "tool_use", "id": id, "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": id, "content": content}
        return [assistant([use]), user([result])]
    call = {"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": id, "content": content}
    return [{"role": "assistant", "tool_calls": [call]}, result]


async def post(url, api, history, headers=None, **fields):
    """The status, the warnings and the body."""
    body = {"model": "m", "input" if api == "responses" else "messages": history}
    body |= ({"max_tokens": 4000} if api == "messages" else {}) | fields
    address = f"{str(url).rstrip('/').removesuffix('/v1')}/v1/{api}"
    async with (
        aiohttp.ClientSession(headers=headers) as http,
        http.post(address, json=body) as reply,
    ):
        return reply.status, reply.headers.get("x-proxy-warning", ""), await reply.json()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("attachments")) as rig:
        rig.worker.respond = lambda _: "Ok."
        yield rig


@shared_loop
@pytest.mark.parametrize(("api", "part"), EVERY)
async def test_a_note_stands_for_any_part_of_a_history(rig, api, part):
    content = [text(api, "Before"), part, text(api, "After")]
    for history in (
        [user("Look."), *looked(api, content)],
        [user(content), assistant("Hm."), user("And?")],
        [user("Draw."), assistant(content), user("And?")],
        # The message was refused, and the client kept it.
        [user(content), user("Never mind.")],
        [user("Look."), *looked(api, "See below."), user(content)],
    ):
        status, warnings, body = await post(rig.url, api, history)
        assert status == 200, body
        note = rig.prompt.partition("Before\n[The ")[2].partition(".]\nAfter")
        assert " here is left out: " in note[0] and note[1]
        assert "a note stands for 1 " in warnings


@shared_loop
@pytest.mark.parametrize(("api", "part"), EVERY)
async def test_a_new_message_is_refused(rig, api, part):
    history = [user("Hi"), assistant("Hi."), user([text(api, "See"), part])]
    status, _, body = await post(rig.url, api, history)
    assert status == 400
    assert "Could not process " in body["error"]["message"]
    if part["type"] in ("image", "document"):
        assert body["error"]["message"].startswith(f"messages.2.content.1.{part['type']}: ")


@shared_loop
async def test_a_prompt_with_a_note_grows_and_is_counted(rig):
    history = [user("Look."), *looked("messages", PARTS["messages"][:1])]
    *_, reply = await post(rig.url, "messages", history)
    first = rig.worker.requests[-1]
    *_, count = await post(rig.url, "messages/count_tokens", history)
    assert count["input_tokens"] == len(first.ids)
    await post(rig.url, "messages", [*history, assistant(reply["content"]), user("And?")])
    seen = first.ids + first.output
    assert rig.worker.requests[-1].ids[: len(seen)] == seen


def sent(body):
    dumped = json.dumps(body["messages"])
    return dumped.count(PNG), dumped.count(PDF)


@pytest.mark.parametrize(
    "refusal",
    [
        (400, "theirs is not a multimodal model"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
        (404, "No endpoints found that support image input"),
    ],
)
async def test_an_upstream_that_refuses_is_asked_without(upstream, refusal):  # noqa: F811
    async with proxy(upstream) as client:
        for turn, (api, parts) in enumerate(PARTS.items()):
            history = [*[user("Look.")] * (turn + 1), *looked(api, parts[:1])]
            upstream.replies, upstream.bodies = [refusal], []
            status, warnings, _ = await post(client.base_url, api, history)
            assert (status, "refused it" in warnings) == (200, True)
            # The next turn does not offer it again, and reads the same.
            await post(client.base_url, api, [*history, assistant("Hm."), user("And?")])
            assert [sent(body)[0] for body in upstream.bodies] == [1, 0, 0]
            assert upstream.bodies[2]["messages"][:-2] == upstream.bodies[1]["messages"]

            upstream.replies = [refusal]
            status, _, body = await post(client.base_url, api, [user(parts[:1])])
            assert status == 400 and "Could not process image" in body["error"]["message"]


async def test_an_upstream_loses_no_more_than_it_must(upstream):  # noqa: F811
    api = "chat/completions"
    history = [user([IMAGE, FILE]), *looked(api, [IMAGE, IMAGE])]
    async with proxy(upstream) as client:
        upstream.replies = [(400, "No.")] * 5
        status, _, body = await post(client.base_url, api, history)
        assert (status, body["error"]["message"]) == (400, "The worker refused the request: No.")
        assert [*map(sent, upstream.bodies)] == [(3, 1), (3, 0), (2, 0), (1, 0), (0, 0)]
        # That refusal was about something else, so nothing is held against the attachments.
        assert (await post(client.base_url, api, history))[:2] == (200, "")
        assert sent(upstream.bodies[-1]) == (3, 1)


async def test_an_upstream_can_be_declared_blind(upstream):  # noqa: F811
    api = "chat/completions"
    async with proxy(upstream, images={"enabled": False}) as client:
        assert (await post(client.base_url, api, [user([IMAGE])]))[0] == 400
        assert (await post(client.base_url, api, [user("Look."), *looked(api, [IMAGE])]))[0] == 200
    assert [*map(sent, upstream.bodies)] == [(0, 0)]
