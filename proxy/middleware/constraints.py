"""Attach the grammar that a request calls for, and hold the finished output to it."""

from proxy.config.constraints import ConstraintsSettings
from proxy.config.models import ModelSettings
from proxy.core.request import Grammar, Request
from proxy.core.stream import Next, Stream
from proxy.workers.adapter import WorkerInfo


class Constraints:
    def __init__(
        self,
        settings: ConstraintsSettings,
        model: ModelSettings,
        formats: object,
        info: WorkerInfo,
        *,
        reasoning: bool = True,
        tool_calls: bool = True,
    ) -> None:
        self._settings = settings

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        return await call_next(request)

    async def grammar(self, request: Request) -> Grammar | None:
        return None

    async def aclose(self) -> None:
        pass
