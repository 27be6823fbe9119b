"""Reads the configuration again: when asked, and when one of its files has changed.

One reload runs at a time, and it applies all of the file or none. Only the keys that need a restart
are held back, each at the value that the process started with.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog

from proxy.config.files import Versions, current, noting
from proxy.config.settings import Settings
from proxy.config.telemetry import TelemetrySettings
from proxy.core.errors import ConfigError
from proxy.server.service import Service
from proxy.server.status import Reload, history
from proxy.telemetry import logs, metrics

log = structlog.get_logger(__name__)

_FIXED = {
    "server": ("host", "port", "workers", "http"),
    "limits": ("idle_timeout",),
    "logging": ("format",),
    "telemetry": tuple(TelemetrySettings.model_fields),
}
_TLS = ("cert_file", "key_file")
RETRY_SECONDS = (5.0, 300.0)
_QUIET_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Source:
    load: Callable[[], Settings]
    """It blocks, and raises `ConfigError`."""
    files: Versions
    """As they were at the start."""


class Reloader:
    def __init__(self, source: Source) -> None:
        self.last: Reload | None = None
        self._load, self._files = source.load, source.files
        self._asked = asyncio.Event()
        self._held_back: list[str] = []
        self._patience: float | None = None
        """Set if the file was sound and something else failed, which may pass."""

    def ask(self) -> None:
        self._asked.set()

    async def run(self, service: Service) -> None:
        while True:
            trigger = await self._trigger(service.current.gateway.settings.server.watch_interval)
            self._asked.clear()
            began, error = time.monotonic(), await self._reload(service)
            repeated = trigger == "retry" and self.last and self.last.error == error
            self.last = Reload(time.time(), error, self._held_back)
            history(service.current.gateway).reload = self.last
            metrics.CONFIG_APPLIED.set(error is None)
            metrics.RESTART_NEEDED.set(len(self._held_back))
            metrics.RELOADS.labels("refused" if error else "applied").inc()
            if error is None:
                seconds = round(time.monotonic() - began, 3)
                models = service.current.gateway.names()
                log.info("reloaded", trigger=trigger, models=models, seconds=seconds)
                if self._held_back:
                    log.warning("restart needed", keys=self._held_back)
            elif not repeated:
                log.error("reload refused", trigger=trigger, cause=error)

    async def _trigger(self, interval: float) -> str:
        """Wait until there is reason to reload, and name it."""
        retry_at = self._patience and time.monotonic() + self._patience
        seen = self._files
        while True:
            pause = interval if seen == self._files else min(interval, _QUIET_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause or None):
                    await self._asked.wait()
                return "signal"
            before, seen = seen, await asyncio.to_thread(current, self._files)
            if seen != self._files:
                if seen == before:  # Otherwise it may still be being written.
                    return "file"
            elif retry_at and time.monotonic() >= retry_at:
                return "retry"

    async def _reload(self, service: Service) -> str | None:
        """Why it was refused, if it was."""
        least, most = RETRY_SECONDS
        waited, self._patience, self._files = self._patience, None, {}
        try:
            with noting(self._files):
                wanted = await asyncio.to_thread(self._load)
            settings, held_back = _hold_back(wanted, service.current.gateway.settings)
            self._patience = min(2 * waited, most) if waited else least
            await service.apply(settings, self._files)
        except ConfigError as error:
            return str(error)
        except Exception as error:
            log.exception("reload failed unexpectedly")
            return f"the reload failed with {type(error).__name__}"
        logs.set_levels(settings.logging)
        self._patience, self._held_back = None, held_back
        return None


def _hold_back(wanted: Settings, running: Settings) -> tuple[Settings, list[str]]:
    """The settings that can take effect, and the keys that cannot. The checks must see the address
    that the proxy really listens on."""
    fixed = dict(_FIXED)
    if (wanted.server.cert_file is None) != (running.server.cert_file is None):
        fixed["server"] += _TLS
    tables: dict[str, Any] = {}
    names = []
    for name, keys in fixed.items():
        new, old = getattr(wanted, name), getattr(running, name)
        kept = {key: getattr(old, key) for key in keys if getattr(old, key) != getattr(new, key)}
        tables[name] = new.model_copy(update=kept)
        names += [f"{name}.{key}" for key in kept]
    return wanted.model_copy(update=tables), names
