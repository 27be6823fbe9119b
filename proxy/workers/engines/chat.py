"""The connection to a chat upstream, which learns what kind of server it is and what it serves."""

from contextlib import suppress
from typing import Literal

from proxy.config.models import ModelSettings
from proxy.core.errors import (
    InvalidRequest,
    Unavailable,
    WorkerFailed,
)
from proxy.core.request import Json, Serving
from proxy.workers.adapter import Chunks, Job, WorkerInfo
from proxy.workers.engines import sglang
from proxy.workers.engines.base import Engine
from proxy.workers.engines.fields import ALL_GRAMMARS
from proxy.workers.engines.llamacpp_loras import Loras
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import HttpTransport

_SIGNATURES = {name: name for name in ("vllm", "sglang", "llamacpp")} | {
    "organization_owner": "lmstudio"
}
"""How each server's `owned_by` starts. vLLM's Rust frontend adds a suffix."""
_PRIORITIES: dict[str, Literal["lower_first", "higher_first", "unknown"]] = {
    "vllm": "lower_first",
    "sglang": "higher_first",
    "openai": "unknown",
}
_SALTS = {"vllm": True, "sglang": True, "openai": None}


class ChatAdapter(Engine[HttpTransport]):
    def __init__(self, transport: HttpTransport, settings: ModelSettings) -> None:
        super().__init__(transport, settings)
        self.model = settings.served_name or settings.name
        self.dialect = "openai"
        self._is_lora = False
        self._llamacpp = Loras(transport)
        self.newer_length = False
        """It has asked for `max_completion_tokens` in place of `max_tokens`."""

    async def describe(self) -> WorkerInfo:
        models = await self._models()
        name = self._settings.served_name or self._settings.name
        bases = [model for model in models if not model.get("parent")] or models
        listed = any(model["id"] == name for model in models)
        if len(bases) == 1 and not (listed or self._settings.served_name):
            name = bases[0]["id"]
        entry = next((model for model in models if model["id"] == name), {})
        self.model, self.dialect = name, self._settings.dialect
        if self.dialect == "auto":
            self.dialect = await self._recognise([entry] if entry else models)
        if self.dialect == "ollama" and self._settings.open_ended and not models:
            raise Unavailable("Ollama has no model yet; get one with `ollama pull`.")
        self._is_lora = bool(entry.get("parent"))
        # A router's models have a `status`, and asking about one would load it.
        if self.dialect == "llamacpp" and not any("status" in model for model in models):
            await self._llamacpp.ask()
        self._offer(models)
        context = entry.get("max_model_len") or entry.get("context_length")
        return WorkerInfo(
            "chat",
            model=None if self.offered and name not in self.offered else name,
            context_length=context if isinstance(context, int) else None,
            grammars=ALL_GRAMMARS,
            chat=True,
            dialect=self.dialect,
            priorities=_PRIORITIES.get(self.dialect),
            salts=_SALTS.get(self.dialect, False),
            blind=await sglang.blindness(self.transport) if self.dialect == "sglang" else None,
        )

    def serving_fields(self, serving: Serving) -> Json:
        if self.dialect == "sglang":
            return sglang.serving_fields(serving, self.model if self._is_lora else None)
        if self.dialect == "llamacpp" and self._llamacpp.named:
            return self._llamacpp.fields(serving.adapter)
        return super().serving_fields(serving)

    async def check(self) -> None:
        if self._llamacpp.named:
            await self._llamacpp.ask()
        self._offer(await self._models())

    async def generate(self, job: Job) -> Chunks:
        raise TypeError("a chat upstream takes messages, not token ids")

    def _offer(self, models: list[Json]) -> None:
        names = [model["id"] for model in models]
        chosen = self._settings.name in names or not self._settings.open_ended
        ollama = self.dialect == "ollama"
        if not chosen and (ollama or self.offered or len(names) > 1):
            short = {name.removesuffix(":latest"): name for name in names if ollama}
            self.offered = short | {name: name for name in names}
        listed = [model["id"] for model in models if model.get("parent") == self.model]
        self.loras = () if self.offered else self._llamacpp.named or listed

    async def _recognise(self, models: list[Json]) -> str:
        owners = [str(model.get("owned_by")) for model in models]
        for signature, dialect in _SIGNATURES.items():
            if owners and all(owner.startswith(signature) for owner in owners):
                return dialect
        # Ollama signs each model with its namespace. Other servers have `/api/version` too.
        if all(one.get("owned_by") in ("library", *one["id"].split("/")[:-1]) for one in models):
            with suppress(WorkerFailed, InvalidRequest):
                found = await self.transport.get("/api/version")
                if isinstance(found, dict) and "version" in found:
                    return "ollama"
        return "openai"

    async def _models(self) -> list[Json]:
        try:
            listing = await self.transport.get("/v1/models")
        except NoSuchRoute:
            # Not every upstream lists its models, but only the operator can vouch for such a one.
            if self._settings.protocol != "chat":
                raise
            return []
        models = listing.get("data") if isinstance(listing, dict) else listing
        if not isinstance(models, list):
            return []
        return [one for one in models if isinstance(one, dict) and isinstance(one.get("id"), str)]
