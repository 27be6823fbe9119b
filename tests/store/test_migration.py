"""A store of version 1, written as that version wrote it, keeps its records and its bound."""

import asyncio
import hashlib
import json
import sqlite3
import time
from contextlib import closing

from tests.store.test_chains import holdings
from tests.store.test_contract import KB
from tests.store.test_sqlite import VERSION_1

OLD = [("approval", "a"), ("response", "a"), ("response", "b"), ("rounds", "a")]


def write_version_1(place):
    expiry = time.time() + 1000
    rows = [
        (f"{kind}:{hashlib.sha256(json.dumps(['bob', key]).encode()).hexdigest()}", expiry + index)
        for index, (kind, key) in enumerate(OLD)
    ]
    if "path" in place:
        with closing(sqlite3.connect(place["path"])) as db, db:
            db.executescript(VERSION_1 + "; DELETE FROM records")
            db.executemany("INSERT INTO records VALUES (?, ?, 6256, zeroblob(6000))", rows)
        return
    import redis

    with redis.Redis.from_url(place["url"], protocol=2) as client:
        client.hset("llm-edge-proxy:meta", mapping={"version": 1, "size": 6256 * len(rows)})
        for name, expires in rows:
            client.set(key := f"llm-edge-proxy:{name}", bytes(6000), pxat=int(expires * 1000))
            client.zadd("llm-edge-proxy:expiries", {key: expires * 1000})
            client.hset("llm-edge-proxy:sizes", key, 6256)


async def test_old_records_open_are_counted_and_are_evicted_in_the_new_order(opened, place):
    write_version_1(place)
    store, other = (opened(**place, max_mb=32 * KB) for _ in range(2))
    assert await store.is_older() and await store.is_older()
    await asyncio.gather(store.put("ann", "response", "a", b""), other.put("eve", "x", "a", b""))
    assert not await store.is_older()
    assert [await store.get("bob", *each) for each in OLD] == [bytes(6000)] * 4
    assert holdings(place)[0] == 4 * 6256 + 2 * 256

    await store.put("ann", "response", "b", bytes(8000))
    assert [bool(await store.take("bob", *each)) for each in OLD] == [True, False, True, True]
    assert holdings(place)[0] == 8256 + 2 * 256
