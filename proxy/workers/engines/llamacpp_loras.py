"""llama.cpp's LoRA adapters. They have no names, so each goes by its file's."""

from contextlib import suppress
from pathlib import PureWindowsPath

import msgspec

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.core.request import Json
from proxy.workers.transport.http import HttpTransport


class _Lora(msgspec.Struct):
    id: int
    path: str
    scale: float


class Loras:
    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport
        self.named: dict[str, _Lora] = {}

    async def ask(self) -> None:
        """The adapters are fixed at the start, but an operator can change their scales."""
        with suppress(WorkerFailed, InvalidRequest, msgspec.ValidationError):
            named: dict[str, _Lora] = {}
            for lora in msgspec.convert(await self._transport.get("/lora-adapters"), list[_Lora]):
                name = PureWindowsPath(lora.path).stem  # It takes both kinds of slash.
                named[f"{name}-{lora.id}" if name in named else name] = lora
            self.named = named

    def fields(self, adapter: str | None) -> Json:
        """The base model's request repeats the server's own scales. Without any, llama.cpp would
        answer it from the cache that an adapter had filled."""
        if adapter:
            return {"lora": [{"id": self.named[adapter].id, "scale": 1}]}
        scales = [{"id": lora.id, "scale": lora.scale} for lora in self.named.values()]
        return {"lora": scales} if scales else {}
