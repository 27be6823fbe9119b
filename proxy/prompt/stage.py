"""The stage that sets `Request.prompt`, and remembers the reply for the next."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

import msgspec

from proxy.config.models import ModelSettings
from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.items import Call, Item
from proxy.core.request import Prompt, Request, amended
from proxy.core.stream import Next, Stream
from proxy.model.escape import unescape
from proxy.model.model import Model
from proxy.model.template.kept import with_thoughts
from proxy.model.template.thinking import settle
from proxy.prompt.answer import with_schema
from proxy.prompt.encoder import PromptEncoder, Segment, well_formed
from proxy.prompt.growth import Grown, Growth
from proxy.prompt.ids import TokenIds
from proxy.telemetry import metrics, tracing

A = TypeVar("A")
T = TypeVar("T")

_INLINE_SIZE = 8_000
"""Characters. Up to here, rendering costs less than the hand-over to a thread and back."""
_ITEM_SIZE = 200
"""What a message costs the template, in characters."""
_SLICE = 2**18
"""Characters that are counted at a time in a huge prompt."""
_HUGE = 2**20
_THREADS = ThreadPoolExecutor(2, thread_name_prefix="prompt")
"""Few, since each one competes with the event loop for the GIL."""


class PromptStage:
    def __init__(self, model: Model, settings: ModelSettings, context: int | None = None) -> None:
        """`context` is the context length, where more is known of it than the files say."""
        self._model = model
        self._context = settings.context_length or context or model.context_length
        self._undetected = settings.tool_format == "auto" and model.formats.tool is None
        self._keeps = settings.keep_thoughts
        cache_bytes = settings.token_cache_mb << 20
        self._encoder = PromptEncoder(model.tokenizer, model.controls, model.escaper, cache_bytes)
        self.encode_rest = self._encoder.encode_rest
        finished = with_schema if settings.show_response_schema else lambda request: request
        room = settings.reply_cache_mb << 20
        self._growth = Growth(model, room, finished, self._fresh, self._rest)
        self._reused = metrics.REUSED_TOKENS.labels(settings.name)

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        if (raw := request.raw) is not None:
            return await call_next(replace(request, prompt=await _run(request, self._raw, raw)))
        warnings = self._check(request)
        grown = await self._grow(request)
        stream = await call_next(amended(request, prompt=grown.prompt))
        stream.warnings += warnings
        if request.purpose == "generate":
            self._report(request.model, grown)
            stream.on_finish(partial(self._growth.remember, grown))
        return stream

    async def render(self, request: Request) -> Prompt:
        if request.raw is not None:
            return await _run(request, self._raw, request.raw)
        return (await self._grow(request)).prompt

    async def tokenize(self, text: str, framed: bool) -> list[int]:
        def encode(text: str) -> list[int]:
            self._refuse_huge(text, "raw")
            return self._model.tokenizer.encode(well_formed(text), framed=framed)

        return await _run(Request("", "", raw=text), encode, text)

    async def _grow(self, request: Request) -> Grown:
        if self._keeps and request.thinking.keep is None:
            request = replace(request, thinking=replace(request.thinking, keep=True))
        # A template that loses parts of tools is tried on each new one, which takes long.
        slow = bool(request.head) and self._model.template.with_tools.listing.lossy
        if slow or not _is_short(request):
            return await _in_thread(self._checked, request)
        recalled = self._growth.recall(request)
        if recalled.restored > _INLINE_SIZE:  # A short history may stand for long thoughts.
            return await _in_thread(partial(self._growth.grow, request), recalled)
        return self._growth.grow(request, recalled)

    def _checked(self, request: Request) -> Grown:
        # Escaping can make a text fifteen times as long, so the messages are counted before it too.
        self._refuse_huge("".join(map(_text, request.items)), "items")
        return self._growth.grow(request, self._growth.recall(request))

    def _fresh(self, request: Request) -> tuple[Prompt, list[Segment]]:
        model = self._model
        template = model.template.choose(request.tools)
        if request.thinking.keep:
            escaped, opening = with_thoughts(template, request, model.formats, model.escaper)
        else:
            escaped, opening = template.render(request)
        text = well_formed(unescape(escaped))
        self._refuse_huge(text, "items")
        segments = self._encoder.encode(escaped, request.serving.salt)
        ids = TokenIds.join(segment.ids for segment in segments)
        return Prompt(ids, text, unescape(opening)), segments

    def _rest(self, escaped: str) -> TokenIds:
        self._refuse_huge(unescape(escaped), "items")
        return self._encoder.encode_rest(escaped)

    def _report(self, model: str, grown: Grown) -> None:
        if grown.reused:
            self._reused.inc(grown.reused)
        tracing.describe("proxy.prompt.reused_tokens", grown.reused)
        if grown.miss:
            metrics.PROMPT_MISSES.labels(model, grown.miss).inc()
            tracing.describe("proxy.prompt.miss", grown.miss)

    def _raw(self, raw: str | tuple[int, ...]) -> Prompt:
        tokenizer = self._model.tokenizer
        text = well_formed(raw) if isinstance(raw, str) else ""
        self._refuse_huge(text, "raw")
        ids = tokenizer.encode(text, framed=True) if isinstance(raw, str) else raw
        if not ids:
            raise InvalidRequest("the prompt is empty", param="raw")
        if min(ids) < 0 or max(ids) >= tokenizer.vocab_size:
            raise InvalidRequest(
                f"token ids must be from 0 to {tokenizer.vocab_size - 1}", param="raw"
            )
        return Prompt(TokenIds.of(ids), text)

    def _refuse_huge(self, text: str, param: str) -> None:
        """Tokenizing takes many times a text's size, and aborts the process if that is not there.

        Slices give only a rough count, so the exact limit is left to the workers' stage.
        """
        if len(text) <= _HUGE or self._context is None:
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self._model.tokenizer.encode(well_formed(text[start : start + _SLICE])))
            if count > max(_HUGE, 2 * self._context):
                raise ContextOverflow(
                    f"The prompt has at least {count} tokens, but the model's maximum context "
                    f"length is {self._context} tokens. Shorten the prompt.",
                    prompt_tokens=count,
                    context_length=self._context,
                    param=param,
                )

    def _check(self, request: Request) -> list[str]:
        """Refuse, or warn of, what the request asks and this model cannot give."""
        if request.round.previous:
            return []
        warnings = []
        template = self._model.template.choose(request.tools)
        if request.tools and self._undetected and request.tool_choice.mode == "auto":
            problem = "no tool format is known for this model; set `tool_format`"
            if not template.lists_tools:
                raise InvalidRequest(
                    f"the chat template ignores tools, and {problem}", param="tools"
                )
            warnings.append(f"tool calls stay in the content: {problem}")
        if request.tools and template.listing.mute:
            names = ", ".join(tool.name for tool in request.tools)
            warnings.append(
                f"the chat template drops the descriptions, and maybe parameters, of {names}"
            )
        if (
            self._model.formats.reasoning
            and not template.switches.can_stop
            and settle(request.thinking, request.template_args).enabled is False
        ):
            warnings.append("the model's chat template has no switch that turns reasoning off")
        return warnings


async def _run(request: Request, work: Callable[[A], T], argument: A) -> T:
    return work(argument) if _is_short(request) else await _in_thread(work, argument)


def _in_thread(work: Callable[[A], T], argument: A) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, argument)


def _text(item: Item) -> str:
    return item.arguments if isinstance(item, Call) else item.text


def _is_short(request: Request) -> bool:
    size = len(request.raw or ())
    for item in request.items:
        size += _ITEM_SIZE + len(_text(item))
        if size > _INLINE_SIZE:
            return False
    if any(rest := (request.tools, request.template_args, request.constraint)):
        try:
            size += len(msgspec.json.encode(rest))
        except (RecursionError, UnicodeEncodeError):
            return False  # rendering says what is wrong
    return size <= _INLINE_SIZE
