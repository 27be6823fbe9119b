"""A plugin that notes how long the proxy's event loop is held up.

Each line of its file has the moment at which a short sleep ended, how late that was, and the CPU
time that the process used meanwhile. A busy machine adds to the first figure, but not the second.
"""

import asyncio
import time
from pathlib import Path

from pydantic import BaseModel

_SLEEP = 0.005


class Probe:
    class Settings(BaseModel):
        file: Path

    def __init__(self, settings):
        self._file = settings.file

    async def __aenter__(self):
        self._task = asyncio.create_task(self._watch())

    async def __aexit__(self, *_):
        self._task.cancel()

    def __call__(self, request, call_next):
        return call_next(request)

    async def _watch(self):
        with self._file.open("a", buffering=1) as file:
            while True:
                began, used = time.monotonic(), time.process_time()
                await asyncio.sleep(_SLEEP)
                if (late := (now := time.monotonic()) - began - _SLEEP) > _SLEEP:
                    print(now, late, min(late, time.process_time() - used), file=file)
