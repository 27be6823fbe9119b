"""Records in one SQLite file, which several processes may share.

One thread owns the connection. Every operation is atomic, and synced before it returns. Writes that
come together share a transaction, since the sync is most of their cost.
Any failure drops the connection, so the next operation starts afresh.
"""

import asyncio
import json
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from proxy.store.batches import Batches, Waiting
from proxy.store.database import (
    SWEEP,
    VERSION,
    Chain,
    Link,
    StoreFault,
    Write,
    size_of,
    too_large,
    wrong_version,
)
from proxy.store.sqlite_layout import STEPS

T = TypeVar("T")

_FULL = "is full: its disk has no room"
_PUT = """
INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET
(expires, size, value, owner, protected, link) =
(excluded.expires, excluded.size, excluded.value, excluded.owner, excluded.protected, excluded.link)
"""
_STATE = """
SELECT total(size), total(size * protected), (SELECT min(expires) FROM records)
FROM shares WHERE protected IN (0, 1) AND owner = '*'
"""
_SWEEP = """
DELETE FROM records WHERE rowid IN
(SELECT rowid FROM records WHERE expires <= ? ORDER BY expires LIMIT ?)
"""
_EVICT = """
DELETE FROM records WHERE rowid = (
    SELECT (
        SELECT rowid FROM records WHERE protected = shares.protected AND owner = shares.owner
        AND name != :spared ORDER BY expires LIMIT 1
    ) AS victim FROM shares WHERE protected = :protected AND victim NOT NULL ORDER BY size DESC
)
"""
# One row, as in `read_many`.
_WALK = """
WITH RECURSIVE walk (depth, name, parent, value) AS (
    SELECT 0, name, parent, value FROM links WHERE name = ?
    UNION ALL
    SELECT depth + 1, links.name, links.parent, links.value
    FROM walk JOIN links ON links.name = walk.parent
)
SELECT json_group_array(json_array(depth, name, length(value))),
CAST(group_concat(value, '') AS BLOB) FROM walk
"""


class SqliteDatabase:
    def __init__(self, path: Path, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, "store")
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._has_erased = False
        self._writes = Batches[tuple[Write, int], int | None](self._write_all)

    async def write(self, write: Write, capacity: int) -> int | None:
        return await self._writes.do((write, capacity))

    async def read(self, name: str, delete: bool) -> bytes | None:
        def read(db: sqlite3.Connection) -> bytes | None:
            row = _record(db, name)
            if delete:
                deleted = db.execute("DELETE FROM records WHERE name = ?", (name,))
                self._has_erased |= deleted.rowcount > 0
            return row[0] if row else None

        return await asyncio.wrap_future(self._thread.submit(self._transact, read, delete))

    async def read_many(self, names: Sequence[str], delete: bool = False) -> list[bytes | None]:
        def read(db: sqlite3.Connection) -> list[bytes | None]:
            # One row, since after each the thread waits for a busy event loop to give up the GIL.
            query = (
                "SELECT json_group_object(name, hex(value)) FROM records"
                " WHERE name IN (SELECT value FROM json_each(?)) AND +expires > ?"
            )
            found = json.loads(db.execute(query, (json.dumps(names), time.time())).fetchone()[0])
            if delete:
                deleted = db.executemany("DELETE FROM records WHERE name = ?", zip(names))
                self._has_erased |= deleted.rowcount > 0
            return [bytes.fromhex(found[name]) if name in found else None for name in names]

        return await asyncio.wrap_future(self._thread.submit(self._transact, read, delete))

    async def read_chain(self, name: str) -> Chain | None:
        def read(db: sqlite3.Connection) -> Chain | None:
            if (record := _record(db, name)) is None:
                return None
            listing, values = db.execute(_WALK, record[1:]).fetchone()
            links, start = {}, 0
            for depth, link, length in json.loads(listing):
                links[depth] = Link(link, values[start : (start := start + length)])
            return Chain(record[0], [links[depth] for depth in sorted(links, reverse=True)])

        return await asyncio.wrap_future(self._thread.submit(self._transact, read, False))

    async def is_older(self) -> bool:
        def look() -> bool:
            # Whatever is wrong with the file, its first use will say.
            with suppress(sqlite3.Error):
                uri = f"{self._path.absolute().as_uri()}?mode=rw"
                with closing(sqlite3.connect(uri, self._timeout, uri=True)) as db:
                    return 0 < _version(db) < VERSION
            return False

        return await asyncio.wrap_future(self._thread.submit(look))

    async def aclose(self) -> None:
        await self._writes.idle()
        await asyncio.wrap_future(self._thread.submit(self._disconnect))

    async def _write_all(
        self, writes: Waiting[tuple[Write, int], int | None]
    ) -> list[int | StoreFault | None]:
        def work(db: sqlite3.Connection) -> list[int | StoreFault | None]:
            return [None if done.cancelled() else self._write(db, *job) for job, done in writes]

        try:
            return await asyncio.wrap_future(self._thread.submit(self._transact, work, True))
        except StoreFault as fault:
            if fault.state != _FULL or len(writes) == 1:
                return [fault] * len(writes)
        # The transaction was rolled back, and there may be room for some of its writes.
        return [outcome for each in writes for outcome in await self._write_all([each])]

    def _write(
        self, db: sqlite3.Connection, write: Write, capacity: int
    ) -> int | StoreFault | None:
        now = time.time()
        if write.expected is not None:
            value, tip = _record(db, write.name) or (b"", None)
            if value != write.expected:
                return None
            self._has_erased |= tip not in (None, write.base)
        try:
            is_put = _put(db, write, now, capacity)
        except StoreFault as fault:  # It has changed nothing, so the others can go on.
            return fault
        return _make_room(db, write.name, now, capacity) if is_put else None

    def _transact(self, work: Callable[[sqlite3.Connection], T], writes: bool) -> T:
        try:
            with self._connect() as db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                # Checked each time: a newer proxy may have migrated the file meanwhile.
                if (version := _version(db)) != VERSION:
                    raise wrong_version(version)
                result = work(db)
            if self._has_erased:
                self._empty_journal(db)
            return result
        except StoreFault:
            self._disconnect()
            raise
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            state = _FULL if full else "cannot be read or written"
            raise StoreFault(state, f"{self._path}: {error}") from None

    def _empty_journal(self, db: sqlite3.Connection) -> None:
        """It holds the pages as they were before a deletion. This does not wait for another process
        that is using it, but is tried again after the next operation."""
        db.execute("PRAGMA busy_timeout = 0")
        with suppress(sqlite3.Error):  # The operation itself has been committed.
            self._has_erased = bool(db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
        db.execute(f"PRAGMA busy_timeout = {self._timeout * 1000:.0f}")

    def _connect(self) -> sqlite3.Connection:
        # Writes to a file that was deleted or replaced would be acknowledged, and lost.
        with suppress(FileNotFoundError):
            if self._db is not None and self._path.stat().st_ino == self._inode:
                return self._db
        self._disconnect()
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)  # SQLite's side files copy this mode.
        self._inode = self._path.stat().st_ino
        db = self._db = sqlite3.connect(self._path, self._timeout, isolation_level=None)
        if 0 <= _version(db) < VERSION:
            _migrate(db)
        if _version(db) == VERSION:
            self._use_wal(db)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA journal_size_limit = {4 * 2**20}")
        return db

    def _use_wal(self, db: sqlite3.Connection) -> None:
        """SQLite does not wait for the lock that this takes, so processes that start together
        have to."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _migrate(db: sqlite3.Connection) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = _version(db)  # Another process may have been first.
        if version == 0 and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StoreFault("is another program's database: change store.path")
        for reached, step in enumerate(STEPS[version:], version + 1):
            for statement in step:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {reached}")


def _record(db: sqlite3.Connection, name: str) -> tuple[bytes, str | None] | None:
    query = "SELECT value, link FROM records WHERE name = ? AND expires > ?"
    row: tuple[bytes, str | None] | None = db.execute(query, (name, time.time())).fetchone()
    return row


def _put(db: sqlite3.Connection, write: Write, now: float, capacity: int) -> bool:
    tip, reach = write.base, 0
    if tip is not None:
        query = "SELECT reach FROM links WHERE name = ? AND owner = ?"
        if (base := db.execute(query, (tip, write.owner)).fetchone()) is None:
            return False
        reach = base[0]
    if reach + write.size > capacity:
        raise too_large(reach + write.size)
    for name, value in write.links:
        reach += size_of(value)
        link = name, tip, write.owner, size_of(value), reach, value
        db.execute("INSERT INTO links VALUES (?, ?, ?, ?, ?, ?)", link)
        tip = name
    sized = size_of(write.value), write.value
    db.execute(_PUT, (write.name, now + write.ttl, *sized, write.owner, write.protected, tip))
    return True


def _make_room(db: sqlite3.Connection, spared: str, now: float, capacity: int) -> int:
    evicted, batch = 0, SWEEP
    while True:
        size, protected, first = db.execute(_STATE).fetchone()
        if first is not None and first <= now and (batch == SWEEP or size > capacity):
            db.execute(_SWEEP, (now, batch))
            batch = 1
        elif size > capacity and _evict(db, spared, protected > capacity / 2):
            evicted += 1
        else:
            return evicted


def _evict(db: sqlite3.Connection, spared: str, protected_first: bool) -> bool:
    order = protected_first, not protected_first
    return any(db.execute(_EVICT, {"protected": x, "spared": spared}).rowcount for x in order)
