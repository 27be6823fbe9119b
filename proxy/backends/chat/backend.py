"""The backend for chat upstreams: messages go out, and events come back."""

from dataclasses import replace
from functools import partial
from typing import cast

from proxy.backends.chat.body import chat_body, completion_body
from proxy.backends.chat.decoder import ChatDecoder
from proxy.backends.chat.dialects import DIALECTS, Dialect
from proxy.backends.chat.names import Originals
from proxy.backends.chat.remedies import concessions, remedy, with_newer_length, without_budget
from proxy.backends.defaults import defaults, with_defaults
from proxy.backends.hints import hint
from proxy.backends.sight import Sight
from proxy.config.models import ModelSettings
from proxy.context import ModelFacts
from proxy.core.errors import InvalidRequest, UnknownModel
from proxy.core.events import Event, Finish
from proxy.core.items import Call, Text
from proxy.core.request import GrammarKind, Json, Request
from proxy.core.stream import Middleware, Stream, replay, usage_of
from proxy.formats import Formats, Scanner
from proxy.prompt.answer import with_schema
from proxy.workers.adapter import WorkerInfo
from proxy.workers.engines.chat import ChatAdapter
from proxy.workers.lease import Attempt
from proxy.workers.pool import Pool
from proxy.workers.serving import unmet, with_serving
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import Events
from proxy.workers.worker import Worker

_FOR_CALLS: frozenset[GrammarKind] = frozenset({"json_schema"})


class ChatBackend:
    prompt: Middleware | None = None

    def __init__(
        self, pool: Pool, formats: Formats | None, info: WorkerInfo, settings: ModelSettings
    ) -> None:
        """With `formats`, our scanner reads the upstream's content as well."""
        self._pool, self._formats, self._settings = pool, formats, settings
        self._defaults = defaults(settings, info.sampling)
        context = settings.context_length or info.context_length
        grammars = frozenset() if DIALECTS[info.dialect].forces_calls else _FOR_CALLS
        sees = bool(settings.images.enabled) and not info.blind
        self.facts = ModelFacts(
            settings,
            formats or Formats(),
            True,
            context,
            grammars,
            sampling=self._defaults,
            sees=sees,
        )
        self.protocol, self._blind = info.protocol, info.blind
        self._model = info.model or settings.name

    def sight(self) -> Sight:
        return Sight(self._blind)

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
        warnings: list[str] = []
        try:
            lease = await self._pool.lease(hint(request), partial(self._send, request, warnings))
        except InvalidRequest as error:
            if (simpler := without_budget(request, error)) is None:
                raise
            stream = await self(simpler)
            warnings = ["the upstream refused the thinking budget, so none was sent"]
        else:
            stream = Stream(lease)
        stream.warnings += dict.fromkeys(warnings)
        return stream

    async def _send(
        self, request: Request, warnings: list[str], worker: Worker
    ) -> Attempt[list[Event]]:
        # A pool admits workers of one kind only.
        upstream = cast(ChatAdapter, worker.adapter)
        dialect = DIALECTS[upstream.dialect]
        # Where models come and go, this one must not turn into another.
        model = self._model if upstream.offered else upstream.model
        call_ids = [item.id for item in request.items if type(item) is Call]
        scanner = None
        if request.raw is not None:
            body = completion_body(request, model, dialect)
        else:
            shown = self._settings.show_response_schema and not dialect.shows_schema
            asked = with_schema(request, joined=True) if shown else request
            body = chat_body(asked, model, dialect)
            scanner = self._scanner(request, dialect, len(call_ids))
            if self._formats and dialect.engine_fields:
                body.setdefault("skip_special_tokens", False)
        body = with_serving(body, request.serving, worker)
        warnings[:] = [f"{dialect.name} ignores {name}" for name in dialect.ignored if name in body]
        warnings += unmet(request.serving, worker)
        if request.thinking.keep or self._settings.keep_thoughts:
            warnings.append("the upstream's own template decides whether old thoughts are kept")
        if request.thinking.budget is not None and not dialect.budget:
            warnings.append(f"{dialect.name} is not known to enforce a thinking budget")
        stream = await _post(upstream, body, request.sampling.clamp, warnings)
        decoder = ChatDecoder(upstream.transport, stream, dialect.read, scanner, call_ids)
        return Attempt(decoder, list if dialect.any_name else Originals(request), bool)

    def _scanner(self, request: Request, dialect: Dialect, calls_before: int) -> Scanner | None:
        if self._formats is None and request.grammar is None:
            return None
        last = request.items[-1] if request.prefill and request.items else None
        prefill = last.text if isinstance(last, Text) else ""
        tools = [replace(tool, name=dialect.tool_name(tool.name)) for tool in request.tools]
        tool_format = request.grammar.tool_format if request.grammar else None
        return self.facts.formats.scanner(prefill, tools, calls_before, tool_format)


async def _post(upstream: ChatAdapter, asked: Json, clamp: bool, warnings: list[str]) -> Events:
    chat = "messages" in asked
    body = with_newer_length(asked) if chat and upstream.newer_length else asked
    while True:
        try:
            stream = await DIALECTS[upstream.dialect].send(upstream.transport, body, warnings)
        except NoSuchRoute:
            if upstream.offered and body["model"] not in upstream.offered:
                raise UnknownModel(body["model"], sorted({*upstream.offered.values()})) from None
            raise
        except InvalidRequest as error:
            if not (chat and (other := remedy(body, error, clamp))):
                raise
            upstream.newer_length |= "max_completion_tokens" in other
            body = other
        else:
            warnings += concessions(asked, body)
            return stream
