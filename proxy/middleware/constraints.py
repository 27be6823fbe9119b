"""Attach the grammar that a request calls for, and hold the finished output to it.

What cannot be enforced is refused before a worker is asked. A request that asks for nothing passes
without its schemas being read.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import msgspec

from proxy import (
    ConfigError,
    Context,
    Grammar,
    InvalidRequest,
    ModelFacts,
    Next,
    Request,
    Stream,
    Text,
)
from proxy.config.middleware import ConstraintsSettings, MiddlewareSettings
from proxy.config.models import ModelSettings
from proxy.formats import Formats, ReasoningFormat, Scanner
from proxy.formats.families import TOOL_FORMATS
from proxy.grammar import precompile
from proxy.grammar.build import Builder, refusal, screen
from proxy.grammar.check import Check, promises
from proxy.grammar.rest import remainder, spells_the_thought
from proxy.grammar.wanted import Start, Wanted, callees
from proxy.store.cache import Cache

_MAX_BYTES = 4 * 1024 * 1024
_UPSTREAM = Formats(
    next(tool for tool in TOOL_FORMATS if tool.name == "qwen"), ReasoningFormat(name="upstream")
)
"""How a chat upstream's own thoughts and calls are written when they stay in the content."""


class Constraints:
    Settings = ConstraintsSettings

    def __init__(self, settings: ConstraintsSettings, context: Context) -> None:
        self.models: dict[str, Constrainer] = {}
        toggles, compiler = context.config.middleware, None
        if (seconds := settings.compile_seconds) and find_spec("xgrammar"):
            kind = precompile.Precompiler
            compiler = context.keep("compiler", partial(kind, seconds), seconds, kind.aclose)

        def learn(model: ModelFacts) -> None:
            build = partial(Constrainer, toggles, model, compiler)
            self.models[model.settings.name] = context.keep("grammars", build, build.args)

        context.on_model(learn)

    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]:
        return self.models[request.model](request, call_next)


class Constrainer:
    """The middleware, for one model."""

    def __init__(
        self,
        toggles: MiddlewareSettings,
        facts: ModelFacts,
        compiler: precompile.Precompiler | None = None,
    ) -> None:
        settings, model = toggles.constraints, facts.settings
        self._settings = settings
        self._name = model.name
        self._chat = facts.chat
        self.formats = facts.formats
        self._reasoning = toggles.reasoning.enabled
        self._tool_calls = toggles.tool_calls.enabled
        start = facts.grammar_start if model.grammar_start == "auto" else model.grammar_start
        self._gated = start == "after_reasoning"
        kinds = facts.grammars & {"json_schema"} if facts.chat else facts.grammars
        self._json_calls = facts.chat and bool(kinds)
        dialect = model.grammar_dialect.replace("auto", facts.grammar_dialect)
        self._builder = Builder(
            self.formats, model.grammar_backend, kinds, settings.max_calls, dialect == "legacy"
        )
        self.native = self._builder.native
        """The model's call format, if calls can be held to it."""
        self._built: Cache[tuple[Grammar | None]] = Cache("grammars")
        self._compiler = compiler if self._builder.tagged else None
        if settings.strict_level != "auto" and (obstacle := self._untagged(model)):
            raise ConfigError(
                f"middleware.constraints.strict_level = {settings.strict_level!r} needs structural "
                f"tags, but the model {model.name!r} {obstacle}"
            )

    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]:
        wanted = self._wanted(request)
        return call_next(request) if wanted is None else self._bound(request, wanted, call_next)

    async def _bound(self, request: Request, wanted: Wanted, call_next: Next) -> Stream:
        grammar = await self.grammar_for(wanted)
        request = replace(request, grammar=grammar)
        warnings = self._warnings(wanted, grammar)
        prompt, reasoning = request.prompt, self.formats.reasoning
        if grammar and _bare(grammar) and wanted.start == "open" and prompt and reasoning:
            # The worker writes the answer into the open thought, so it must not be read as one.
            request = replace(request, prompt=replace(prompt, start="closed"))
        check = Check(wanted, self._name, self._scanners(request))
        if grammar:
            rest = partial(self._rest, wanted, grammar, prompt.opening if prompt else "", check)
            request = replace(request, grammar=replace(grammar, rest=rest))
        stream = await call_next(request)
        stream.warnings += warnings
        return stream.pipe(check) if grammar or promises(wanted) else stream

    async def _rest(
        self, wanted: Wanted, grammar: Grammar, opening: str, check: Check, output: str
    ) -> Grammar | None:
        if not _bare(grammar) and (rest := remainder(wanted, self.formats, opening, output)):
            return await self.grammar_for(rest)
        reasoning = self.formats.reasoning
        if reasoning and wanted.start == "gated":
            waits = reasoning.state(opening + output) == "open"
            if waits or output.rstrip().endswith(reasoning.closers):
                return grammar  # The worker has not begun to apply it.
        check.unbind(wanted.start != "raw" and spells_the_thought(wanted, self.formats))
        return None

    async def grammar(self, request: Request) -> Grammar | None:
        wanted = self._wanted(request)
        return await self.grammar_for(wanted) if wanted else None

    def _untagged(self, model: ModelSettings) -> str | None:
        if model.grammar_backend != "xgrammar":
            return f"has grammar_backend = {model.grammar_backend!r}"
        if not self._builder.tagged:
            return "has workers that take none"
        if self.formats.tool and not self._builder.native:
            return f"has the tool format {self.formats.tool.name!r}, which no tag can express"
        return None

    def _wanted(self, request: Request) -> Wanted | None:
        choice, level, tools = request.tool_choice, self._settings.strict_level, request.tools
        binding = tools and (level != "auto" or not choice.parallel or any(x.strict for x in tools))
        chosen = choice.mode != "auto" or choice.names is not None
        if not (request.constraint or chosen or binding):
            return None
        allowed, forced = callees(request, level), choice.mode == "required"
        if forced and not allowed:
            raise InvalidRequest("A call is required, but no tool is allowed.", param="tool_choice")
        state = self.formats.state(request.prompt.opening if request.prompt else "")
        last = request.items[-1] if request.prefill and request.items else None
        prefill = last.text if isinstance(last, Text) and state != "open" else ""
        if self.formats.reasoning:
            prefill = prefill.rpartition(self.formats.reasoning.closers[0])[2]
        prefill = prefill.strip()
        start: Start = "closed" if prefill else state
        if request.raw is not None:
            start = "raw"
        elif self._gated and start != "closed":
            start = "gated"
        answer = None if forced else request.constraint
        barred = tuple(tool.name for tool in request.tools if not choice.allows(tool.name))
        wanted = Wanted(allowed, barred, forced, choice.parallel, answer, start, bool(prefill))
        if wanted.prefilled and not self._left_to_upstream(wanted):
            return self._continuable(wanted, prefill)
        return wanted

    def _left_to_upstream(self, wanted: Wanted) -> bool:
        """A chat upstream gets a grammar only for calls, and only if it cannot force them."""
        in_json = wanted.answer is not None and wanted.answer.kind.startswith("json_")
        return self._chat and not (
            self._json_calls and wanted.callees and (wanted.forced or in_json)
        )

    def _continuable(self, wanted: Wanted, prefill: str) -> Wanted | None:
        """A grammar begins at the first new token, so it cannot finish what a prefill began."""
        if wanted.answer:
            raise refusal("A prefilled answer cannot be constrained", wanted.param)
        tool = self._builder.native
        if (wanted.forced and not tool) or (tool and any(x in prefill for x in tool.openers)):
            if promises(wanted):
                raise refusal("A forced or strict call cannot follow this prefill", wanted.param)
            return None
        return wanted

    async def grammar_for(self, wanted: Wanted) -> Grammar | None:
        key = msgspec.json.encode(wanted)
        if len(key) > _MAX_BYTES:
            raise refusal(f"The constraints are larger than {_MAX_BYTES} bytes", wanted.param)
        if known := self._built.get(key):
            return known[0]
        grammar = await self._build(wanted)
        self._built.put(key, (grammar,), len(grammar.value) if grammar else 0)
        return grammar

    async def _build(self, wanted: Wanted) -> Grammar | None:
        if self._left_to_upstream(wanted):
            await asyncio.to_thread(screen, wanted)
            return None
        grammar = await asyncio.to_thread(self._builder.build, wanted)
        if grammar and self._compiler and (fault := await self._compiler.fault(grammar.value)):
            if looser := wanted.looser():
                return await self._build(looser)
            raise refusal(f"xgrammar cannot compile this: {fault.rstrip('.')}", wanted.param)
        return grammar

    def _warnings(self, wanted: Wanted, grammar: Grammar | None) -> list[str]:
        warnings = list(grammar.warnings if grammar else ())
        if grammar is None and not self._chat and any(x.strict for x in wanted.callees):
            warnings.append("strict tools are checked but not enforced on this model")
        if grammar and _bare(grammar) and wanted.start in ("open", "undecided"):
            warnings.append("the grammar starts at the first token, so the model does not think")
        if grammar and _bare(grammar) and wanted.callees and not grammar.tool_format:
            warnings.append(f"no tool can be called under {wanted.param} on this model")
        if self._gated and wanted.start == "raw":
            warnings.append("the worker applies the constraint only after a thought has closed")
        return warnings

    def _scanners(self, request: Request) -> Iterator[Scanner]:
        """Readers of the markup that stays in the content, made only if they are needed."""
        thought_stays = not (self._reasoning and request.thinking.separate)
        if request.raw is not None or (self._tool_calls and not thought_stays):
            return
        opening = request.prompt.opening if request.prompt and thought_stays else ""
        tool_format = request.grammar.tool_format if request.grammar else None
        if self._chat:
            yield _UPSTREAM.scanner("", request.tools)
        yield self.formats.scanner(opening, request.tools, tool_format=tool_format)


def _bare(grammar: Grammar) -> bool:
    return grammar.kind != "structural_tag"
