import asyncio
import json
import signal
import traceback

import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from proxy.config.store import StoreSettings
from proxy.core.errors import ConfigError, Unavailable
from tests.store.test_sqlite import NAME, OWNER


async def test_the_layout_of_version_2(opened, redis_server):
    await opened(url=redis_server.url, ttl=1000).put("ann", "response", "resp_1", b"hi")
    redis, record = redis_server.client, f"llm-edge-proxy:{NAME}".encode()
    entry = json.loads(redis.hget("llm-edge-proxy:entries", record))
    assert entry == {"class": 0, "owner": OWNER}
    assert redis.zrange("llm-edge-proxy:shares:0", 0, -1, withscores=True) == [
        (OWNER.encode(), 258)
    ]
    assert redis.zrange(f"llm-edge-proxy:queue:0:{OWNER}", 0, -1) == [record]
    assert redis.dbsize() == 7
    assert redis.get(record) == b"hi"
    assert 0 < redis.ttl(record) <= 1000
    assert redis.hgetall("llm-edge-proxy:meta") == {b"version": b"2", b"size": b"258"}
    assert redis.hgetall("llm-edge-proxy:sizes") == {record: b"258"}
    now = redis.time()[0] * 1000
    assert redis.zrangebyscore("llm-edge-proxy:expiries", now, now + 1_001_000) == [record]


async def test_a_newer_version_is_refused_and_untouched(opened, redis_server):
    redis_server.client.hset("llm-edge-proxy:meta", "version", 3)
    store = opened(url=redis_server.url)
    with pytest.raises(Unavailable, match=r"format version 3.*upgrade the proxy"):
        await store.put("ann", "response", "a", b"x")
    with pytest.raises(Unavailable, match="format version 3"):
        await store.get("ann", "response", "a")
    assert redis_server.client.dbsize() == 1


async def test_a_killed_server_fails_clearly_and_comes_back_with_its_records(opened, redis_server):
    store = opened(url=redis_server.url.replace("redis:", "valkey:"))
    await store.put("ann", "response", "a", b"x")
    redis_server.kill()
    with pytest.raises(Unavailable, match="cannot be reached"):
        await store.get("ann", "response", "a")
    redis_server.start()
    assert await store.get("ann", "response", "a") == b"x"


async def test_a_restart_between_requests_fails_none(opened, redis_server):
    store = opened(url=redis_server.url)
    await store.put("ann", "response", "a", b"x")
    redis_server.kill()
    await asyncio.to_thread(redis_server.start)
    assert await store.get("ann", "response", "a") == b"x"


async def test_a_hung_server_times_out_and_its_late_reply_reaches_nobody(opened, redis_server):
    store = opened(url=redis_server.url, timeout=1)
    await store.put("ann", "response", "a", b"ann's")
    assert await store.get("bob", "response", "a") is None
    redis_server.process.send_signal(signal.SIGSTOP)
    # More than get a turn at once: those that wait must not each take their own second.
    reads = (store.get("ann", "response", "a") for _ in range(2000))
    errors = await asyncio.gather(*reads, return_exceptions=True)
    assert {error.message for error in errors} == {"The store did not answer in 1 s."}
    redis_server.process.send_signal(signal.SIGCONT)
    assert await store.get("bob", "response", "a") is None


async def test_a_full_server_refuses_only_writes(opened, redis_server):
    store = opened(url=redis_server.url)
    await store.put("ann", "response", "a", b"x")
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="is full"):
        await store.put("ann", "response", "b", b"y")
    assert await store.take("ann", "response", "a") == b"x"
    redis_server.client.config_set("maxmemory", 0)
    await store.put("ann", "response", "b", b"y")


@pytest.mark.parametrize("lost", ["expiries", "sizes", "entries", "shares:0", f"queue:0:{OWNER}"])
async def test_a_lost_index_is_rebuilt(opened, redis_server, lost):
    store = opened(url=redis_server.url, max_mb=0.03)
    await store.put("ann", "response", "a", bytes(30_000))
    redis_server.client.delete(f"llm-edge-proxy:{lost}")
    for key in "bc":
        await store.put("ann", "response", key, bytes(10_000))
    assert await store.get("ann", "response", "b")


async def test_the_password_reaches_no_log_or_error(opened, redis_server):
    url = redis_server.url.replace("of-the-store", "mistyped")
    with capture_logs() as logs, pytest.raises(Unavailable, match="credentials") as caught:
        await opened(url=url).get("ann", "response", "a")
    shown = f"{logs} {traceback.format_exception(caught.value)} {StoreSettings(url=url)!r}"
    assert "store failed" in shown
    assert "mistyped" not in shown


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1",
        "redis://hunter2:1#x@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@[::1",
        "redis://:hunter2@127.0.0.1/first",
        "postgres://:hunter2@127.0.0.1",
        "sqlite:///hunter2.db",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ValidationError, match="should be redis://") as caught:
        StoreSettings(url=url)
    assert "hunter2" not in str(caught.value)


async def test_settings_that_cannot_work_are_refused_at_the_start(opened, redis_server):
    with pytest.raises(ValidationError, match="not both"):
        opened(url=redis_server.url, path="store.db")
    with pytest.raises(ConfigError, match=r"store\.url has an option"):
        opened(url=redis_server.url + "?colour=red")
