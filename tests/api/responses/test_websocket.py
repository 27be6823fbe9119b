"""Responses over WebSocket, through OpenAI's SDK."""

import json

import pytest
import pytest_asyncio

from proxy.testing import Reply
from tests.api.rig import CITY, check_response_events, rigged, shared_loop
from tests.harness import call
from tests.open_responses import check_event

pytestmark = shared_loop

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
LAST = "error", "response.completed", "response.incomplete", "response.failed"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("rig"), model={"pool": {"resumes": 0}}) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def socket(rig):
    async with rig.openai.responses.connect(websocket_connection_options={"proxy": None}) as socket:
        yield socket


async def reply(socket):
    events = []
    while not events or events[-1]["type"] not in LAST:
        events.append((await socket.recv()).to_dict(warnings=False))
    if events[-1]["type"] != "error":
        check_response_events(events)
        for event in events:
            check_event(event)
    return events


async def turn(socket, **fields):
    """The response, or the error's event."""
    await socket.send({"type": "response.create", "model": "m", "store": False} | fields)
    last = (await reply(socket))[-1]
    return last.get("response", last)


def code(event):
    return event["status"], event["error"]["code"]


async def test_a_conversation_goes_on_without_the_store(rig, socket):
    rig.worker.queue(call("weather", city="Oslo"), "Sleet.")
    asked = len(rig.worker.requests)
    brief = [{"role": "developer", "content": "Be brief."}]
    warm = await turn(socket, generate=False, input=brief, tools=[WEATHER])
    assert (warm["status"], warm["output"], len(rig.worker.requests)) == ("completed", [], asked)
    first = await turn(socket, input="Weather?", previous_response_id=warm["id"], tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": first["output"][0]["call_id"]}
    second = await turn(
        socket, input=[result | {"output": "-2"}], previous_response_id=first["id"], tools=[WEATHER]
    )
    assert second["previous_response_id"] == first["id"]
    assert second["output"][0]["content"][0]["text"] == "Sleet."
    assert [rig.prompt.count(text) for text in ("Be brief.", "Weather?", "Oslo", "-2")] == [1] * 4
    with pytest.raises(Exception, match="There is no response"):
        await rig.openai.responses.retrieve(second["id"])


async def test_a_warm_up_needs_no_input(socket):
    assert (await turn(socket, generate=False, tools=[WEATHER]))["status"] == "completed"


async def test_stored_and_unstored_turns_follow_each_other(rig, socket):
    last = (await rig.create("One.", input="First")).id
    rig.worker.queue("Two.", "Three.")
    last = (await turn(socket, input="Second", previous_response_id=last))["id"]
    last = (await turn(socket, input="Third", previous_response_id=last, store=True))["id"]
    await rig.create("Four.", input="Fourth", previous_response_id=last)
    said = "First", "One.", "Second", "Two.", "Third", "Three.", "Fourth"
    assert [rig.prompt.count(text) for text in said] == [1] * 7


async def test_only_its_own_connection_knows_a_response(rig, socket):
    known = (await turn(socket, generate=False, input="A secret"))["id"]
    async with rig.openai.responses.connect(websocket_connection_options={"proxy": None}) as other:
        refused = await turn(other, input="Tell me", previous_response_id=known)
    assert code(refused) == (400, "previous_response_not_found")
    assert "id" in await turn(socket, generate=False, previous_response_id=known)


async def test_a_failed_turn_has_one_ending_and_forgets_what_it_continued(rig, socket):
    stray = [{"type": "function_call_output", "call_id": "none", "output": "?"}]
    rig.worker.queue(Reply("Cut short", break_at=3))
    for said, status in (stray, 400), ("Hi", "failed"):
        known = (await turn(socket, generate=False, input="Hello"))["id"]
        assert (await turn(socket, input=said, previous_response_id=known))["status"] == status
        again = await turn(socket, input="Hi", previous_response_id=known)
        assert code(again) == (400, "previous_response_not_found")


async def test_lanes_are_served_in_order_and_each_is_remembered(rig, socket):
    rig.worker.queue("Red.", "Blue.", "Still red.")
    for lane in "ab":
        await socket.response.create(model="m", input=lane, store=False, stream_id=lane)
    a, b = await reply(socket), await reply(socket)
    assert [event["stream_id"] for event in a + b] == ["a"] * len(a) + ["b"] * len(b)
    await turn(socket, input="And?", previous_response_id=a[-1]["response"]["id"], stream_id="c")
    assert "Red." in rig.prompt and "Blue." not in rig.prompt
    assert (await turn(socket, input=3, stream_id="d"))["stream_id"] == "d"
    for lane in range(16):
        await turn(socket, generate=False, stream_id=str(lane))
    forgotten = await turn(socket, input="And?", previous_response_id=b[-1]["response"]["id"])
    assert code(forgotten) == (400, "previous_response_not_found")


async def test_the_first_event_has_what_http_says_in_headers(rig, socket):
    rig.worker.queue("Hi.")
    await socket.send({"type": "response.create", "input": "Hi", "colour": "red"})
    first, *others = await reply(socket)
    assert first["headers"] == {
        "x-request-id": first["response"]["id"].removeprefix("resp_"),
        "x-proxy-warning": "not supported, and ignored: colour",
    }
    assert not any("headers" in event for event in others)


@pytest.mark.parametrize(
    ("message", "status", "named"),
    [
        ("", 400, "not valid JSON"),
        ("[]", 400, "JSON object"),
        ({"input": "Hi"}, 400, "response.create"),
        ({"type": "response.steer"}, 400, "response.create"),
        ({"type": "response.create", "stream_id": 1}, 400, "stream_id"),
        ({"type": "response.create", "generate": "no"}, 400, "generate"),
        ({"type": "response.create", "previous_response_id": []}, 400, "previous_response_id"),
        ({"type": "response.create", "input": "Hi", "background": True}, 400, "Background"),
        ({"type": "response.create", "input": "Hi", "model": "other"}, 404, "other"),
    ],
)
async def test_a_bad_message_is_refused_and_the_next_is_served(socket, message, status, named):
    await socket.send_raw(message if isinstance(message, str) else json.dumps(message))
    [event] = await reply(socket)
    assert event["status"] == status and named in event["error"]["message"]
    assert (await turn(socket, generate=False))["status"] == "completed"
