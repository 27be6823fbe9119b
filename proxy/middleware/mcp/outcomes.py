"""The results of calls, kept for a request that is sent again, perhaps to another replica.

Only the attempt that runs a call writes its record: a pulse while the call runs, and then the
result. So another attempt can tell a slow call from one whose process has died.
"""

import asyncio
import time
from contextlib import suppress

import msgspec
import structlog

from proxy import Unavailable
from proxy.middleware.mcp.dispatcher import Ticket
from proxy.middleware.mcp.transcript import Clipped
from proxy.store import Store

log = structlog.get_logger(__name__)

POLL_SECONDS = 0.1
_UNKNOWN = (
    "Error: The outcome of this call is unknown. It was interrupted, and may or may not have "
    "had its effect. It was not run again."
)


class Outcomes:
    def __init__(self, store: Store, caller: str, patience: float) -> None:
        """After `patience` seconds without a pulse, a call's outcome is taken to be unknown."""
        self._store = store
        self._caller = caller
        self._patience = patience
        self._keepers: list[asyncio.Task[None]] = []

    def keep(self, key: str, ticket: Ticket) -> None:
        """Record what becomes of a call that has started or been refused."""
        self._keepers.append(asyncio.create_task(self._keep(key, ticket)))

    async def wait(self, key: str, call_id: str) -> Clipped:
        """The result that another attempt has got, or is about to get."""
        pulse, heard = None, time.monotonic()
        while True:
            stored = await self._store.get(self._caller, "outcome", key)
            state = msgspec.json.decode(stored, type=Clipped | float) if stored else pulse
            if isinstance(state, Clipped):
                return Clipped(call_id, state.head, state.size, state.is_error)
            if state != pulse:
                pulse, heard = state, time.monotonic()
            elif time.monotonic() - heard > self._patience:
                return _unknown(call_id)
            await asyncio.sleep(POLL_SECONDS)

    async def aclose(self) -> None:
        """Wait for the last writes. The calls have ended by now."""
        if self._keepers:
            await asyncio.wait(self._keepers)

    async def _keep(self, key: str, ticket: Ticket) -> None:
        task = ticket.task
        while task and not (await asyncio.wait([task], timeout=self._patience / 5))[0]:
            with suppress(Unavailable):
                await self._put(key, time.time())
        result = None if task and task.cancelled() else ticket.result
        try:
            await self._put(key, result or _unknown(ticket.call.id))
        except Unavailable as error:
            log.error("mcp result not stored", call_id=ticket.call.id, error=error.message)

    async def _put(self, key: str, state: Clipped | float) -> None:
        await self._store.put(self._caller, "outcome", key, msgspec.json.encode(state))


def _unknown(call_id: str) -> Clipped:
    return Clipped(call_id, _UNKNOWN, len(_UNKNOWN), is_error=True)
