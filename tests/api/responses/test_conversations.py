import asyncio
import re

import openai
import pytest
import pytest_asyncio
from openai.types.conversations import Conversation, ConversationItemList

from proxy.testing import Reply
from tests.api.responses.test_chains import page, stored
from tests.api.responses.test_mcp import CLOCK, GUARDED, answer
from tests.api.rig import LEDGER, assistant, kinds, rigged, shared_loop, think, user
from tests.harness import call, stack
from tests.redis_server import redis_server, redis_servers  # noqa: F401

pytestmark = shared_loop


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    async with rigged(
        folder,
        model={"context_length": 100_000},
        store={"path": str(folder / "store.db")},
        limits={"messages": 60, "body_mb": 0.05},
        mcp={"servers": {"ledger": LEDGER | {"attach": "on_request"}}},
    ) as rig:
        rig.path, rig.api = folder / "store.db", rig.openai.conversations
        yield rig


async def begin(rig, *items):
    return (await rig.api.create(items=items)).id


async def items_of(api, key, **query):
    return [item async for item in api.items.list(key, **{"order": "asc"} | query)]


async def texts_of(api, key, **query):
    return [item.content[0].text for item in await items_of(api, key, **query)]


async def test_a_conversation_is_created_read_updated_and_deleted(rig):
    raw = await rig.api.with_raw_response.create(metadata={"topic": "tides"}, items=[user("Hi")])
    made = Conversation.model_validate(raw.http_response.json())
    assert made.metadata == {"topic": "tides"}
    assert (await rig.api.retrieve(made.id)).to_dict() == made.to_dict()
    for metadata in {"port": "Tromsø"}, None:
        updated = await rig.api.update(made.id, metadata=metadata)
        assert updated.to_dict() == made.to_dict() | {"metadata": metadata or {}}
        assert await rig.api.retrieve(made.id) == updated
    assert await texts_of(rig.api, made.id) == ["Hi"]
    gone = await rig.api.delete(made.id)
    assert gone.to_dict() == {"id": made.id, "object": "conversation.deleted", "deleted": True}
    with pytest.raises(openai.NotFoundError):
        await rig.api.retrieve(made.id)


async def test_items_are_added_read_paged_and_deleted(rig):
    key = await begin(rig, user("p0") | {"id": "msg_own"}, assistant("p1"))
    for batch in (
        [user("p2") | {"id": "msg_own"}, user("p3")],
        [user(f"p{n}") for n in range(4, 24)],
    ):
        raw = await rig.api.items.with_raw_response.create(key, items=batch)
        added = ConversationItemList.model_validate(raw.http_response.json())
        assert [item.content[0].text for item in added.data] == [x["content"] for x in batch]
    texts, items = [f"p{n}" for n in range(24)], await items_of(rig.api, key, limit=5)
    ids = [item.id for item in items]
    assert ids[0] == "msg_own" and len(set(ids)) == 24 and ids[4:] == [x.id for x in added.data]
    assert await texts_of(rig.api, key, order="desc", limit=7) == texts[::-1]
    assert await texts_of(rig.api, key, after=ids[20]) == texts[21:]
    raw = await rig.api.items.with_raw_response.list(key)
    newest = ConversationItemList.model_validate(raw.http_response.json())
    assert (newest.first_id, newest.last_id, newest.has_more) == (ids[23], ids[4], True)
    assert await rig.api.items.retrieve(ids[1], conversation_id=key) == items[1]

    for place in 23, 2, 0:
        assert (await rig.api.items.delete(ids.pop(place), conversation_id=key)).id == key
        assert f'"{texts.pop(place)}"' not in stored(rig.path)
        assert await texts_of(rig.api, key) == texts
    for operation in rig.api.items.retrieve, rig.api.items.delete:
        with pytest.raises(openai.NotFoundError, match="no item 'msg_own'"):
            await operation("msg_own", conversation_id=key)
    for query in {"limit": 101}, {"order": "up"}, {"after": "msg_own"}:
        with pytest.raises(openai.BadRequestError):
            await rig.api.items.list(key, **query)


async def test_turns_go_on_from_the_items_and_add_to_them(rig):
    key = await begin(rig, user("I am Ann."))
    turn = {"input": "Time?", "tools": [CLOCK], "instructions": "Rhyme."}
    first = await rig.create(think("Look.") + call("clock"), conversation=key, **turn)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "12:00"}
    second = await rig.stream("Noon.", input=[result], conversation={"id": key}, store=False)
    assert first.conversation.id == second.conversation.id == key
    assert re.search("(?s)I am Ann.*Time.*clock.*12:00", rig.prompt) and "Rhyme" not in rig.prompt
    raw = await rig.api.items.with_raw_response.list(key, order="asc")
    items = ConversationItemList.model_validate(raw.http_response.json()).data
    assert kinds(items[2:5]) == ["reasoning", "function_call", "function_call_output"]
    assert [x.id for x in (*items[2:4], *items[5:])] == [x.id for x in first.output + second.output]

    counted = await rig.openai.responses.input_tokens.count(model="m", conversation=key, input="?")
    third = await rig.create("Yes.", input="?", conversation=key)
    assert counted.input_tokens == third.usage.input_tokens

    await rig.api.items.delete(items[3].id, conversation_id=key)
    last = await rig.create("Ok.", input="And?", conversation=key)
    assert "12:00" not in rig.prompt and "without its call" in rig.warnings
    await rig.api.delete(key)
    await rig.create("Ann.", input="Who am I?", previous_response_id=last.id)
    assert re.search("(?s)I am Ann.*Noon.*And.*Who", rig.prompt)


async def test_an_approval_is_answered_in_the_next_turn(rig):
    turn = {"conversation": await begin(rig), "tools": [GUARDED]}
    asked = await rig.create(call("record", entry="berth"), input="Book it.", **turn)
    await rig.create("Booked.", input=[answer(asked)], **turn)
    await rig.create("Once.", input="How often?", **turn)
    assert rig.prompt.count("copies=") == rig.prompt.count("copies=1") == 1
    raw = await rig.api.items.with_raw_response.list(turn["conversation"])
    items = ConversationItemList.model_validate(raw.http_response.json()).data
    assert {"mcp_approval_request", "mcp_approval_response", "mcp_call"} < set(kinds(items))


async def test_a_failed_turn_adds_nothing_and_a_cut_one_is_added(rig):
    key = await begin(rig)
    rig.worker.queue(Reply("Half of it.", break_at=4), Reply(refuse=400))
    with pytest.raises(openai.APIError):
        await rig.stream(input="One.", conversation=key)
    await rig.create("Half of it.", input="Two.", conversation=key, max_output_tokens=4)
    assert await texts_of(rig.api, key) == ["Two.", "Half"]


async def test_a_turn_ends_well_if_its_conversation_is_deleted_meanwhile(rig):
    key = await begin(rig, user("I am Eve."))
    rig.worker.queue(held := Reply("Hello, Eve.", hold_at=4))
    turn = asyncio.create_task(rig.create(input="Hi", conversation=key))
    await held.held.wait()
    await rig.api.delete(key)
    held.release()
    listing = await rig.openai.responses.input_items.list((await turn).id)
    assert [item.content[0].text for item in listing.data] == ["Hi", "I am Eve."]
    with pytest.raises(openai.NotFoundError):
        await rig.api.retrieve(key)


async def test_another_key_sees_nothing(rig):
    key = await begin(rig, user("Secret.") | {"id": "msg_1"})
    bob = rig.openai.with_options(api_key="bob")
    for attempt in (
        lambda: bob.conversations.retrieve(key),
        lambda: bob.conversations.update(key, metadata={"by": "bob"}),
        lambda: bob.conversations.delete(key),
        lambda: bob.conversations.items.list(key),
        lambda: bob.conversations.items.create(key, items=[user("Mine.")]),
        lambda: bob.conversations.items.retrieve("msg_1", conversation_id=key),
        lambda: bob.conversations.items.delete("msg_1", conversation_id=key),
        lambda: bob.responses.create(model="m", input="Hi", conversation=key),
        lambda: bob.responses.input_tokens.count(model="m", conversation=key),
    ):
        with pytest.raises(openai.NotFoundError, match="There is no conversation"):
            await attempt()
    assert await texts_of(rig.api, key) == ["Secret."]
    assert (await rig.api.retrieve(key)).metadata == {}


async def test_storage_is_linear_and_is_given_back(rig):
    key, texts = await begin(rig), [page(f"t{turn}") for turn in range(8)]
    replies = [await rig.create(f"Read {x[:4]}", input=x, conversation=key) for x in texts]
    data = stored(rig.path)
    # Once in the conversation, and once for the turn's own response.
    assert {data.count(said) for x in texts for said in (x, f"Read {x[:4]}")} == {2}
    await rig.api.delete(key)
    for reply in replies:
        await rig.openai.responses.delete(reply.id)
    assert "<t" not in stored(rig.path)


async def test_references_are_resolved_and_secrets_are_not_kept(rig):
    said = (await rig.create("Hello.", input="Hi")).output[0]
    tools = {"type": "additional_tools", "role": "developer"}
    tools["tools"] = [CLOCK, GUARDED | {"authorization": "pass-word"}]
    key = await begin(rig, {"type": "item_reference", "id": said.id}, tools)
    first, second = await items_of(rig.api, key)
    assert (first.content[0].text, [tool.name for tool in second.tools]) == ("Hello.", ["clock"])
    assert "pass-word" not in stored(rig.path)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"items": [user("Hi")] * 21}, "items"),
        ({"items": [{"role": "robot", "content": "Hi"}]}, "items[0].role"),
        ({"items": [user("Hi"), {"type": "function_call", "name": "f"}]}, "items[1].call_id"),
        ({"items": [{"id": "msg_foreign"}]}, "items[0].id"),
        ({"metadata": {"topic": 5}}, "metadata"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
    ],
)
async def test_bad_input_is_refused_by_its_place(rig, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await rig.api.create(**body)
    assert refusal.value.param == param


async def test_a_turn_has_one_past(rig):
    first = await rig.create("Hello.", input="Hi")
    with pytest.raises(openai.BadRequestError, match="previous_response_id") as refusal:
        await rig.create(input="Hi", conversation=await begin(rig), previous_response_id=first.id)
    assert refusal.value.param == "conversation"


@pytest.mark.parametrize(
    ("batch", "limit"), [([user("Hi")] * 20, "messages"), ([user("x" * 16_000)], "body_mb")]
)
async def test_a_full_conversation_takes_no_more_until_an_item_is_deleted(rig, batch, limit):
    key = await begin(rig)
    for _ in range(3):
        added = await rig.api.items.create(key, items=batch)
    asked = len(rig.worker.requests)
    with pytest.raises(openai.BadRequestError, match=f"limits.{limit}"):
        await rig.api.items.create(key, items=batch[:1])
    with pytest.raises(openai.BadRequestError, match=f"limits.{limit}"):
        await rig.create(input=batch[:1], conversation=key)
    assert len(rig.worker.requests) == asked
    await rig.api.items.delete(added.last_id, conversation_id=key)
    await rig.api.items.create(key, items=batch[:1])


@pytest.mark.parametrize("backend", ["sqlite", "redis"])
async def test_turns_at_once_on_two_replicas_are_each_added_whole(
    model, tmp_path, request, backend
):
    store = {"path": str(tmp_path / "store.db")}
    if backend == "redis":
        store = {"url": request.getfixturevalue("redis_server").url}

    def echo(asked):
        return "re " + re.findall(r"turn \d+", asked.text)[-1]

    # The key is given a name after the conversation has begun.
    named = [{"name": "ann", "api_keys": ["key", "newer"]}]
    async with (
        stack(model, respond=echo, store=store) as unnamed,
        stack(model, respond=echo, store=store, callers=named) as one,
        stack(model, respond=echo, store=store, callers=named) as two,
    ):
        key = (await unnamed.client.conversations.create(items=[user("Hi")])).id
        turns = (
            (one, two)[n % 2].client.responses.create(
                model="m", input=f"turn {n}", conversation=key
            )
            for n in range(12)
        )
        await asyncio.gather(*turns)
        api = two.client.with_options(api_key="newer").conversations
        first, *texts = await texts_of(api, key)
        assert (first, sorted(texts[::2])) == ("Hi", sorted(f"turn {n}" for n in range(12)))
        assert texts[1::2] == [f"re {text}" for text in texts[::2]]
        await api.delete(key)
        with pytest.raises(openai.NotFoundError):
            await one.client.conversations.retrieve(key)
