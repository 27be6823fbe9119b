"""A pool and its token stage, without the layers above."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from proxy.backends.tokens.backend import TokenBackend
from proxy.config.formats import FormatsSettings
from proxy.config.models import ModelSettings
from proxy.core.events import Span, TextDelta
from proxy.core.items import Text
from proxy.core.request import Prompt, Request, Sampling
from proxy.formats import Registry
from proxy.model import Model, load_model
from proxy.workers import Pool

REGISTRY = Registry(FormatsSettings())
NO_CHECKS = 3600
"""A `health_interval` at which only a failed round brings on a check."""


@dataclass
class Rig:
    pool: Pool
    stage: TokenBackend
    model: Model

    def request(self, *texts, request=None, **sampling):
        """A conversation of user turns, whose prompt is simply their text."""
        texts = texts or ("Hi",)
        base = Request(
            "req",
            "m",
            items=tuple(Text("user", text) for text in texts),
            sampling=Sampling(**sampling),
            prompt=Prompt(self.model.tokenizer.encode("".join(texts))),
        )
        return replace(base, **(request or {}))

    async def open(self, *texts, **options):
        return await self.stage(self.request(*texts, **options))

    async def run(self, *texts, **options):
        return await drain(await self.open(*texts, **options))

    async def up(self):
        return [status.error is None for status in await self.pool.status()]

    async def until_up(self, *expected):
        async def reached():
            return await self.up() == list(expected)

        await until(reached)

    async def active(self):
        return [status.active for status in await self.pool.status()]


@asynccontextmanager
async def rig(folder, *workers, pool=None, **options):
    urls = [getattr(worker, "url", worker) for worker in workers]
    defaults = {"name": "m", "tool_format": "qwen", "reasoning_format": "qwen3"}
    settings = ModelSettings(
        **defaults | options, workers=urls, pool={"health_interval": 0.05} | (pool or {})
    )
    model = load_model(settings, str(folder), REGISTRY)
    members = Pool(settings)
    members.start()
    try:
        info = await members.info()
        await members.status()
        yield Rig(members, TokenBackend(members, model, info, settings), model)
    finally:
        await members.aclose()


async def drain(stream):
    async with stream:
        return [event async for events in stream for event in events]


def content(events):
    return "".join(event.text for event in events if isinstance(event, TextDelta))


def spelled(events):
    """The output as the model wrote it."""
    return "".join(event.raw if isinstance(event, Span) else content([event]) for event in events)


async def until(condition):
    async with asyncio.timeout(30):
        while True:
            result = condition()
            if await result if asyncio.iscoroutine(result) else result:
                return
            await asyncio.sleep(0.005)
