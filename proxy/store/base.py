"""What a store promises. Records are scoped by caller, and expire."""

from typing import Protocol, TypeAlias

Kind: TypeAlias = str
"""The proxy's own are `response`, `approval` and `rounds`. A plugin names its own."""


class Store(Protocol):
    """Every method raises `Unavailable` if the store is down or full."""

    async def put(self, caller: str, kind: Kind, key: str, value: bytes) -> None:
        """Write a record. Once this returns, the record survives a crash."""

    async def get(self, caller: str, kind: Kind, key: str) -> bytes | None: ...

    async def take(self, caller: str, kind: Kind, key: str) -> bytes | None:
        """Read and delete at once: of several processes that try, one gets the record."""

    async def aclose(self) -> None: ...
