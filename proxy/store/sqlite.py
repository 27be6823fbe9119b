"""Records in one SQLite file, which several processes may share.

One thread owns the connection. Every operation is one transaction, synced before it returns.
Any failure drops the connection, so the next operation starts afresh.
"""

import asyncio
import json
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from proxy.store.records import VERSION, StoreFault, wrong_version

T = TypeVar("T")

LAYOUT = (
    "CREATE TABLE records (name TEXT PRIMARY KEY, expires REAL, size INTEGER, value BLOB)",
    "CREATE INDEX by_expiry ON records (expires)",
    "CREATE TABLE total (size INTEGER)",
    "INSERT INTO total VALUES (0)",
    "CREATE TRIGGER added AFTER INSERT ON records"
    " BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER removed AFTER DELETE ON records"
    " BEGIN UPDATE total SET size = size - old.size; END",
    f"PRAGMA user_version = {VERSION}",
)
SWEEP = 256
"""Expired records that one write clears, so that none pays for a long pause."""


class SqliteDatabase:
    def __init__(self, path: Path, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, "store")
        self._db: sqlite3.Connection | None = None
        self._inode = 0

    async def write(self, name: str, value: bytes, size: int, ttl: float, capacity: int) -> int:
        def write(db: sqlite3.Connection) -> int:
            now, evicted = time.time(), 0
            oldest = "SELECT rowid FROM records WHERE expires <= ? ORDER BY expires LIMIT ?"
            remove = f"DELETE FROM records WHERE rowid IN ({oldest})"
            db.execute("DELETE FROM records WHERE name = ?", (name,))
            db.execute(remove, (now, SWEEP))
            while db.execute("SELECT size FROM total").fetchone()[0] + size > capacity:
                if not db.execute(remove, (float("inf"), 1)).rowcount:
                    break
                evicted += 1
            db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", (name, now + ttl, size, value))
            return evicted

        return await asyncio.wrap_future(self._thread.submit(self._transact, write, True))

    async def read(self, name: str, delete: bool) -> bytes | None:
        def read(db: sqlite3.Connection) -> bytes | None:
            query = "SELECT value FROM records WHERE name = ? AND expires > ?"
            row = db.execute(query, (name, time.time())).fetchone()
            if delete:
                db.execute("DELETE FROM records WHERE name = ?", (name,))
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
                db.executemany("DELETE FROM records WHERE name = ?", zip(names))
            return [bytes.fromhex(found[name]) if name in found else None for name in names]

        return await asyncio.wrap_future(self._thread.submit(self._transact, read, delete))

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))

    def _transact(self, work: Callable[[sqlite3.Connection], T], writes: bool) -> T:
        try:
            with self._connect() as db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                # Checked each time: a newer proxy may have migrated the file meanwhile.
                if (version := _version(db)) != VERSION:
                    raise wrong_version(version)
                return work(db)
        except StoreFault:
            self._disconnect()
            raise
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            state = "is full: its disk has no room" if full else "cannot be read or written"
            raise StoreFault(state, f"{self._path}: {error}") from None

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
        if _version(db) == 0:
            _create(db)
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


def _create(db: sqlite3.Connection) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        if _version(db) != 0:
            return  # Another process was first.
        if db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StoreFault("is another program's database: change store.path")
        for statement in LAYOUT:
            db.execute(statement)
