"""What Open Responses asks for beyond OpenAI's SDK. The rig checks every event against it."""

import json

import pytest
import pytest_asyncio

from proxy.testing import Reply
from tests.api.rig import CITY, rigged, shared_loop
from tests.harness import call
from tests.open_responses import check_body, check_event, needs_specification

pytestmark = shared_loop
TOOLS = [{"type": "function", "name": name} for name in ("rain", "wind")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    model = {"aliases": ["other"], "sampling": {"temperature": 0.6, "top_p": 0.9}}
    server = {"keep_alive_interval": 0.05}
    async with rigged(tmp_path_factory.mktemp("open"), model=model, server=server) as rig:
        yield rig


async def created(rig, reply="Hi.", **body):
    rig.worker.queue(reply)
    raw = await rig.openai.responses.with_raw_response.create(
        **{"model": "m", "input": "Hi"} | body
    )
    return raw.http_response.json()


@needs_specification
async def test_the_check_itself_finds_faults(rig):
    response = await created(rig)
    with pytest.raises(AssertionError, match="temperature"):
        check_body(response | {"temperature": None})
    event = {"type": "response.reasoning_text.delta", "sequence_number": 3, "delta": "Hm"}
    with pytest.raises(AssertionError, match="item_id"):
        check_event(event)


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ({}, [0.6, 0.9, 0, 0]),
        ({"model": "other"}, [0.6, 0.9, 0, 0]),
        ({"temperature": None}, [0.6, 0.9, 0, 0]),
        ({"temperature": 0, "top_p": 0.5, "extra_body": {"presence_penalty": 1}}, [0, 0.5, 1, 0]),
    ],
)
async def test_sampling_is_echoed_as_it_was_used(rig, body, numbers):
    response = await created(rig, **body)
    keys = "temperature", "top_p", "presence_penalty", "frequency_penalty"
    assert [response[key] for key in keys] == numbers
    assert rig.sampling.temperature == numbers[0]


async def test_tools_formats_and_hints_are_echoed_whole(rig):
    shape = {"type": "json_schema", "schema": CITY}
    hints = {"prompt_cache_key": "k", "safety_identifier": 7, "service_tier": "flex"}
    response = await created(rig, '{"city": "Oslo"}', tools=TOOLS, text={"format": shape}, **hints)
    assert response["tools"][0] == TOOLS[0] | dict.fromkeys(["description", "parameters", "strict"])
    rest = {"name": "output", "description": None, "strict": False}
    assert response["text"]["format"] == shape | rest
    assert [response[key] for key in hints] == ["k", None, "default"]


@pytest.mark.parametrize(
    ("mode", "echoed", "called"),
    [({}, "auto", ["rain"]), ({"mode": None}, "auto", ["rain"]), ({"mode": "none"}, "none", [])],
)
async def test_allowed_tools_take_every_mode_or_none(rig, mode, echoed, called):
    choice = {"type": "allowed_tools", "tools": TOOLS[:1]}
    reply = call("rain") + "\n" + call("wind")
    response = await created(rig, reply, tools=TOOLS, tool_choice=choice | mode)
    assert response["tool_choice"] == choice | {"mode": echoed}
    assert [x["name"] for x in response["output"] if x["type"] == "function_call"] == called


@pytest.mark.parametrize("written", [0, 4])
async def test_a_silence_is_broken_by_an_event(rig, written):
    rig.worker.queue(reply := Reply("High water", hold_at=written))
    events = []
    async with rig.openai.responses.stream(model="m", input="Hi") as stream:
        async for event in stream:
            events.append(event)
            if reply.held.is_set() and all(x.type == "response.in_progress" for x in events[-3:]):
                reply.release()
        assert (await stream.get_final_response()).output_text == "High water"
    assert [event.sequence_number for event in events] == list(range(len(events)))


async def test_a_failed_stream_is_done_too(rig):
    rig.worker.queue(Reply("High water", break_at=4), Reply(refuse=400))
    create = rig.openai.responses.with_streaming_response.create
    async with create(model="m", input="Hi", stream=True) as raw:
        *_, failed, done = [line async for line in raw.iter_lines() if line.startswith("data: ")]
    assert json.loads(failed.removeprefix("data: "))["type"] == "response.failed"
    assert done == "data: [DONE]"
