"""What comes back up the chain. Every API encodes these same events.

A run ends with exactly one `Finish`, or raises. A call is `CallStart`, any number of `CallDelta`
and `CallEnd`; calls never interleave. How text is cut into deltas carries no meaning.

Events are made for every token, so they are not frozen, which would double their cost. Treat them
as immutable all the same.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from proxy.core.items import Call, Item
from proxy.core.request import Generation, Tool


@dataclass(slots=True)
class Started:
    """A round began. Only token-level workers send it, since only they know the count by then."""

    prompt_tokens: int


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ThoughtDelta:
    text: str


@dataclass(slots=True)
class CallStart:
    id: str
    name: str


@dataclass(slots=True)
class CallDelta:
    text: str
    """More of the JSON arguments."""


@dataclass(slots=True)
class CallEnd:
    call: Call
    """The whole call: its arguments are the deltas, joined."""
    complete: bool = True
    """False if the output ended or broke inside the arguments. Such a call is never executed."""
    source: str = ""
    """The call as the model wrote it, markup included."""
    fault: Literal["cut", "malformed"] = "cut"
    """Why it is not `complete`. Read it through `ending`."""

    @property
    def ending(self) -> Literal["whole", "cut", "malformed"]:
        """`cut` if the output ended inside the call. `malformed` if the model finished the call,
        but its arguments are no JSON object."""
        return "whole" if self.complete else self.fault


@dataclass(slots=True)
class Span:
    """A stretch of output that the scanner labelled, and that no middleware has claimed yet.

    Its owner replaces it by `events`, which are none for plain markup. Unclaimed, it becomes a
    `TextDelta` of `raw`. Spans and text deltas together spell the output exactly.
    """

    owner: Literal["thought", "call"]
    raw: str
    events: tuple[Event, ...] = ()


@dataclass(slots=True)
class Logprob:
    token: bytes
    logprob: float
    top: tuple[Logprob, ...] = ()


@dataclass(slots=True)
class Logprobs:
    tokens: list[Logprob]


@dataclass(slots=True)
class McpListed:
    """The tools that one MCP server offers to this request, or why it offers none."""

    server: str
    tools: tuple[Tool, ...]
    error: str | None = None


@dataclass(slots=True)
class McpCall:
    """The proxy took a call on itself. A `McpResult` follows, perhaps after other events."""

    server: str
    call: Call
    """With the name that the model was offered."""
    approval_id: str | None = None


@dataclass(slots=True)
class McpResult:
    call_id: str
    text: str
    """What the model is shown."""
    is_error: bool = False


@dataclass(slots=True)
class ApprovalNeeded:
    """A call waits for the client's `Approval`. The reply ends without another round."""

    id: str
    server: str
    call: Call


@dataclass(slots=True)
class RoundBreak:
    """The text that follows is a later round's, and the text before it ends in mid-line. Where
    the two become one message, a blank line parts them."""


@dataclass(slots=True)
class Choice:
    """With `n` above 1, the rest of this batch belongs to that run. Only `routing` sees it."""

    index: int


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int = 0
    completion: int = 0
    cached: int = 0
    """Part of `prompt`."""
    reasoning: int = 0
    """Part of `completion`."""

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.prompt + other.prompt,
            self.completion + other.completion,
            self.cached + other.cached,
            self.reasoning + other.reasoning,
        )


@dataclass(slots=True)
class Tally:
    """With `Request.tally`, it opens each batch of a round: what that batch adds to the usage."""

    more: Usage


@dataclass(slots=True)
class Ids:
    """With `Request.token_ids`: a round's prompt, once, and what is new of its output."""

    prompt: list[int] | None
    output: list[int] | None
    """None if the worker did not tell all of them."""
    later: bool = False
    """The round is not the reply's first. It is told whole, when it ends."""


@dataclass(slots=True)
class Compacting:
    """The model has begun to summarize the conversation. A `Compacted` follows."""


@dataclass(slots=True)
class Compacted:
    summary: str | None
    """None if the model wrote none."""
    items: tuple[Item, ...] | None
    """The conversation from here on, if there is a summary."""
    usage: Usage
    round: int
    """How many rounds of the reply came before."""
    last: bool
    """The reply ends here."""


@dataclass(frozen=True, slots=True)
class Clearance:
    kind: Literal["thoughts", "results"]
    count: int
    """Of turns, or of calls."""
    tokens: int


@dataclass(slots=True)
class Cleared:
    """What a round's prompt left out of the conversation, at the client's wish."""

    edits: tuple[Clearance, ...]


FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter"]


@dataclass(slots=True)
class Finish:
    reason: FinishReason
    usage: Usage
    stop: str | None = None
    """The stop string that ended the run, if one did."""
    generation: Generation | None = None
    rounds: tuple[Usage, ...] = ()
    """The usage of each round, if the reply had several or a summary. `usage` is the sum of all."""
    last_input: bool = False
    """The client is told the last round's input in place of the sum."""

    @property
    def reported(self) -> Usage:
        """The usage that the client is told."""
        if not (self.last_input and self.rounds):
            return self.usage
        return replace(self.usage, prompt=self.rounds[-1].prompt, cached=self.rounds[-1].cached)


Event: TypeAlias = (
    Started
    | TextDelta
    | ThoughtDelta
    | CallStart
    | CallDelta
    | CallEnd
    | Span
    | Logprobs
    | McpListed
    | McpCall
    | McpResult
    | ApprovalNeeded
    | RoundBreak
    | Choice
    | Tally
    | Ids
    | Compacting
    | Compacted
    | Cleared
    | Finish
)
