"""Rounds of generation and tool use, joined into one stream with one `Finish`.

A round is followed by another only if all its calls were the proxy's and all have results. A tool
that is not read-only starts only once its round has ended well. Every `McpCall` gets its
`McpResult`, unless the stream fails or is closed, which cancels the tools that still run.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import takewhile

import structlog

from proxy.config.mcp import McpLoopSettings
from proxy.core.errors import InvalidRequest, ProxyError, Unavailable
from proxy.core.events import Event, Finish, FinishReason, McpCall, Usage
from proxy.core.request import Approval, Generation, Request, ToolChoice
from proxy.core.stream import Next, Stream
from proxy.mcp import Hub, Toolset
from proxy.middleware.mcp import approvals, hidden
from proxy.middleware.mcp.calls import Calls, Job
from proxy.middleware.mcp.round import Round
from proxy.middleware.mcp.transcript import Clipped, Entry, Transcript
from proxy.store.base import Store

log = structlog.get_logger(__name__)

_ANSWER_TOKENS = 2048
"""The room that results must leave in the context."""
_TOO_LONG = "context_length_exceeded"


class McpLoop:
    def __init__(self, hub: Hub, store: Store, settings: McpLoopSettings) -> None:
        self._hub = hub
        self._store = store
        self._settings = settings

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        if not self._hub.concerns(request):
            return await call_next(request)
        toolset = await self._hub.offer(request)
        choice = _resolve_choice(request, toolset)
        if request.n > 1 and any(map(choice.allows, toolset.offered)):
            raise InvalidRequest(
                "n must be 1 while MCP tools are on offer, since each choice would run them. "
                'Set tool_choice to "none" to sample several answers without tools.',
                param="n",
            )
        transcript = Transcript(await self._history(request, toolset))
        calls = Calls(self._hub, toolset, request, self._settings)
        request = replace(request, tool_choice=choice)
        reply = _Reply(request, toolset, transcript, calls, call_next, self._store, self._settings)
        return await reply.open()

    async def _history(self, request: Request, toolset: Toolset) -> list[Entry]:
        if request.mcp.visible:
            return list(request.items)
        try:
            return await hidden.restore(self._store, request)
        except Unavailable:
            if not all(offer.read_only for offer in toolset.offered.values()):
                raise  # The model could repeat a side effect.
            toolset.warnings.append("earlier MCP calls are left out: the store is unavailable")
            return list(request.items)


class _Reply:
    def __init__(
        self,
        request: Request,
        toolset: Toolset,
        transcript: Transcript,
        calls: Calls,
        call_next: Next,
        store: Store,
        settings: McpLoopSettings,
    ) -> None:
        self._request = request
        self._toolset = toolset
        self._transcript = transcript
        self._calls = calls
        self._call_next = call_next
        self._store = store
        self._settings = settings
        prefill = takewhile(hidden.is_assistants, reversed(transcript.entries))
        self._start = len(transcript.entries) - len(list(prefill))
        self._rounds = 0
        self._resumed = False
        self._usage = Usage()
        self._previous: Generation | None = None
        self._choice = request.tool_choice
        self._stream: Stream | None = None
        self._unreported: list[Clipped] = []

    async def open(self) -> Stream:
        """Start the first round before answering, so that its errors get a real HTTP status."""
        answered = await approvals.redeem(self._store, self._request, self._toolset)
        if not answered:
            self._stream = await self._generate()
        stream = Stream(self._events(answered)).on_close(self._aclose)
        stream.warnings += [
            *self._toolset.warnings,
            *(self._stream.warnings if self._stream else ()),
        ]
        return stream

    async def _aclose(self) -> None:
        try:
            if self._stream:
                await self._stream.aclose()
        finally:
            await self._calls.aclose()

    async def _events(self, answered: list[tuple[Approval, Job]]) -> AsyncIterator[list[Event]]:
        try:
            yield list(self._toolset.listings)
            if answered:
                yield self._act_on(answered)
                async for events in self._collect([job for _, job in answered]):
                    yield events
            needs_break = False
            while True:
                self._stream = self._stream or await self._resume()
                yield self._report()
                if self._stream is None:
                    yield [Finish("length", self._usage)]
                    return
                current = Round(self._calls, self._choice, needs_break)
                async with self._stream as stream:
                    async for events in stream:
                        yield current.feed(events)
                self._stream = None
                reason = self._end_round(current)
                yield await self._dispatch(current.jobs, reason)
                async for events in self._collect(current.jobs):
                    yield events
                if reason:
                    yield [*self._report(), await self._finish(current, reason)]
                    return
                if text := current.text:
                    one_message = not self._request.mcp.visible and not self._request.constraint
                    needs_break = one_message and not text[-1].isspace()
        except ProxyError as error:
            # The official SDKs resend a request that failed, which would run its tools again.
            error.retry = error.retry and not self._calls.had_effects
            yield self._report()
            raise

    def _act_on(self, answered: list[tuple[Approval, Job]]) -> list[Event]:
        for approval, job in answered:
            if approval.approved:
                self._calls.start(job)
            else:
                why = f": {approval.reason}" if approval.reason else ""
                self._calls.refuse(job, "declined", f"The user declined this call{why}")
        self._transcript.entries += [job.call for _, job in answered]
        return [McpCall(job.server, job.call, job.approval_id) for _, job in answered]

    def _end_round(self, current: Round) -> FinishReason | None:
        """Record a round. Returns the reason to end the reply, or None if it goes on."""
        finish = current.finish
        assert finish is not None
        self._transcript.add_reply(current.items(), self._request.prefill and not self._resumed)
        self._rounds += 1
        self._usage += finish.usage
        self._previous = finish.generation
        if not current.jobs or finish.reason in ("length", "content_filter"):
            return finish.reason
        if current.client_calls:
            return "tool_calls"
        if self._choice.mode == "none" or any(map(_needs_approval, current.jobs)):
            return "stop"
        return "length" if self._tokens_left() == 0 else None

    async def _dispatch(self, jobs: list[Job], reason: FinishReason | None) -> list[Event]:
        """Start the waiting calls. Returns the events of those that need approval."""
        asked: list[Event] = []
        cut_short = reason in ("length", "content_filter")
        # Asking comes first, so that a store that is down fails the reply before any side effect.
        for job in filter(_needs_approval, jobs):
            assert job.offer is not None
            if cut_short:
                asked.append(McpCall(job.server, job.call))
            else:
                asked.append(await approvals.ask(self._store, self._request, job.call, job.offer))
        for job in jobs:
            if job.waiting and cut_short:
                self._calls.refuse(job, "cut_short", "The reply was cut short")
            elif job.waiting and not _needs_approval(job):
                self._calls.start(job)
        return asked

    async def _collect(self, jobs: list[Job]) -> AsyncIterator[list[Event]]:
        """Wait for results. One that may yet be cut is reported once the model has taken it."""
        for job in jobs:
            if job.task:
                await job.task
            if job.result:
                self._resumed = True
                self._transcript.entries.append(job.result)
                self._unreported.append(job.result)
                if all(result.final for result in self._unreported):
                    yield self._report()

    def _report(self) -> list[Event]:
        results, self._unreported = self._unreported, []
        return [result.event() for result in results]

    async def _finish(self, last: Round, reason: FinishReason) -> Finish:
        if last.client_calls and self._resumed and not self._request.mcp.visible:
            reply = self._transcript.entries[self._start :]
            try:
                await hidden.save(self._store, self._request, reply, last.client_calls)
            except Unavailable as error:
                # The tools have run and the call is sent. Failing now would only invite a repeat.
                log.error("mcp rounds not stored", request_id=self._request.id, error=error.message)
        return Finish(reason, self._usage, last.finish.stop if last.finish else None)

    async def _resume(self) -> Stream | None:
        """The next round, or None if the context is full."""
        try:
            return await self._generate()
        except InvalidRequest as error:
            if error.code != _TOO_LONG:
                raise
            return None

    async def _generate(self) -> Stream:
        """Start a round, cutting MCP results until they leave room for an answer."""
        self._choice = self._next_choice()
        reserve = min(self._tokens_left() or _ANSWER_TOKENS, _ANSWER_TOKENS)
        while True:
            can_cut = self._transcript.can_shorten()
            try:
                return await self._call_next(self._next_request(reserve if can_cut else 0))
            except InvalidRequest as error:
                if error.code != _TOO_LONG or not can_cut:
                    raise
            fresh = set(map(id, self._unreported))
            if any(id(result) not in fresh for result in self._transcript.shorten()):
                self._previous = None  # Its tokens hold a result as it was before this cut.

    def _next_choice(self) -> ToolChoice:
        choice, limit = self._request.tool_choice, self._settings.max_tokens
        if not self._resumed:
            return choice
        if (
            self._calls.spent
            or self._rounds >= self._settings.max_rounds
            or (limit is not None and self._usage.prompt + self._usage.completion >= limit)
        ):
            return ToolChoice("none")
        if choice.mode != "required":
            return choice
        return ToolChoice("auto", None if choice.named else choice.names, choice.parallel)

    def _next_request(self, reserve: int) -> Request:
        request = self._request
        sampling = replace(request.sampling, reserve=reserve)
        if self._resumed:
            sampling = replace(
                sampling, max_tokens=self._tokens_left(), min_tokens=None, clamp=True
            )
        return replace(
            request,
            items=self._transcript.items(),
            tools=(*request.tools, *(offer.tool for offer in self._toolset.offered.values())),
            tool_choice=self._choice,
            sampling=sampling,
            prefill=request.prefill and not self._resumed,
            previous=self._previous,
        )

    def _tokens_left(self) -> int | None:
        """The request's `max_tokens` covers all rounds."""
        limit = self._request.sampling.max_tokens
        return None if limit is None else max(limit - self._usage.completion, 0)


def _needs_approval(job: Job) -> bool:
    return job.waiting and job.offer is not None and job.offer.ask


def _resolve_choice(request: Request, toolset: Toolset) -> ToolChoice:
    """Turn the MCP tools that `tool_choice` names by server into the names that are on offer."""
    choice = request.tool_choice
    down = [listing.server for listing in toolset.listings if listing.error]
    for label, tool in request.mcp.choice:
        names = tuple(
            name
            for name, offer in toolset.offered.items()
            if offer.server.label == label and tool in (None, name, offer.name)
        )
        if not names and label not in down:
            raise InvalidRequest(
                f"tool_choice names {tool or 'any tool'} of the MCP server {label!r}, "
                "which is not on offer.",
                param="tool_choice",
            )
        choice = replace(choice, names=(*(choice.names or ()), *names))
    if down and choice.mode == "required":
        available = [*toolset.offered, *(tool.name for tool in request.tools)]
        if not any(map(choice.allows, available)):
            raise Unavailable(
                f"tool_choice requires a call, and the MCP server {down[0]} is unavailable."
            )
    return choice
