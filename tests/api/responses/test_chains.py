"""What a long chain of responses costs the store, and what it survives."""

import hashlib
import sqlite3
from contextlib import closing

import openai
import pytest
import pytest_asyncio

from proxy.testing import Reply
from tests.api.rig import rigged, shared_loop, user

pytestmark = shared_loop


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    settings = {"store": {"path": str(folder / "store.db")}, "limits": {"values": 5000}}
    async with rigged(folder, model={"context_length": 100_000}, **settings) as rig:
        rig.path = folder / "store.db"
        yield rig


def stored(path):
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT value FROM records UNION ALL SELECT value FROM links")
        return b"".join(value for (value,) in rows).decode()


def page(name):
    return f"<{name}> " + hashlib.shake_128(name.encode()).hexdigest(600)


async def chain(rig, *texts, previous=None):
    ids = []
    for text in texts:
        reply = await rig.create(f"Read {text[:6]}", input=text, previous_response_id=previous)
        ids.append(previous := reply.id)
    return ids


async def test_a_turn_stores_what_it_adds_and_needs_no_earlier_response(rig):
    texts = [page(f"a{turn}") if turn % 3 else f"<a{turn}> short" for turn in range(9)]
    *early, last = await chain(rig, *texts)
    branches = [(await chain(rig, page(name), previous=early[4]))[0] for name in ("b1", "b2")]
    counts = [stored(rig.path).count(text) for text in texts]
    assert counts[1::3] == counts[2::3] == [1] * 3 and max(counts) == 2

    for key in early:
        await rig.openai.responses.delete(key)
    await rig.create("Ok.", input="And?", previous_response_id=last, store=False)
    places = [rig.prompt.index(said) for text in texts for said in (text, f"Read {text[:6]}")]
    assert places == sorted(places) and "<b1>" not in rig.prompt
    listing = rig.openai.responses.input_items.list(branches[0], order="asc", limit=4)
    assert [item.content[0].text async for item in listing][::2] == [*texts[:5], page("b1")]

    for key in last, *branches:
        await rig.openai.responses.delete(key)
    assert "<a" not in stored(rig.path)


async def test_a_response_is_whole_if_its_past_is_deleted_while_it_is_written(rig):
    [first] = await chain(rig, page("c1"))
    rig.worker.queue(held := Reply("Half done.", hold_at=4))
    body = {"model": "m", "input": "Go on.", "previous_response_id": first}
    stream = await rig.openai.responses.create(**body, stream=True)
    await rig.openai.responses.delete(first)
    held.release()
    second = [event async for event in stream][-1].response
    await rig.create("Ok.", input="And?", previous_response_id=second.id)
    assert page("c1") in rig.prompt and "Half done." in rig.prompt


async def test_a_chain_cannot_gather_more_values_than_a_body_may_have(rig):
    heavy, previous = [user("Hi") | {"notes": [0] * 3000}], None
    for _ in range(2):
        previous = (await rig.create("Ok.", input=heavy, previous_response_id=previous)).id
    with pytest.raises(openai.BadRequestError, match=r"limits\.values"):
        await rig.create(input="Hi", previous_response_id=previous)
