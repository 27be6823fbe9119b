"""Chains and the order of eviction, on both backends."""

import asyncio
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from proxy.core.errors import Unavailable
from tests.store.test_contract import KB


def text(size):
    return json.dumps("x" * (size - 2)).encode()


def holdings(place):
    """The size that the store counts, and all the bytes that it has."""
    if "path" in place:
        path = Path(place["path"])
        with closing(sqlite3.connect(path)) as db:
            [(size, shared)] = db.execute(
                "SELECT total(size * (owner = '*')), total(size * (owner != '*')) FROM shares"
            )
        assert size == shared
        return size, b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))
    import redis

    with redis.Redis.from_url(place["url"], protocol=2) as client:
        size = int(client.hget("llm-edge-proxy:meta", "size"))
        shares = (client.zscan_iter(f"llm-edge-proxy:shares:{x}") for x in (0, 1))
        assert size == sum(share for owners in shares for _, share in owners)
        return size, b"".join(client.get(key) or b"" for key in client.scan_iter(_type="string"))


async def extend(store, key, previous, *links, caller="ann"):
    base = previous and (await store.get_chain(caller, "response", previous))[1].tip
    assert await store.put_chain(caller, "response", key, b"head", links, base=base)


async def links_of(store, key, caller="ann"):
    found = await store.get_chain(caller, "response", key)
    return found and [link.value for link in found[1].links]


async def test_random_trees_hold_exactly_what_their_records_need(opened, place):
    store, rng, model = opened(**place), random.Random(5), {}
    for step in range(150):
        key = rng.choice("abcdefgh")
        if rng.random() < 0.3:
            taken = await store.take("ann", "response", key)
            assert (taken is None) == (model.pop(key, None) is None)
        else:
            previous = rng.choice([None, *model])
            links = [f'"Tromsø {step}.{at}"'.encode() for at in range(rng.randrange(3))]
            await extend(store, key, previous, *links)
            model[key] = model.get(previous, []) + links
        assert await links_of(store, key) == model.get(key)
        if step % 10 == 9:
            assert {key: await links_of(store, key) for key in model} == model
            needed = {link for links in model.values() for link in links}
            assert holdings(place)[0] == 260 * len(model) + sum(len(x) + 256 for x in needed)


async def test_deleted_text_goes_with_the_last_record_that_needs_it(opened, place):
    store = opened(**place)
    await extend(store, "a", None, b'"pelican"')
    await extend(store, "b", "a", b'"heron"')
    await extend(store, "c", "a", b'"puffin"')
    for key in "ab":
        await store.take("ann", "response", key)
    assert [x in holdings(place)[1] for x in (b"pelican", b"heron", b"puffin")] == [1, 0, 1]
    await store.take("ann", "response", "c")
    size, data = holdings(place)
    assert size == 0 and b"pelican" not in data and b"puffin" not in data


async def test_a_chain_outlives_its_first_record_and_expires_with_its_last(opened, place):
    brief, lasting = opened(**place, ttl=0.4), opened(**place)
    await extend(lasting, "seed", None, b'"pelican"')
    await extend(brief, "a", "seed", b'"heron"')
    await extend(lasting, "b", "a", b'"puffin"')
    await extend(brief, "alone", None, b'"gannet"', b'"gannet"')
    await lasting.take("ann", "response", "seed")
    await asyncio.sleep(0.45)
    assert await links_of(lasting, "a") is None
    assert await links_of(lasting, "b") == [b'"pelican"', b'"heron"', b'"puffin"']
    if "url" in place:  # It needs no later write.
        assert b"gannet" not in holdings(place)[1]
    await lasting.put("bob", "rounds", "later", b"")
    await lasting.take("bob", "rounds", "later")
    assert b"gannet" not in holdings(place)[1]


async def test_a_write_needs_its_own_base_and_the_expected_value(opened, place):
    store = opened(**place)
    await extend(store, "a", None, b"1")
    tip = (await store.get_chain("ann", "response", "a"))[1].tip
    assert not await store.put_chain("bob", "response", "b", b"x", [b"2"], base=tip)
    assert not await store.put_chain("ann", "response", "a", b"x", [], expected=b"other")
    assert await links_of(store, "a") == [b"1"]
    await store.take("ann", "response", "a")
    assert not await store.put_chain("ann", "response", "b", b"x", [b"2"], base=tip)
    assert not await store.put_chain("ann", "response", "a", b"x", [], expected=b"head")
    assert holdings(place)[0] == 0


async def test_the_largest_caller_makes_room_and_its_approvals_go_last(opened, place):
    store = opened(**place, max_mb=32 * KB)
    await store.put("bob", "response", "old", bytes(3000))
    await store.put("ann", "approval", "old", bytes(3000))
    await store.put("ann", "outcome", "old", bytes(3000))
    await extend(store, "0", None, text(5000))
    for key in "123":
        await extend(store, key, str(int(key) - 1), text(5000))
    await store.put("bob", "response", "new", bytes(1000))
    assert await links_of(store, "0") is None
    assert await links_of(store, "3") == [text(5000)] * 4
    for key in "456789":
        await store.put("ann", "response", key, bytes(5000))
    assert [await links_of(store, key) for key in "0123"] == [None] * 4
    assert all(await store.get_many("bob", "response", ["old", "new"]))
    assert await store.get("ann", "approval", "old") and await store.get("ann", "outcome", "old")
    assert holdings(place)[0] <= 32 * 1024


async def test_a_flood_of_approvals_evicts_only_its_own(opened, place):
    store = opened(**place, max_mb=32 * KB)
    await store.put("bob", "approval", "a", bytes(3000))
    await store.put("bob", "response", "a", bytes(3000))
    for key in range(20):
        await store.put("ann", "approval", str(key), bytes(3000))
    assert await store.get("bob", "approval", "a") and await store.get("bob", "response", "a")
    assert [*map(bool, await store.get_many("ann", "approval", ["0", "19"]))] == [False, True]


async def test_the_records_of_retries_go_before_an_older_approval(opened, place):
    store = opened(**place, max_mb=32 * KB)
    await store.put("ann", "approval", "a", bytes(3000))
    for key in range(20):
        await store.put("ann", ("attempt", "outcome")[key % 2], str(key), bytes(3000))
    assert await store.get("ann", "approval", "a") and await store.get("ann", "outcome", "19")


async def test_a_chain_over_the_bound_is_refused_and_evicts_nothing(opened, place):
    store = opened(**place, max_mb=32 * KB)
    await store.put("bob", "response", "small", b"x")
    await extend(store, "a", None, text(20_000))
    with pytest.raises(Unavailable, match=r"is full.*store\.max_mb"):
        await extend(store, "b", "a", text(20_000))
    assert await store.get("bob", "response", "small") and await links_of(store, "a")
