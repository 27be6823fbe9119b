"""The rounds in which a request has run tools, for a later attempt at it to go on from.

A round is recorded before any of its tools with an effect starts, and only the latest attempt may
record one. The store has no conditional write, so attempts keep out of each other's way by order:

    to record a round:  write the intent, read the claim, and write the record unless displaced
    to take over:       write the claim, read the intent, and read the record once it is written

Each writes before it reads, so at least one of two sees the other.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from proxy import Call, ProxyError, Usage
from proxy.middleware.mcp.outcomes import POLL_SECONDS
from proxy.middleware.mcp.resends import Attempt
from proxy.store import Store

T = TypeVar("T")

_RETRY_SECONDS = 1800
"""How long a record that is known only by its body is good for. The SDKs wait 600 s for a reply."""


class Displaced(ProxyError):
    status = 409
    code = "request_superseded"


class KeyReused(ProxyError):
    status = 422
    code = "idempotency_key_reused"


class Made(Struct):
    server: str
    call: Call
    only_looks: bool
    outcome: str
    """The key of its result."""


class Step(Struct):
    """A round, without the calls that were left to the client."""

    thought: str
    text: str
    calls: list[Made]
    usage: Usage


class _Record(Struct):
    origin: str
    """The attempt that recorded the first round."""
    digest: str
    written: float
    steps: list[Step]


class _Claim(Struct):
    attempt: str
    begun: float
    origin: str | None
    """That of the record which it found."""


class _Intent(Struct):
    replaces: float | None
    """When the record was written that is about to be replaced."""
    written: float


class _State(NamedTuple):
    record: _Record | None
    claim: _Claim | None
    intent: _Intent | None

    @property
    def version(self) -> float | None:
        return self.record.written if self.record else None


class Journal:
    def __init__(self, store: Store, attempt: Attempt, patience: float) -> None:
        """`patience` is the longest that one operation of the store takes."""
        self.attempt = attempt
        self._store = store
        self._caller = attempt.request.caller.id
        self._patience = patience
        self._id = self._origin = secrets.token_hex(16)
        self._claimed = False
        self._steps: list[Step] = []

    async def recall(self) -> list[Step]:
        """The rounds of earlier attempts, which from now on can start no tool."""
        if self.attempt.may_repeat and (record := await self._ours((await self._read()).record)):
            await self._take_over(record)
        return list(self._steps)

    async def add(self, steps: Sequence[Step]) -> list[Step]:
        """Record rounds. If another attempt has got there first, return its rounds instead."""
        state = await self._read()
        record = await self._ours(state.record) if self.attempt.may_repeat else None
        self._check(state.claim)
        if self.attempt.may_repeat and not self._claimed:
            state = await self._take_over(record)
            if self._steps:
                return list(self._steps)
        await self._put("intent", _Intent(state.version, time.time()))
        self._check((await self._read()).claim)
        whole = [*self._steps, *steps]
        await self._put("record", _Record(self._origin, self.attempt.digest, time.time(), whole))
        self._steps = whole
        return []

    async def close(self, answered: bool) -> None:
        if not (self._steps or answered):
            self.attempt.note_failure()
        elif self._steps and answered and not self.attempt.named:
            await self._store.put(self._caller, "attempt", f"answered:{self._origin}", b"1")

    async def _take_over(self, found: _Record | None) -> _State:
        origin = found.origin if found else None
        await self._put("claim", _Claim(self._id, self.attempt.begun, origin))
        self._claimed = True
        # An intent stays open if its attempt was displaced, or died.
        deadline = time.monotonic() + 2 * self._patience
        while self._is_changing(state := await self._read()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        if record := await self._ours(state.record):
            self._origin, self._steps = record.origin, record.steps
        return state

    def _is_changing(self, state: _State) -> bool:
        intent = state.intent
        recent = intent is not None and time.time() - intent.written < 2 * self._patience
        return intent is not None and recent and intent.replaces == state.version

    async def _ours(self, record: _Record | None) -> _Record | None:
        """The record, unless it is another request's."""
        if record is None:
            return None
        if record.digest != self.attempt.digest:
            raise KeyReused(
                "This Idempotency-Key was used for a request with another body, or with other "
                "headers for the MCP servers. Send that request unchanged, or use a new key."
            )
        if self.attempt.named:
            return record
        if self.attempt.begun - record.written > _RETRY_SECONDS:
            return None
        if self.attempt.failed_after(record.written):
            answered = await self._store.get(self._caller, "attempt", f"answered:{record.origin}")
            return None if answered else record
        return record

    def _check(self, claim: _Claim | None) -> None:
        if claim is None or claim.attempt == self._id:
            return
        # Equal requests share a name, and the retry of one need not stop the others.
        about_us = self.attempt.named or claim.origin in (None, self._origin)
        if about_us and (self._claimed or claim.begun > self.attempt.begun):
            raise Displaced(
                "This request was sent again, and the later attempt goes on in its place. "
                "Give requests that are equal but separate an Idempotency-Key each."
            )

    async def _read(self) -> _State:
        keys = [f"{part}:{self.attempt.name}" for part in _State._fields]
        record, claim, intent = await self._store.get_many(self._caller, "attempt", keys)
        return _State(_decode(record, _Record), _decode(claim, _Claim), _decode(intent, _Intent))

    async def _put(self, part: str, value: Struct) -> None:
        key = f"{part}:{self.attempt.name}"
        await self._store.put(self._caller, "attempt", key, msgspec.json.encode(value))


def _decode(stored: bytes | None, shape: type[T]) -> T | None:
    return None if stored is None else msgspec.json.decode(stored, type=shape)
