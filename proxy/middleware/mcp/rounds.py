"""What the model is asked in each round of a reply: the conversation so far, within the budgets.

Each round extends the tokens of the one before, unless a result that they hold had to be cut.
"""

from dataclasses import dataclass, replace

from proxy import (
    ContextOverflow,
    Finish,
    FinishReason,
    Item,
    Next,
    Request,
    Stream,
    ToolChoice,
    Usage,
)
from proxy.config.mcp import McpLoopSettings
from proxy.mcp import Toolset
from proxy.middleware.mcp.transcript import Transcript

_ANSWER_TOKENS = 2048
"""The room that results must leave in the context, unless they are shorter than that."""


@dataclass
class Rounds:
    request: Request
    toolset: Toolset
    transcript: Transcript
    settings: McpLoopSettings
    call_next: Next

    def __post_init__(self) -> None:
        self._next = self.request.round
        self._tools = (*self.request.tools, *[x.tool for x in self.toolset.offered.values()])
        self.choice = self.request.tool_choice
        """That of the latest round."""
        self.usage = Usage()
        self._usages: list[Usage] = []
        self.resumed = False

    def advance(self, calls_spent: bool, only_searched: bool) -> None:
        """A round's results are in. Settle what the next may call."""
        self.resumed = True
        if calls_spent or self._spent():
            self.choice = ToolChoice("none")
        elif self.choice.after or not only_searched:  # A search is a required call only if named.
            self.choice = self._relaxed()

    async def resume(self) -> Stream | None:
        """The round that follows results, or None if the context or `max_tokens` is used up."""
        try:
            return None if self.tokens_left() == 0 else await self.start()
        except ContextOverflow:
            return None

    def record(self, items: list[Item], finish: Finish) -> None:
        self.transcript.add_turn(items, prefilled=self.request.prefill and not self.resumed)
        # The request's own reserve was for this reply, which may now use it up.
        index = self._next.index + 1
        self._next = replace(self._next, index=index, previous=finish.generation, reserve=0)
        self.usage += finish.usage
        self._usages.append(finish.usage)

    def finish(self, reason: FinishReason, stop: str | None) -> Finish:
        """The end of the whole reply."""
        if len(self._usages) < 2:
            return Finish(reason, self.usage, stop)
        mode = self.settings.usage
        # Codex takes a reply's usage for the size of its context, and would compact for nothing.
        last = mode == "last" or (mode == "auto" and self.request.caller.is_codex)
        return Finish(reason, self.usage, stop, rounds=tuple(self._usages), last_input=last)

    def tokens_left(self) -> int | None:
        """The request's `max_tokens` covers all rounds."""
        limit = self.request.sampling.max_tokens
        return None if limit is None else max(limit - self.usage.completion, 0)

    def _spent(self) -> bool:
        tokens, limit = self.usage.prompt + self.usage.completion, self.settings.max_tokens
        return self._next.index >= self.settings.max_rounds or (
            limit is not None and tokens >= limit
        )

    def _relaxed(self) -> ToolChoice:
        """A choice that forces one of the client's own tools has not been met yet, so it stays."""
        choice = self.request.tool_choice
        if choice.mode != "required" or not any(map(choice.allows, self.toolset.offered)):
            return choice
        return choice.after or replace(choice, mode="auto")

    async def start(self) -> Stream:
        """Start a round, cutting MCP results until they leave room for an answer."""
        while True:
            cuttable = self.transcript.cuttable()
            try:
                return await self.call_next(self._next_request(min(cuttable, _ANSWER_TOKENS)))
            except ContextOverflow:
                if not cuttable:
                    raise
            self.transcript.shorten()

    def _next_request(self, reserve: int) -> Request:
        request, left = self.request, self.tokens_left()
        sampling = request.sampling
        # The round after a named call may call any tool. It can extend this one's prompt only if
        # that shows them all.
        widens = self.choice.after and any(map(self.choice.allows, self.toolset.offered))
        round = replace(
            self._next,
            resumed=self.resumed,
            narrow=self._next.narrow and not widens,
            reserve=min(left or reserve, reserve) or self._next.reserve,
        )
        if self.resumed:
            sampling = replace(sampling, max_tokens=left, min_tokens=None, clamp=True)
        return replace(
            request,
            items=self.transcript.items(),
            tools=self._tools,
            tool_choice=self.choice,
            sampling=sampling,
            prefill=request.prefill and not self.resumed,
            round=round,
        )
