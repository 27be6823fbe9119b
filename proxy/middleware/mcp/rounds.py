"""What the model is asked in each round of a reply: the conversation so far, within the budgets.

Each round extends the tokens of the one before, unless a result that they hold had to be cut.
"""

from dataclasses import replace

from proxy.config.mcp import McpLoopSettings
from proxy.core.errors import InvalidRequest
from proxy.core.events import Finish, Usage
from proxy.core.items import Item
from proxy.core.request import Generation, Request, ToolChoice
from proxy.core.stream import Next, Stream
from proxy.mcp import Toolset
from proxy.middleware.mcp.transcript import Transcript

_ANSWER_TOKENS = 2048
"""The room that results must leave in the context, unless they are shorter than that."""
_TOO_LONG = "context_length_exceeded"


class Rounds:
    def __init__(
        self,
        request: Request,
        toolset: Toolset,
        transcript: Transcript,
        settings: McpLoopSettings,
        call_next: Next,
    ) -> None:
        self._request = request
        self._toolset = toolset
        self._settings = settings
        self._call_next = call_next
        self._count = 0
        self._previous: Generation | None = None
        self.transcript = transcript
        self.choice = request.tool_choice
        """That of the latest round."""
        self.usage = Usage()
        self.resumed = False

    async def first(self) -> Stream:
        return await self._generate()

    async def resume(self, calls_spent: bool) -> Stream | None:
        """The round that follows results, or None if the context or `max_tokens` is used up."""
        self.resumed = True
        self.choice = ToolChoice("none") if calls_spent or self._spent() else self._relaxed()
        try:
            return None if self.tokens_left() == 0 else await self._generate()
        except InvalidRequest as error:
            if error.code != _TOO_LONG:
                raise
            return None

    def record(self, items: list[Item], finish: Finish) -> None:
        self.transcript.add_turn(items, prefilled=self._request.prefill and not self.resumed)
        self._count += 1
        self._previous = finish.generation
        self.usage += finish.usage

    def tokens_left(self) -> int | None:
        """The request's `max_tokens` covers all rounds."""
        limit = self._request.sampling.max_tokens
        return None if limit is None else max(limit - self.usage.completion, 0)

    def _spent(self) -> bool:
        tokens, limit = self.usage.prompt + self.usage.completion, self._settings.max_tokens
        return self._count >= self._settings.max_rounds or (limit is not None and tokens >= limit)

    def _relaxed(self) -> ToolChoice:
        """A choice that forces one of the client's own tools has not been met yet, so it stays."""
        choice = self._request.tool_choice
        if choice.mode != "required" or not any(map(choice.allows, self._toolset.offered)):
            return choice
        return choice.after or replace(choice, mode="auto")

    async def _generate(self) -> Stream:
        """Start a round, cutting MCP results until they leave room for an answer."""
        while True:
            cuttable = self.transcript.cuttable()
            try:
                return await self._call_next(self._next_request(min(cuttable, _ANSWER_TOKENS)))
            except InvalidRequest as error:
                if error.code != _TOO_LONG or not cuttable:
                    raise
            if self.transcript.shorten():
                self._previous = None

    def _next_request(self, reserve: int) -> Request:
        request, left = self._request, self.tokens_left()
        sampling = request.sampling
        if reserve:
            sampling = replace(sampling, reserve=min(left or reserve, reserve))
        if self.resumed:
            sampling = replace(sampling, max_tokens=left, min_tokens=None, clamp=True)
        return replace(
            request,
            items=self.transcript.items(),
            tools=(*request.tools, *(offer.tool for offer in self._toolset.offered.values())),
            tool_choice=self.choice,
            sampling=sampling,
            prefill=request.prefill and not self.resumed,
            resumed=self.resumed,
            previous=self._previous,
        )
