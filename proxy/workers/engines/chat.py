"""The connection to a chat upstream, and the few ways in which upstreams differ."""

from collections.abc import Mapping
from contextlib import suppress

from proxy.config.models import ModelSettings
from proxy.core.errors import (
    ContextOverflow,
    InvalidRequest,
    Unavailable,
    UnknownModel,
    WorkerFailed,
)
from proxy.core.request import Json
from proxy.workers.adapter import Chunks, Job, WorkerInfo
from proxy.workers.engines.base import Engine
from proxy.workers.engines.fields import ALL_GRAMMARS
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import Events, HttpTransport

_ENGINES = ("vllm", "sglang", "llamacpp")
_LENGTHS = ("max_tokens", "max_completion_tokens")


class ChatAdapter(Engine[HttpTransport]):
    def __init__(self, transport: HttpTransport, settings: ModelSettings) -> None:
        super().__init__(transport, settings)
        self.transport = transport
        self.model = settings.served_name or settings.name
        self.is_engine = False
        """It takes the engines' own fields, for which a hosted API would refuse the request."""
        self._renamed_length = False
        self._ollama = False

    async def describe(self) -> WorkerInfo:
        models = await self._models()
        self._ollama = await self._is_ollama(models)
        self._offer(models)
        if self._ollama and self._settings.open_ended and not models:
            raise Unavailable("Ollama has no model yet; get one with `ollama pull`.")
        name = self._settings.served_name or self._settings.name
        if len(models) == 1 and self._settings.served_name is None:
            name = models[0]["id"]
        entry = next((model for model in models if model["id"] == name), {})
        self.model, self.is_engine = name, entry.get("owned_by") in _ENGINES
        context = entry.get("max_model_len") or entry.get("context_length")
        return WorkerInfo(
            "chat",
            model=None if self.offered and name not in self.offered else name,
            context_length=context if isinstance(context, int) else None,
            grammars=ALL_GRAMMARS,
            chat=True,
        )

    async def check(self) -> None:
        self._offer(await self._models())

    async def generate(self, job: Job) -> Chunks:
        raise TypeError("a chat upstream takes messages, not token ids")

    async def chat(self, body: Json, headers: Mapping[str, str], clamp: bool) -> Events:
        """`clamp` gives up `max_tokens` if the upstream finds it too large."""
        if self._renamed_length and "max_tokens" in body:
            body = _without_length(body) | {"max_completion_tokens": body["max_tokens"]}
        try:
            return await self.transport.stream("/v1/chat/completions", body, headers)
        except NoSuchRoute:
            if self.offered and body["model"] not in self.offered:
                raise UnknownModel(body["model"], sorted({*self.offered.values()})) from None
            raise
        except InvalidRequest as error:
            # Ollama knows only the older name, and OpenAI's reasoning models only the newer.
            if "max_tokens" in body and "Use 'max_completion_tokens'" in error.message:
                self._renamed_length = True
                return await self.chat(body, headers, clamp)
            too_long = isinstance(error, ContextOverflow)
            about_length = too_long or any(name in error.message for name in _LENGTHS)
            if clamp and about_length and body.keys() & _LENGTHS:
                return await self.chat(_without_length(body), headers, False)
            raise

    async def complete(self, body: Json, headers: Mapping[str, str]) -> Events:
        try:
            return await self.transport.stream("/v1/completions", body, headers)
        except NoSuchRoute:
            raise InvalidRequest(
                "This model's upstream does not serve /v1/completions; use /v1/chat/completions.",
                param="raw",
            ) from None

    def _offer(self, models: list[Json]) -> None:
        names = [model["id"] for model in models]
        chosen = self._settings.name in names or not self._settings.open_ended
        if not chosen and (self._ollama or self.offered or len(names) > 1):
            short = {name.removesuffix(":latest"): name for name in names if self._ollama}
            self.offered = short | {name: name for name in names}

    async def _is_ollama(self, models: list[Json]) -> bool:
        """It signs each model with its namespace. Others have its `/api/version` too."""
        if all(
            model.get("owned_by") in ("library", *model["id"].split("/")[:-1]) for model in models
        ):
            with suppress(WorkerFailed, InvalidRequest):
                found = await self.transport.get("/api/version")
                return isinstance(found, dict) and "version" in found
        return False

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


def _without_length(body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in _LENGTHS}
