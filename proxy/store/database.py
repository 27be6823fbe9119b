"""What a database promises.

It holds records and links. A record has a name that callers ask for, and ends when it is deleted,
expires or is evicted. It may point at a link, and each link at an earlier one, so that chains share
their beginnings. A link never changes, and is deleted with the last thing that points at it.

To make room, a database evicts the record nearest to expiry of the owner that holds the most.
Protected records go last, unless they fill over half of the capacity: otherwise one owner's could
crowd out everything else.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

VERSION = 2
"""Of the names and of both databases' layouts. A change needs a migration from every older one."""
OVERHEAD = 256
"""Bytes counted for a name and its index entries, so that tiny records are bounded too."""
TURNS = 16
"""How many operations a database is given at once."""
SWEEP = 256
"""Expired records that one write clears, so that none pays for a long pause."""


class StoreFault(Exception):
    """A database failed. Clients see `state`, and the log `detail`. Neither holds a secret."""

    def __init__(self, state: str, detail: str = "") -> None:
        self.state = state
        self.detail = detail


def wrong_version(found: object) -> StoreFault:
    return StoreFault(
        f"has format version {found}, and this proxy reads up to version {VERSION}: "
        "upgrade the proxy, or give it another store"
    )


def too_large(size: int) -> StoreFault:
    return StoreFault(f"is full: a record of {size} bytes is over store.max_mb")


class Link(NamedTuple):
    name: str
    value: bytes
    """JSON."""


class Chain(NamedTuple):
    """A record, and all the links that it leads to."""

    value: bytes
    links: list[Link]
    """The oldest first."""

    @property
    def tip(self) -> str | None:
        return self.links[-1].name if self.links else None


class Write(NamedTuple):
    name: str
    owner: str
    value: bytes
    ttl: float
    protected: bool = False
    base: str | None = None
    """A link of the same owner, which the record's chain goes on from."""
    links: Sequence[Link] = ()
    """New links, to follow `base`."""
    expected: bytes | None = None
    """The value that the record must have now. A record that is not there has an empty one."""

    @property
    def size(self) -> int:
        return size_of(self.value) + sum([size_of(link.value) for link in self.links])


def size_of(value: bytes) -> int:
    return len(value) + OVERHEAD


class Database(Protocol):
    """Each method is atomic across processes, and raises only `StoreFault`."""

    async def write(self, write: Write, capacity: int) -> int | None:
        """Write, evict other records until the sizes fit, and return how many.
        None, with nothing changed, if the base is gone or the value is not the expected one."""

    async def read(self, name: str, delete: bool) -> bytes | None: ...

    async def read_many(self, names: Sequence[str], delete: bool = False) -> list[bytes | None]: ...

    async def read_chain(self, name: str) -> Chain | None:
        """None if the record or any of its links is gone."""

    async def is_older(self) -> bool:
        """Whether it has an earlier format. This alone is sure not to migrate it."""

    async def aclose(self) -> None: ...
