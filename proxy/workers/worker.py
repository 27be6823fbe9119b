"""One worker: its connection, its health and the rounds under way on it.

A worker is in rotation while `error` is None. It starts outside, enters on a passed check, and
leaves after two failed checks in a row, or when the pool ejects it for failing rounds.

What answers after a break may be another model, so no round is sent until it is vetted again.
A worker that is out is tried on a new connection each time, since the old one may be what failed.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import structlog

from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError, Overloaded, ProxyError, Unavailable
from proxy.core.patrol import Checked, Patrol
from proxy.telemetry.metrics import WORKER_ACTIVE, WORKER_HEALTHY
from proxy.telemetry.presence import Presence
from proxy.workers import engines
from proxy.workers.adapter import Adapter, WorkerInfo
from proxy.workers.identity import Mismatch

log = structlog.get_logger(__name__)

_FIRST_RECHECK = 0.05
_LAST_RECHECK = 1.0


class Work(Checked, Protocol):
    """A round, as its worker sees it."""

    def abandon(self) -> None:
        """Stop waiting for this worker, if another could take the round."""


class Worker:
    adapter: Adapter
    info: WorkerInfo
    """Both are set whenever the worker is in rotation."""

    def __init__(
        self,
        url: str,
        address: str | None,
        settings: ModelSettings,
        vet: Callable[[Adapter, WorkerInfo, WorkerInfo, bool], Awaitable[None]],
        changed: Callable[[Worker], None],
    ) -> None:
        """`vet` raises if the worker does not suit the pool; `changed` hears of each new state."""
        self.key = f"{url} ({address})" if address else url
        self.error: str | None = "not checked yet"
        self.last_error: tuple[float, str] | None = None
        """When a check or a round last failed, and why. It outlasts a recovery."""
        self.checked = self.mismatched = False
        shortest = min(settings.pool.first_token_timeout, settings.pool.silence_timeout)
        self.work = Patrol[Work](min(shortest / 20, 0.5))
        self.heard = False
        """A round has had output since the last health check began."""
        self.failures = 0
        """Rounds that failed since the last one that finished."""
        self.suspected = False
        """A round has failed, and no check has passed since."""
        self.turn = 0
        """The router's count when it last chose this worker."""
        self._url, self._address, self._settings = url, address, settings
        self._vet, self._changed = vet, changed
        self._connected = self._retired = self._doubtful = False
        self._former: dict[Adapter, set[Work]] = {}
        """Connections that have been replaced, and the rounds that still use them."""
        self._vetting = asyncio.Lock()
        self._rest_until = 0.0
        self._wake = asyncio.Event()
        self._active = WORKER_ACTIVE.labels(settings.name, self.key)
        self._healthy = Presence(WORKER_HEALTHY, settings.name, self.key, beside=WORKER_ACTIVE)

    @property
    def load(self) -> int:
        return len(self.work)

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    @property
    def doubtful(self) -> bool:
        """It may not be the process that was vetted."""
        self._doubtful = self._doubtful or bool(self.adapter.dropped)
        return self._doubtful

    def doubt(self) -> None:
        self._doubtful = self.error is None and not self.info.chat

    async def confirm(self) -> None:
        """Vet a doubtful worker again, once for all who wait. Raises unless it is fit."""
        async with self._vetting:
            if self._doubtful and self.error is None:
                with suppress(Mismatch):
                    await self._examine(await self.adapter.describe(), thorough=True)
        if self.error is not None:
            raise Unavailable("The worker left the rotation; the proxy's log says why.")

    def take(self, work: Work) -> None:
        self.work.add(work)
        self._active.inc()

    def release(self, work: Work) -> None:
        self.work.remove(work)
        self._active.dec()

    def suspect(self) -> None:
        """Note a failed round, and bring the next check forward."""
        self.failures += 1
        self.suspected = True
        self._wake.set()

    def eject(self, error: str) -> None:
        """Leave the rotation for one `health_interval` at least, whatever the checks say."""
        self._rest_until = time.monotonic() + self._settings.pool.health_interval
        self._set_error(error)

    async def watch(self) -> None:
        """Check the worker until it is retired and idle, then close its connection."""
        interval = self._settings.pool.health_interval
        recheck, missed = _FIRST_RECHECK, False
        try:
            while not self._retired:
                error = await self._check()
                if error is None:
                    recheck, missed = _FIRST_RECHECK, False
                    self.suspected &= self._wake.is_set()  # A round failed during the check.
                    if not self.resting:
                        self._set_error(None)
                else:
                    self.doubt()
                    if missed or self.error is not None:
                        # An outage explains the failed rounds, so the worker need not rest.
                        self._rest_until = 0
                        self._set_error(error)
                    recheck, missed = min(recheck * 2, _LAST_RECHECK, interval), True
                await self._clear_former()
                await asyncio.sleep(recheck)
                if not missed or self.mismatched:
                    await self._pause(interval)
            while self.work:
                await self._pause(interval)
        finally:
            self._healthy.close()
            for adapter in self._former:
                await adapter.aclose()
            await self._disconnect()

    def retire(self) -> None:
        """Leave for good. Rounds under way may finish."""
        log.info("worker left", model=self._settings.name, worker=self.key)
        self._retired = True
        self._wake.set()
        self._healthy.close()

    async def _pause(self, interval: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(interval):
                await self._wake.wait()
        self._wake.clear()

    async def _check(self) -> str | None:
        """Why the worker is unfit, if it is."""
        self.heard, limit = False, self._settings.pool.health_timeout
        try:
            async with asyncio.timeout(limit):
                await (self._revisit() if self.error is None else self._meet())
        except TimeoutError:
            # Some engines queue the check behind their work. Output proves them alive.
            if self.error is None and self.heard:
                return None
            return f"no answer to a health check in {limit:g} s (health_timeout)"
        except (ProxyError, ConfigError) as error:
            # A full queue or a rate limit turns checks away too, and only a live worker has one.
            return None if isinstance(error, Overloaded) and self.error is None else str(error)
        except Exception as error:
            # Whatever answers at that address, the checks must go on.
            log.debug("health check raised", worker=self.key, exc_info=True)
            return f"its answer could not be read ({type(error).__name__})"
        return None

    async def _revisit(self) -> None:
        doubtful = self.doubtful  # Before the check, which would connect again.
        await self.adapter.check()
        if doubtful or self.adapter.dropped is None:
            info = await self.adapter.describe() if doubtful else self.info
            await self._examine(info, thorough=doubtful)

    async def _meet(self) -> None:
        """Learn the worker anew, since what comes back may be another engine or model."""
        if self.mismatched and self.adapter.dropped is False:
            await self.adapter.check()
            raise ConfigError(self.error)  # The same process: its files need not be read again.
        if self._connected and (work := self.work.difference(*self._former.values())):
            self._former[self.adapter], self._connected = work, False
        await self._disconnect()
        self.adapter = await engines.connect(self._url, self._settings, self._address)
        self._connected = True
        await self.adapter.check()
        await self._examine(await self.adapter.describe(), thorough=True)

    async def _clear_former(self) -> None:
        """Close those that no round uses. One that is silent while the new one answers is dead, as
        when a NAT has forgotten it, and its rounds would wait out their deadlines."""
        for adapter, work in list(self._former.items()):
            if self.error is None and work & self.work:
                try:
                    async with asyncio.timeout(self._settings.pool.health_timeout):
                        with suppress(Exception):  # Any answer shows that it lives.
                            await adapter.check()
                except TimeoutError:
                    for each in work & self.work:
                        each.abandon()
            work.intersection_update(self.work)
            if not work:
                del self._former[adapter]
                await adapter.aclose()

    async def _examine(self, info: WorkerInfo, thorough: bool) -> None:
        try:
            await self._vet(self.adapter, info, getattr(self, "info", info), thorough)
        except Mismatch as error:
            self._set_error(str(error), mismatched=True)
            raise
        if thorough:
            self.info, self._doubtful = info, False

    async def _disconnect(self) -> None:
        if self._connected:
            self._connected = False
            await self.adapter.aclose()

    def _set_error(self, error: str | None, mismatched: bool = False) -> None:
        mismatched = mismatched or (self.mismatched and error == self.error)
        news = not self.checked or (error is None) != (self.error is None)
        news = news or mismatched > self.mismatched
        self.error, self.checked, self.mismatched = error, True, mismatched
        if error is not None:
            self.last_error = time.time(), error
        self._changed(self)
        if not news or self._retired:
            return
        self._healthy.set(error is None)
        if error is None:
            log.info(
                "worker up", model=self._settings.name, worker=self.key, protocol=self.info.protocol
            )
        else:
            log.warning("worker down", model=self._settings.name, worker=self.key, reason=error)
