"""What holds for both backends."""

import asyncio
import json
import sys

import pytest
from structlog.testing import capture_logs

from proxy.core.errors import Unavailable

KB = 1 / 1024


async def test_a_record_is_written_replaced_and_taken(opened, place):
    store = opened(**place)
    assert await store.get("ann", "response", "a") is None
    for value in (bytes(range(256)) * 4096, b"second", b""):
        await store.put("ann", "response", "a", value)
        assert await store.get("ann", "response", "a") == value
    assert await store.take("ann", "response", "a") == b""
    assert await store.take("ann", "response", "a") is None


async def test_many_records_are_read_in_the_order_of_their_keys(opened, place):
    store = opened(**place)
    await store.put("ann", "rounds", "a", bytes(range(256)))
    await store.put("ann", "rounds", "empty", b"")
    await store.put("bob", "rounds", "b", b"bob's")
    found = await store.get_many("ann", "rounds", ["b", "a", "empty", "c", "a"] * 200)
    assert found == [None, bytes(range(256)), b"", None, bytes(range(256))] * 200
    assert await store.get_many("ann", "rounds", []) == []


async def test_no_caller_kind_or_key_spells_another(opened, place):
    store = opened(**place)
    names = [
        *[("ann", kind, "a") for kind in ("response", "approval", "rounds")],
        *[("bob", "response", key) for key in ("a", "a\0", "*", "", "\ud800", "'; --", "k" * 9999)],
        *[("a:b", "rounds", "c"), ("a", "rounds", "b:c"), ('a", "b', "rounds", "c")],
    ]
    for number, name in enumerate(names):
        assert await store.take(*name) is None
        await store.put(*name, b"%d" % number)
    assert [int(await store.get(*name)) for name in names] == list(range(len(names)))


async def test_a_record_expires(opened, place):
    brief, lasting = opened(**place, ttl=0.05), opened(**place)
    await brief.put("ann", "rounds", "brief", b"x")
    await lasting.put("ann", "rounds", "lasting", b"y")
    await asyncio.sleep(0.06)
    assert await lasting.get("ann", "rounds", "brief") is None
    assert await lasting.get_many("ann", "rounds", ["brief", "lasting"]) == [None, b"y"]
    assert await lasting.take("ann", "rounds", "brief") is None
    assert await brief.get("ann", "rounds", "lasting") == b"y"


async def test_the_oldest_records_make_room_with_one_warning(opened, place):
    store = opened(**place, max_mb=32 * KB)
    with capture_logs() as logs:
        for key in "abcdef":
            await store.put("ann", "response", key, bytes(10_000))
    assert [key for key in "abcdef" if await store.get("ann", "response", key)] == list("def")
    assert [entry["event"] for entry in logs] == ["store is evicting its oldest records"]


async def test_replaced_taken_and_expired_records_free_their_room(opened, place):
    store = opened(**place, max_mb=32 * KB)
    await store.put("ann", "response", "kept", bytes(10_000))
    await opened(**place, ttl=0.001).put("ann", "response", "expired", bytes(10_000))
    await asyncio.sleep(0.01)
    with capture_logs() as logs:
        for key in "abc":
            await store.put("ann", "response", "replaced", bytes(10_000))
            await store.put("ann", "approval", key, bytes(10_000))
            await store.take("ann", "approval", key)
    assert await store.get("ann", "response", "kept")
    assert not logs


async def test_a_record_over_the_bound_is_refused_and_evicts_nothing(opened, place):
    store = opened(**place, max_mb=32 * KB)
    await store.put("ann", "response", "small", b"x")
    with pytest.raises(Unavailable, match=r"is full.*store\.max_mb"):
        await store.put("ann", "response", "large", bytes(40_000))
    assert await store.get("ann", "response", "small") == b"x"


async def test_writes_that_come_together_each_have_their_own_fate(opened, place):
    store = opened(**place, max_mb=32 * KB)
    link = json.dumps("x" * 20_000).encode()
    await store.put_chain("ann", "response", "first", b"", [link])
    base = (await store.get_chain("ann", "response", "first"))[1].tip
    outcomes = await asyncio.gather(
        store.put_chain("ann", "response", "lock", b"a", (), expected=b""),
        store.put_chain("ann", "response", "long", b"", [link], base=base),
        store.put_chain("ann", "response", "lock", b"b", (), expected=b""),
        store.put_chain("ann", "response", "last", b"z", ()),
        return_exceptions=True,
    )
    assert sorted(outcomes[::2]) == [False, True] and outcomes[3] is True
    assert isinstance(outcomes[1], Unavailable) and "store.max_mb" in outcomes[1].message
    found = await store.get_many("ann", "response", ["lock", "long", "last"])
    assert found == [b"a" if outcomes[0] else b"b", None, b"z"]


async def test_a_write_that_is_given_up_leaves_the_others_alone(opened, place):
    store = opened(**place)
    for turns in range(6):
        keys = [f"{turns}{letter}" for letter in "abc"]
        puts = [asyncio.create_task(store.put("ann", "response", key, b"x")) for key in keys]
        for _ in range(turns):
            await asyncio.sleep(0)
        puts[0].cancel()
        await asyncio.gather(*puts[1:])
        assert await store.get_many("ann", "response", keys[1:]) == [b"x", b"x"]


async def test_of_stores_that_start_and_take_together_one_gets_each_record(opened, place):
    stores = [opened(**place, timeout=60) for _ in range(6)]
    keys = [str(number) for number in range(30)]
    await asyncio.gather(
        *(stores[int(key) % 6].put("ann", "approval", key, key.encode()) for key in keys)
    )
    taken = await asyncio.gather(*(s.take("ann", "approval", key) for key in keys for s in stores))
    assert [value.decode() for value in taken if value is not None] == keys


WRITER = """
import asyncio, itertools, json, sys
from proxy.config.store import StoreSettings
from proxy.store import open_store

async def main():
    store = open_store(StoreSettings(**json.loads(sys.argv[1]), timeout=60))
    for number in itertools.count():
        key = f"{sys.argv[2]}{number}"
        await store.put("ann", "response", key, key.encode() * 1000)
        print(key, flush=True)
        await asyncio.sleep(0.002)

asyncio.run(main())
"""


async def test_acknowledged_writes_of_several_processes_survive_their_killing(opened, place):
    async def write_until_killed(name):
        writer = await asyncio.create_subprocess_exec(
            sys.executable, "-c", WRITER, json.dumps(place), name, stdout=asyncio.subprocess.PIPE
        )
        try:
            lines = [await writer.stdout.readuntil() for _ in range(25)]
        finally:
            writer.kill()
        return b"".join([*lines, (await writer.communicate())[0]]).split()

    first, second = await asyncio.gather(write_until_killed("a"), write_until_killed("b"))
    store = opened(**place)
    for key in first + second:
        assert await store.get("ann", "response", key.decode()) == key * 1000
