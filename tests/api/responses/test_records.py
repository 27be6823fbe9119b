import hashlib
import json

import openai
import pytest
import pytest_asyncio
from openai.types.responses import ResponseItemList

from proxy.config.store import StoreSettings
from proxy.store import open_store
from tests.api.rig import assistant, rigged, shared_loop, think, user
from tests.harness import call

pytestmark = shared_loop

ALICE = hashlib.sha256(b"proxy caller\0alice").hexdigest()[:32]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    settings = {"server": {"api_keys": ["alice", "bob"]}, "limits": {"body_mb": 0.005}}
    async with rigged(tmp_path_factory.mktemp("rig"), **settings) as rig:
        yield rig


async def test_a_response_is_stored_before_it_completes(rig):
    rig.worker.queue("Hello.")
    stream = await rig.openai.responses.create(model="m", input="Hi", stream=True)
    async for event in stream:
        if event.type == "response.completed":
            stored = await rig.openai.responses.retrieve(event.response.id)
    assert stored.to_dict() == event.response.to_dict()


async def test_a_conversation_goes_on_without_its_instructions_or_its_ancestors(rig):
    first = await rig.create(think("Greet.") + "Hello.", input="I am Ann.", instructions="Rhyme.")
    second = await rig.stream("Ann.", input="Who am I?", previous_response_id=first.id)
    await rig.openai.responses.delete(first.id)
    third = await rig.create("Yes.", input="Sure?", previous_response_id=second.id, store=False)
    assert third.previous_response_id == second.id
    places = [rig.prompt.index(text) for text in ("I am Ann.", "Hello.", "Who am I?", "Sure?")]
    assert places == sorted(places)
    assert "Rhyme." not in rig.prompt
    for gone in first.id, third.id, "resp_unknown":
        for operation in rig.openai.responses.retrieve, rig.openai.responses.delete:
            with pytest.raises(openai.NotFoundError):
                await operation(gone)
        with pytest.raises(openai.BadRequestError) as refusal:
            await rig.create(input="Hi", previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"


async def test_another_key_sees_nothing(rig):
    mine = await rig.create("Secret.", input="Hi")
    bob = rig.openai.with_options(api_key="bob").responses
    reference = [{"type": "item_reference", "id": mine.output[0].id}]
    for attempt in (
        lambda: bob.retrieve(mine.id),
        lambda: bob.delete(mine.id),
        lambda: bob.input_items.list(mine.id),
        lambda: bob.create(model="m", input="Hi", previous_response_id=mine.id),
        lambda: bob.create(model="m", input=reference),
    ):
        with pytest.raises(openai.APIStatusError, match="There is no response"):
            await attempt()
    assert (await rig.openai.responses.retrieve(mine.id)).output_text == "Secret."


async def test_references_stand_for_stored_items(rig):
    first = await rig.create(think("Greet.") + "Hello.", input="Hi")
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    await rig.create("Ok.", input=[user("Hi"), *references, user("And?")])
    assert think("Greet.") + "Hello." in rig.prompt
    for unknown in first.output[1].id + "0", "msg_foreign":
        with pytest.raises(openai.BadRequestError) as refusal:
            await rig.create(input=[user("Hi"), {"id": unknown}])
        assert refusal.value.param == "input[1].id"


async def test_stored_input_cannot_outgrow_the_limit_on_a_body(rig):
    first = await rig.create("a" * 1500, input="b" * 4000)
    for body in {"previous_response_id": first.id}, {"input": [{"id": first.output[0].id}] * 4}:
        with pytest.raises(openai.BadRequestError, match="body_mb"):
            await rig.create(**{"input": "Hi"} | body)


async def test_input_items_come_in_pages(rig):
    tools = [{"type": "function", "name": "clock"}]
    twins = [user("0") | {"id": "msg_x"}, assistant("1") | {"id": "msg_x"}, user("2")]
    first = await rig.create(call("clock"), input=twins, tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "noon"}
    second = await rig.create("Noon.", input=[result], previous_response_id=first.id)
    listing = rig.openai.responses.input_items
    oldest_first = [item async for item in listing.list(second.id, limit=2, order="asc")]
    assert [item.content[0].text for item in oldest_first[:3]] == ["0", "1", "2"]
    assert [item.type for item in oldest_first[3:]] == ["function_call", "function_call_output"]
    raw = await listing.with_raw_response.list(second.id)
    page = ResponseItemList.model_validate(raw.http_response.json())
    assert [item.id for item in page.data] == [item.id for item in reversed(oldest_first)]
    for query in {"limit": 0}, {"order": "up"}, {"after": "msg_unknown"}:
        with pytest.raises(openai.BadRequestError):
            await listing.list(second.id, **query)


async def test_a_store_that_is_down_fails_only_those_who_need_it(tmp_path):
    async with rigged(tmp_path, store={"path": str(tmp_path)}) as rig:
        assert (await rig.response("Ok.", store=False)).status == "completed"
        assert (await rig.message("Ok.")).stop_reason == "end_turn"
        with pytest.raises(openai.InternalServerError, match="store: false"):
            await rig.create("Ok.", input="Hi")
        with pytest.raises(openai.APIError, match="store: false"):
            await rig.stream("Ok.", input="Hi")


async def test_version_1_is_read_and_version_2_written(tmp_path):
    old, newer = "resp_" + "a" * 32, "resp_" + "b" * 32
    said = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed"}
    said["content"] = [{"type": "output_text", "text": "Hello, Ann.", "annotations": []}]
    record = {"version": 1, "response": {"id": old, "output": [said]}, "input": [user("I am Ann.")]}
    store = open_store(StoreSettings(path=tmp_path / "store.db"))
    await store.put(ALICE, "response", old, json.dumps(record).encode())
    await store.put(ALICE, "response", newer, json.dumps(record | {"version": 3}).encode())
    async with rigged(tmp_path, store={"path": str(tmp_path / "store.db")}) as rig:
        response = await rig.create("Ann.", input=[user("Who?")], previous_response_id=old)
        assert "I am Ann." in rig.prompt and "Hello, Ann." in rig.prompt
        with pytest.raises(openai.InternalServerError, match="cannot read"):
            await rig.openai.responses.retrieve(newer)
    assert json.loads(await store.get(ALICE, "response", response.id)) == {
        "version": 2,
        "response": response.to_dict(),
        "input": [user("I am Ann."), said, user("Who?")],
    }
    await store.aclose()
