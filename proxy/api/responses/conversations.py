"""`/v1/conversations`: a list of items that responses go on from, and add to.

A record is JSON with the conversation's fields, a `version` and a `revision`. The items are in its
links, each a JSON list. A change is written only if the record is still the one that was read. So
turns that run at once, on any replicas, are each added whole.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated
from weakref import WeakValueDictionary

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from proxy.api.body import convert
from proxy.api.operation import Incoming, encode
from proxy.api.responses.items import InputReplay
from proxy.api.responses.pages import listing, page
from proxy.api.responses.records import (
    Past,
    StoredResponses,
    in_full,
    items_in,
    kept,
    kind_of,
    measure,
    output_of,
    too_long,
    unreadable,
)
from proxy.api.responses.tools import Tools
from proxy.app.gateway import Gateway
from proxy.core.aside import aside
from proxy.core.errors import NotFound, Refused
from proxy.core.request import Caller, Json
from proxy.store.database import Chain

_KIND = "conversation"
_VERSION = 1
_TRIES = 32
"""Only a change by another process makes a second one fail."""
_ITEMS_IN_A_LINK = 100

_Items = Annotated[list[Json], Meta(max_length=20)]
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class _Update(Struct, forbid_unknown_fields=True):
    metadata: _Metadata = {}


class _Creation(_Update):
    items: _Items = []
    safety_identifier: str | None = None


class _Addition(Struct, forbid_unknown_fields=True):
    items: _Items


class _Record(Struct):
    version: int
    id: str
    created_at: int
    metadata: dict[str, str]
    revision: int = 0

    def body(self) -> Json:
        return {
            "id": self.id,
            "object": "conversation",
            "created_at": self.created_at,
            "metadata": self.metadata,
        }


@dataclass(frozen=True, slots=True)
class _State:
    owner: str
    record: _Record
    chain: Chain
    items: list[Json]


@dataclass(frozen=True, slots=True)
class _Change:
    record: _Record
    keep: int
    """How many of the links stay."""
    items: list[Json]
    """What follows them."""


class Conversations:
    def __init__(self, gateway: Gateway, responses: StoredResponses) -> None:
        self._store = gateway.store
        self._limits = gateway.settings.limits
        self._hosted = gateway.settings.hosted_tools
        self._responses = responses
        self._locks = WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    async def create(self, incoming: Incoming) -> Json:
        body = await aside(convert, incoming.body, _Creation)
        record = _Record(_VERSION, f"conv_{incoming.id}", int(time.time()), body.metadata)
        state = _State(incoming.caller.id, record, Chain(b"", []), [])
        items = await self._checked(incoming.caller, body.items)
        await self._write(incoming.caller, state, self._adding(state, items))
        return record.body()

    async def retrieve(self, incoming: Incoming) -> Json:
        key = incoming.path["id"]
        if (data := await self._store.get(incoming.caller.id, _KIND, key)) is None:
            raise _missing(key)
        return _decoded(key, data).body()

    async def update(self, incoming: Incoming) -> Json:
        metadata = convert(incoming.body, _Update).metadata

        def change(state: _State) -> _Change:
            return _Change(replace(state.record, metadata=metadata), len(state.chain.links), [])

        return (await self._change(incoming.caller, incoming.path["id"], change)).record.body()

    async def delete(self, incoming: Incoming) -> Json:
        if not await self._store.take(incoming.caller.id, _KIND, key := incoming.path["id"]):
            raise _missing(key)
        return {"id": key, "object": "conversation.deleted", "deleted": True}

    async def add_items(self, incoming: Incoming) -> Json:
        caller, key = incoming.caller, incoming.path["id"]
        items = await self._checked(caller, (await aside(convert, incoming.body, _Addition)).items)
        change = await self._change(caller, key, lambda x: self._adding(x, items))
        return await aside(listing, change.items)

    async def list_items(self, incoming: Incoming) -> Json:
        items = (await self._read(incoming.caller, incoming.path["id"])).items
        return await aside(page, items, incoming.query)

    async def retrieve_item(self, incoming: Incoming) -> Json:
        items = (await self._read(incoming.caller, incoming.path["id"])).items
        return await aside(in_full, items[_place(items, incoming.path["item"])])

    async def delete_item(self, incoming: Incoming) -> Json:
        def change(state: _State) -> _Change:
            place, links = _place(state.items, incoming.path["item"]), state.chain.links
            keep, start = len(links), len(state.items)
            while start > place:
                keep -= 1
                start -= len(msgspec.json.decode(links[keep].value, type=list[msgspec.Raw]))
            return _Change(state.record, keep, state.items[start:place] + state.items[place + 1 :])

        return (await self._change(incoming.caller, incoming.path["id"], change)).record.body()

    async def past(self, caller: Caller, key: str, new: list[Json]) -> Past:
        """The items that `new` goes on from, if there is room for it."""
        state = await self._read(caller, key, "conversation")
        return Past(
            state.items, len(state.items), state.chain.tip, await aside(self._measure, state, new)
        )

    async def add_turn(
        self,
        caller: Caller,
        key: str,
        new: list[Json],
        save: Callable[[Json], Awaitable[None]] | None,
        response: Json,
    ) -> None:
        """Save the response, and add its input and output. A failed turn will be sent again."""
        if save is not None:
            await save(response)
        if response["status"] != "failed":
            with suppress(NotFound):  # As if it had been deleted just after the turn.
                await self._change(caller, key, lambda x: self._adding(x, new, output_of(response)))

    async def _checked(self, caller: Caller, items: list[Json]) -> list[Json]:
        """An item that cannot be read would fail every later turn, so it is refused now."""
        items = await self._responses.resolve(caller, items, 0, "items")
        placed = [(f"items[{index}]", item) for index, item in enumerate(items)]
        await aside(InputReplay, placed, Tools((), self._hosted, []), [])
        return items

    def _adding(self, state: _State, new: list[Json], output: list[Json] | None = None) -> _Change:
        """The limits spare `output`, which the model has written by now."""
        self._measure(state, new)
        taken, items = {item["id"] for item in state.items}, []
        for item in new + (output or []):
            if kind_of(item) == "item_reference":  # To a call that waits for approval.
                continue
            if not isinstance(key := item.get("id"), str) or not key or key in taken:
                key = f"item_{secrets.token_hex(16)}"
            taken.add(key)
            items.append(kept(item) | {"id": key})
        return _Change(state.record, len(state.chain.links), items)

    def _measure(self, state: _State, new: list[Json]) -> int:
        if len(state.items) + len(new) > self._limits.messages:
            raise too_long("messages")
        return measure([encode(new), *(link.value for link in state.chain.links)], self._limits)

    async def _read(self, caller: Caller, key: str, param: str | None = None) -> _State:
        get = partial(self._store.get_chain, caller.id, _KIND, key)
        # It may have moved to the caller's name just after it was looked for there.
        if (found := await get() or await get()) is None:
            raise _missing(key, param)
        owner, chain = found
        return _State(owner, _decoded(key, chain.value), chain, await items_in(chain.links))

    async def _change(self, caller: Caller, key: str, make: Callable[[_State], _Change]) -> _Change:
        async with self._locks.setdefault((caller.id, key), asyncio.Lock()):
            for attempt in range(_TRIES):
                state = await self._read(caller, key)
                if await self._write(caller, state, change := await aside(make, state)):
                    return change
                await asyncio.sleep(secrets.randbelow(5 * attempt + 1) / 1000)
        message = "Too many requests are changing this conversation at once. Try again."
        raise Refused(409, "conversation_busy", message)

    async def _write(self, caller: Caller, state: _State, change: _Change) -> bool:
        stays, expected, items = state.chain.links[: change.keep], state.chain.value, change.items
        if moves := state.owner != caller.id:  # From a key to the name that it has been given.
            stays, expected, items = [], b"", await items_in(stays) + items
        record, step = change.record, _ITEMS_IN_A_LINK
        written = await self._store.put_chain(
            caller.id,
            _KIND,
            record.id,
            encode(replace(record, revision=record.revision + 1)),
            [encode(items[at : at + step]) for at in range(0, len(items), step)],
            base=stays[-1].name if stays else None,
            expected=expected,
        )
        if written and moves:
            await self._store.take(state.owner, _KIND, record.id)
        return written


def _decoded(key: str, data: bytes) -> _Record:
    with suppress(msgspec.DecodeError):
        if (record := msgspec.json.decode(data, type=_Record)).version == _VERSION:
            return record
    raise unreadable(f"Conversation {key}")


def _place(items: list[Json], key: str) -> int:
    for place, item in enumerate(items):
        if item["id"] == key:
            return place
    raise NotFound(f"This conversation has no item {key[:80]!r}.")


def _missing(key: str, param: str | None = None) -> NotFound:
    message = f"There is no conversation {key[:80]!r}. It was deleted, or has expired."
    return NotFound(message, param=param)
