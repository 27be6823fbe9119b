"""Starting and stopping a third party's plugin, each within a time limit.

It is entered and left in a task of its own. A reload stops plugins in any order, and a task group
or a cancel scope that one of them holds must be left by the task that entered it.
"""

import asyncio
from contextlib import AbstractAsyncContextManager

import structlog

from proxy.core.errors import ConfigError

log = structlog.get_logger(__name__)

_START_SECONDS = 120
_STOP_SECONDS = 10


class Lifetime:
    def __init__(self, plugin: AbstractAsyncContextManager[object], key: str) -> None:
        self._plugin, self._key = plugin, key
        self._task: asyncio.Task[None] | None = None
        self._fault: str | None = None
        self._tried, self._stopping = asyncio.Event(), asyncio.Event()

    async def start(self) -> None:
        """Raises `ConfigError`. A plugin that runs already is left alone."""
        self._task = self._task or asyncio.create_task(self._live())
        await self._tried.wait()
        if self._fault:
            raise ConfigError(f"{self._key}: cannot start: {self._fault}")

    async def stop(self) -> None:
        if self._task:
            self._stopping.set()
            if not self._tried.is_set():
                self._task.cancel()
            await asyncio.wait([self._task])

    async def _live(self) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS) as limit:
                await self._plugin.__aenter__()
        except (Exception, SystemExit) as error:
            late = f"it took over {_START_SECONDS} s"
            self._fault = late if limit.expired() else f"{type(error).__name__}: {error}"
            return
        finally:
            self._tried.set()
        try:
            await self._stopping.wait()
        finally:
            try:
                async with asyncio.timeout(_STOP_SECONDS):
                    await self._plugin.__aexit__(None, None, None)
            except Exception:
                log.exception("plugin failed to stop", plugin=self._key)
