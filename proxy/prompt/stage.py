"""The stage that sets `Request.prompt`, and remembers the reply for the next."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import TypeVar

import msgspec

from proxy.config.models import ModelSettings
from proxy.core.aside import HEAVY
from proxy.core.errors import InvalidRequest
from proxy.core.items import Call, Item, Result, Text, Thought
from proxy.core.request import Prompt, Request, amended
from proxy.core.stream import Next, Stream
from proxy.model.model import Model
from proxy.model.pieces import PIECE
from proxy.model.template.kept import with_thoughts
from proxy.model.template.thinking import settle
from proxy.prompt.answer import with_schema
from proxy.prompt.counter import EXACT, WAITER, Counter, Waiter
from proxy.prompt.encoder import PromptEncoder, Segment, prompt_of, well_formed
from proxy.prompt.growth import Grown, Growth
from proxy.prompt.ids import TokenIds
from proxy.telemetry import metrics, tracing

A = TypeVar("A")
T = TypeVar("T")

_INLINE_SIZE = 8_000
"""Characters. Up to here, rendering costs less than the hand-over to a thread and back."""
_ITEM_SIZE = 200
"""What a message costs the template, in characters."""
_TOKEN_SIZE = 6
"""Characters. Text with more than this for each token of the context is unlikely to fit."""
_THREADS = ThreadPoolExecutor(2, thread_name_prefix="prompt")
"""Few, since each one competes with the event loop for the GIL."""
_SLOW_LANE = ThreadPoolExecutor(1, thread_name_prefix="huge-prompt")
"""Huge prompts take their memory one at a time, and hold up only each other."""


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
        encode = partial(self._encode_raw, framed=framed)
        return await _run(Request("", "", raw=text), encode, text)

    async def _grow(self, request: Request) -> Grown:
        if self._keeps and request.thinking.keep is None:
            request = replace(request, thinking=replace(request.thinking, keep=True))
        # A template that loses parts of tools is tried on each new one, which takes long.
        slow = self._model.template.with_tools.listing.lossy and bool(request.head)
        size = _size(request)
        if slow or not _is_short(request, size):
            return await _in_thread(size, partial(self._checked, huge=size > EXACT), request)
        recalled = self._growth.recall(request)
        if recalled.restored > _INLINE_SIZE:  # A short history may stand for long thoughts.
            return await _in_thread(size, partial(self._growth.grow, request), recalled)
        return self._growth.grow(request, recalled)

    def _checked(self, request: Request, huge: bool) -> Grown:
        # Rendering copies a text several times, and escaping can make it fifteen times as long.
        if huge:
            self._refuse_huge([_text(x) for x in request.items if type(x) is not Thought], slack=0)
        if HEAVY.get():
            self._refuse_huge([*_asides(request)], slack=EXACT)
        return self._growth.grow(request, self._growth.recall(request))

    def _fresh(self, request: Request) -> tuple[Prompt, list[Segment]]:
        model = self._model
        template = model.template.choose(request.tools)
        if request.thinking.keep or request.round.aside:
            escaped, opening = with_thoughts(template, request, model.formats, model.escaper)
        else:
            escaped, opening = template.render(request)
        segments = self._encoder.encode(escaped, request.serving.salt, self._counter(escaped))
        return prompt_of(segments, opening), segments

    def _rest(self, escaped: str) -> TokenIds:
        return self._encoder.encode_rest(escaped, self._counter(escaped))

    def _counter(self, text: str) -> Counter | None:
        return Counter(self._context, "items") if len(text) > PIECE else None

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
        ids = self._encode_raw(text, framed=True) if isinstance(raw, str) else raw
        if not ids:
            raise InvalidRequest("the prompt is empty", param="raw")
        if min(ids) < 0 or max(ids) >= tokenizer.vocab_size:
            raise InvalidRequest(
                f"token ids must be from 0 to {tokenizer.vocab_size - 1}", param="raw"
            )
        return Prompt(TokenIds.of(ids), text)

    def _encode_raw(self, text: str, framed: bool) -> list[int]:
        tokenizer, text = self._model.tokenizer, well_formed(text)
        if len(text) <= PIECE:
            return tokenizer.encode(text, framed=framed)
        ids = Counter(self._context, "raw").encode(tokenizer.encode, text)
        return tokenizer.frame(ids) if framed else ids

    def _refuse_huge(self, texts: list[str], slack: int) -> None:
        """Count texts that are unlikely to fit before anything is made of them."""
        if sum(map(len, texts)) > max(EXACT, _TOKEN_SIZE * (self._context or 0)):
            counter, encode = Counter(self._context, "items", slack), self._model.tokenizer.encode
            for text in texts:
                counter.encode(lambda piece: encode(well_formed(piece)), text)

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
    size = _size(request)
    return work(argument) if _is_short(request, size) else await _in_thread(size, work, argument)


async def _in_thread(size: int, work: Callable[[A], T], argument: A) -> T:
    threads = _SLOW_LANE if size > 4 * EXACT else _THREADS
    context, waiter = Context(), Waiter()
    context.run(WAITER.set, waiter)
    context.run(HEAVY.set, HEAVY.get())
    try:
        return await asyncio.wrap_future(threads.submit(context.run, work, argument))
    finally:
        waiter.gone = True


def _size(request: Request) -> int:
    """The characters of its texts."""
    size = len(request.raw or ())
    for item in request.items:
        size += len(_text(item))
    for tool in request.tools:
        size += len(tool.description or "")
    return size


def _text(item: Item) -> str:
    return item.arguments if isinstance(item, Call) else item.text


def _asides(request: Request) -> Iterator[str]:
    """What a template is given and may leave out."""
    for item in request.items:
        match item:
            case Thought(text) | Result(call_id=text) | Text(name=str(text)):
                yield text
            case Call():
                yield from (item.id, item.name)
    with suppress(TypeError, RecursionError, UnicodeEncodeError):  # Rendering says what is wrong.
        yield msgspec.json.encode((request.head, request.template_args)).decode()


def _is_short(request: Request, size: int) -> bool:
    size += _ITEM_SIZE * len(request.items)
    if size > _INLINE_SIZE or HEAVY.get():
        return False
    if request.tools or request.template_args or request.constraint:
        try:
            schemas = [(tool.name, tool.parameters) for tool in request.tools]
            rest = schemas, request.template_args, request.constraint
            size += len(msgspec.json.encode(rest))
        except (RecursionError, UnicodeEncodeError):
            return False  # rendering says what is wrong
    return size <= _INLINE_SIZE
