"""The backend for chat upstreams: messages go out, and events come back."""

from dataclasses import replace
from typing import cast

from proxy.backends.chat.body import chat_body, completion_body
from proxy.backends.chat.decoder import ChatDecoder
from proxy.backends.defaults import defaults, with_defaults
from proxy.backends.hints import hint
from proxy.config.models import ModelSettings
from proxy.context import ModelFacts
from proxy.core.events import Event, Finish
from proxy.core.items import Call, Text
from proxy.core.request import Request
from proxy.core.stream import Middleware, Stream, replay, usage_of
from proxy.formats import Formats
from proxy.telemetry.tracing import trace_headers
from proxy.workers.adapter import WorkerInfo
from proxy.workers.engines.chat import ChatAdapter
from proxy.workers.lease import Attempt
from proxy.workers.pool import Pool
from proxy.workers.worker import Worker


class ChatBackend:
    prompt: Middleware | None = None

    def __init__(
        self, pool: Pool, formats: Formats | None, info: WorkerInfo, settings: ModelSettings
    ) -> None:
        """With `formats`, our scanner reads the upstream's content as well."""
        self._pool, self._formats, self._settings = pool, formats, settings
        self._defaults = defaults(settings, info.sampling)
        context = settings.context_length or info.context_length
        self.facts = ModelFacts(settings, formats or Formats(), True, context)
        self.protocol = info.protocol
        self._model = info.model or settings.name

    async def __call__(self, request: Request) -> Stream:
        if request.purpose == "count":
            # Only the upstream knows its own template, and it tells by generating.
            shortest = replace(request.sampling, max_tokens=1)
            stream = await self(replace(request, purpose="generate", sampling=shortest))
            return replay([Finish("stop", await usage_of(stream))])
        request = replace(
            request,
            sampling=with_defaults(request.sampling, self._defaults),
            template_args=self._settings.chat_template_kwargs | request.template_args,
        )
        return Stream(
            await self._pool.lease(hint(request), lambda worker: self._send(request, worker))
        )

    async def _send(self, request: Request, worker: Worker) -> Attempt[list[Event]]:
        # A pool admits workers of one kind only.
        upstream = cast(ChatAdapter, worker.adapter)
        call_ids = [item.id for item in request.items if type(item) is Call]
        # Where models come and go, this one must not turn into another.
        model = self._model if upstream.offered else upstream.model
        scanner = None
        if request.raw is not None:
            body = completion_body(request, model)
            stream = await upstream.complete(body, trace_headers())
        else:
            body = chat_body(request, model, upstream.is_engine)
            if self._formats is not None:
                last = request.items[-1] if request.prefill and request.items else None
                prefill = last.text if isinstance(last, Text) else ""
                scanner = self._formats.scanner(prefill, request.tools, len(call_ids))
                if upstream.is_engine:
                    body.setdefault("skip_special_tokens", False)
            stream = await upstream.chat(body, trace_headers(), request.sampling.clamp)
        return Attempt(ChatDecoder(upstream.transport, stream, scanner, call_ids), list, bool)
