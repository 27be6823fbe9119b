import asyncio
import sqlite3
import sys
from contextlib import closing

import pytest

from proxy.core.errors import Unavailable

NAME = "response:cab71b4c5222a5f61a061435fe556f4a70d0988876fd80bc648f31305cb9f00e"
OWNER = "cec78459472eed8b9f4625f155fd705a"

# Files like this one are in users' hands. Never edit it: add the next version's beside it.
VERSION_1 = f"""
CREATE TABLE records (name TEXT PRIMARY KEY, expires REAL, size INTEGER, value BLOB);
CREATE INDEX by_expiry ON records (expires);
CREATE TABLE total (size INTEGER);
INSERT INTO total VALUES (0);
CREATE TRIGGER added AFTER INSERT ON records BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER removed AFTER DELETE ON records BEGIN UPDATE total SET size = size - old.size; END;
INSERT INTO records VALUES ('{NAME}', 1e11, 258, x'6869');
PRAGMA user_version = 1;
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def contents(path):
    queries = (
        "PRAGMA user_version",
        "SELECT sql FROM sqlite_master",
        "SELECT name, size, value FROM records",
        "SELECT protected, size FROM shares ORDER BY owner",
    )
    with closing(sqlite3.connect(path)) as db:
        return [db.execute(query).fetchall() for query in queries]


async def test_version_1_becomes_what_a_new_file_is(opened, path, tmp_path):
    execute(path, VERSION_1)
    assert await opened(path=path).get("ann", "response", "resp_1") == b"hi"
    await opened(path=tmp_path / "new.db").put("ann", "response", "resp_1", b"hi")
    assert contents(tmp_path / "new.db") == contents(path)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("PRAGMA user_version = 3", "format version 3.*upgrade the proxy"),
        ("CREATE TABLE invoices (total)", "another program's database"),
    ],
)
async def test_a_file_that_is_not_ours_is_refused_and_untouched(opened, path, script, message):
    execute(path, script)
    before = path.read_bytes()
    with pytest.raises(Unavailable, match=message):
        await opened(path=path).put("ann", "response", "a", b"x")
    assert path.read_bytes() == before


async def test_a_migration_by_a_newer_proxy_is_noticed(opened, path):
    store = opened(path=path)
    await store.put("ann", "response", "a", b"x")
    execute(path, "PRAGMA user_version = 3")
    with pytest.raises(Unavailable, match="format version 3"):
        await store.get("ann", "response", "a")


@pytest.mark.skipif(sys.platform != "linux", reason="the data folder is moved by XDG_DATA_HOME")
async def test_the_default_is_private_and_made_at_first_use(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    store, folder = opened(), tmp_path / "llm-edge-proxy"
    assert not folder.exists()
    await store.put("ann", "response", "a", b"x")
    modes = {file.name: file.stat().st_mode & 0o777 for file in folder.iterdir()}
    assert modes == {"store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}
    assert folder.stat().st_mode & 0o777 == 0o700


async def test_the_file_stays_near_the_bound(opened, path):
    store = opened(path=path, max_mb=1)
    for number in range(60):
        await store.put("ann", "response", str(number), bytes(100_000))
    await store.aclose()
    assert path.stat().st_size < 1.15 * 2**20


async def test_a_broken_file_fails_until_it_is_removed(opened, path):
    path.write_text("not a database, " * 100)
    store = opened(path=path)
    with pytest.raises(Unavailable, match="cannot be read or written") as caught:
        await store.get("ann", "response", "a")
    assert str(path) not in caught.value.message
    path.unlink()
    await store.put("ann", "response", "a", b"x")
    assert await store.get("ann", "response", "a") == b"x"


async def test_writes_after_the_files_are_deleted_are_not_lost(opened, path):
    store = opened(path=path)
    await store.put("ann", "response", "a", b"x")
    for file in path.parent.iterdir():
        file.unlink()
    await store.put("ann", "response", "b", b"y")
    assert await opened(path=path).get("ann", "response", "b") == b"y"


async def test_a_held_lock_blocks_neither_the_loop_nor_readers(opened, path):
    store = opened(path=path, timeout=60)
    await store.put("ann", "response", "a", b"x")
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(store.put("ann", "response", "a", b"y"))
        with pytest.raises(Unavailable):
            await opened(path=path, timeout=0.05).put("ann", "response", "b", b"z")
        assert await opened(path=path).get("ann", "response", "a") == b"x"
    await waiting
    assert await store.get("ann", "response", "a") == b"y"


async def test_a_file_that_cannot_grow_fails_writes_until_it_can(opened, path):
    resource = pytest.importorskip("resource")
    store = opened(path=path)
    await store.put("ann", "response", "a", b"x")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(Unavailable):
            await store.put("ann", "response", "b", bytes(2**23))
        assert await store.get("ann", "response", "a") == b"x"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await store.put("ann", "response", "b", bytes(2**23))


async def test_a_write_that_the_disk_has_no_room_for_fails_alone(opened, path, monkeypatch):
    connect = sqlite3.connect

    def cramped(*args, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA max_page_count = 100")  # Past it, SQLite reports a full disk.
        return db

    monkeypatch.setattr(sqlite3, "connect", cramped)
    store, values = opened(path=path), {"a": b"x", "b": bytes(2**20), "c": b"y"}
    puts = (store.put("ann", "response", key, value) for key, value in values.items())
    _, failed, _ = outcomes = await asyncio.gather(*puts, return_exceptions=True)
    assert [isinstance(each, Unavailable) for each in outcomes] == [False, True, False]
    assert "its disk has no room" in failed.message
    assert await store.get_many("ann", "response", list(values)) == [b"x", None, b"y"]


async def test_a_write_that_is_given_up_while_the_file_is_locked_is_never_made(opened, path):
    store = opened(path=path, timeout=60)
    await store.put("ann", "response", "first", b"x")
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        kept, dropped = (
            asyncio.create_task(store.put("ann", "response", key, b"x")) for key in "ab"
        )
        for _ in range(10):
            await asyncio.sleep(0)
        dropped.cancel()
    await kept
    assert await store.get_many("ann", "response", ["a", "b"]) == [b"x", None]
