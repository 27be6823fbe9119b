"""The one request that every API decodes to.

A request is immutable: a stage passes on `dataclasses.replace(request, ...)`. The dictionaries
inside it are shared, and never changed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeAlias, TypeVar, cast

from proxy.core.items import Item, Turn

if TYPE_CHECKING:
    from proxy.core.edits import Edits
    from proxy.core.stream import NextTool, ToolResult, ToolRun

Json: TypeAlias = dict[str, Any]
Purpose: TypeAlias = Literal["generate", "count", "explain"]
SearchKind: TypeAlias = Literal["query", "pattern"]
GrammarKind: TypeAlias = Literal[
    "json_schema", "json_object", "regex", "choice", "grammar", "structural_tag"
]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    """A JSON Schema. None means that the tool takes no arguments."""
    strict: bool | None = None
    deferred: bool = False
    """It may be called, but the prompt's head leaves it out: its definition is text in an item,
    where it was found. A chat upstream, which renders its own prompt, gets it as any other."""


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """A named choice is `required` with one name and `parallel` off."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None
    """The only tools that may be called. None allows all."""
    parallel: bool = True
    after: ToolChoice | None = None
    """Set on a named choice, which forces the first call only: the choice for later rounds."""
    narrow: bool = True
    """The older name of `Round.narrow`."""
    barred: frozenset[str] = frozenset()
    """Tools that were removed in mid-conversation. They stay in the prompt's head."""

    def allows(self, name: str) -> bool:
        named = self.names is None or name in self.names
        return self.mode != "none" and named and name not in self.barred


@dataclass(frozen=True, slots=True)
class Constraint:
    """The shape that the client asked the answer to have."""

    kind: GrammarKind
    value: Any
    """A schema, None for `json_object`, a pattern, a list of choices, EBNF text, or a tag."""
    param: str
    """The client's name for the field, for error messages."""
    strict: bool = True
    """False lets a schema be loosened where the backend cannot enforce it."""
    name: str | None = None
    description: str | None = None
    """The client's words for a schema, which a chat upstream may show its model."""


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the worker is told to enforce."""

    kind: GrammarKind
    value: str
    """A pattern or EBNF text as it is; the other kinds as JSON text; empty for `json_object`."""
    tool_format: str | None = None
    """The format that calls come in under this grammar, when it is not the model's own."""
    rest: Callable[[str], Awaitable[Grammar | None]] | None = field(default=None, compare=False)
    """Gives the grammar for what follows this output, since an engine starts one afresh. None from
    it means that the rest is checked instead. Without it, a round cannot go on in mid-grammar."""
    warnings: tuple[str, ...] = field(default=(), kw_only=True)
    """What it leaves unenforced of a strict schema."""


@dataclass(frozen=True)
class Sampling:
    """None leaves a parameter to the model's default."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    """How many alternatives to report for each token; 0 reports the chosen token alone."""
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    clamp: bool = False
    """Lower `max_tokens` to the room left in the context, where it would otherwise be refused."""
    reserve: int = 0
    """The older name of `Round.reserve`."""


@dataclass(frozen=True, slots=True)
class Thinking:
    enabled: bool | None = None
    effort: str | None = None
    separate: bool = True
    """False keeps the thought in the content, with its tags."""
    budget: int | None = None
    """The most tokens that the model may think for in one round."""
    keep: bool | None = None
    """Whether thoughts stay in the prompt after the user's next message. None: as configured."""


@dataclass(frozen=True, slots=True)
class McpSource:
    """A request for the tools of one MCP server."""

    label: str
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    allowed: tuple[str, ...] | None = None
    read_only: bool = False
    """Offer only the tools that the server marks read-only."""
    ask: bool = False
    """Whether the client wants to approve calls. It can tighten the operator's policy only."""
    ask_overrides: Mapping[str, bool] = field(default_factory=dict)
    """`ask` for single tools, by name."""
    denied: tuple[str, ...] = ()
    defer: bool | None = None
    """Whether its tools wait to be found by a search. None leaves that to the operator."""
    defer_overrides: Mapping[str, bool] = field(default_factory=dict)
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Approval:
    """The client's answer to an `ApprovalNeeded` event."""

    id: str
    approved: bool
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Search:
    """The client asks the proxy to search the deferred tools, and is shown each search."""

    kinds: Mapping[str, SearchKind]
    """By the name of each search tool, the argument that it takes."""
    unseen: frozenset[str]
    """Those of `Request.tools` that are still to be found. No round is offered them until then."""
    groups: tuple[str, ...] = ()
    """Lines on what the client's deferred tools are for."""


@dataclass(frozen=True, slots=True)
class Mcp:
    sources: tuple[McpSource, ...] = ()
    approvals: tuple[Approval, ...] = ()
    """Answers that no earlier reply has acted on."""
    max_calls: int | None = None
    visible: bool = False
    """The client is shown MCP calls in a form that its history can hold."""
    can_ask: bool = False
    """The API has a way to ask for approval."""
    choice: tuple[tuple[str, str | None], ...] = ()
    """MCP tools to add to `ToolChoice.names`: a server's label, and one tool or None for all."""
    search: Search | None = None
    copies: frozenset[str] = frozenset()
    """The ids of the history's calls that the proxy made, and showed as a hosted tool's."""
    guard: Callable[[ToolRun, NextTool], Awaitable[ToolResult]] | None = field(
        default=None, repr=False, compare=False
    )
    """Holds each call to the request's own rules. It stands outside the `tool` plugins, so one that
    caches results gets round none of them."""


@dataclass(frozen=True, slots=True)
class Caller:
    id: str = "anonymous"
    """It scopes everything that is stored: a digest of the API key, or made from `name`."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The HTTP headers, with lower-case names. They may hold secrets."""
    name: str | None = None
    """Its name in `[[callers]]`. The fields below come from there too, and None allows all."""
    models: frozenset[str] | None = None
    mcp_servers: frozenset[str] | None = None
    priority: int = 0
    salt: str | None = field(default=None, repr=False)
    body: bytes = field(default=b"", repr=False, compare=False)
    """The HTTP body, or a long one's digest, by which a retry is known. Only with MCP servers."""

    @property
    def is_codex(self) -> bool:
        """By its headers. Any client may claim it, so it grants nothing."""
        names = self.headers.get("originator", ""), self.headers.get("user-agent", "")
        return any(name.lower().startswith("codex") for name in names) or any(
            key.startswith("x-codex-") for key in self.headers
        )


@dataclass(frozen=True, slots=True)
class Serving:
    """What the engine is told beside the prompt. Every round and lease of a request has it."""

    adapter: str | None = None
    """A LoRA adapter of the model."""
    priority: int | None = None
    """The client's, in the engine's own sense."""
    rank: int | None = None
    """A named caller's priority, which takes the place of the client's. Higher goes first."""
    salt: str | None = field(default=None, repr=False)
    """Only requests with the same salt share a cache."""
    salt_imposed: bool = False
    """The operator asked for it, so a worker must be known to honour it."""


PLAIN = Serving()
ADAPTER_FIELDS = ("lora_path", "lora")
"""The keys of `Request.extra` with which engines choose an adapter."""


class _LateText:
    """A `str` field that may be given as a function, which is called when it is first read."""

    def __get__(self, prompt: Prompt | None, _: type) -> str:
        if prompt is None:
            return ""  # That is how a dataclass asks for the default.
        held = vars(prompt)
        if callable(held["text"]):
            held["text"] = held["text"]()
        return str(held["text"])

    def __set__(self, prompt: Prompt, text: str | Callable[[], str]) -> None:
        vars(prompt)["text"] = text


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    text: _LateText = _LateText()
    """Workers take the ids, so a conversation's text is put together only if someone reads it."""
    opening: str = ""
    """The end of `text` that belongs to the reply: the generation prompt and any prefill."""
    start: Literal["open", "undecided", "closed"] | None = None
    """Whether the output starts inside a thought, may begin one, or is past it. None leaves that
    to be read from `opening`."""
    images: tuple[str, ...] = field(default=(), repr=False)
    """Their URLs, in order. `ids` has a placeholder for each, which the worker expands."""


@dataclass(frozen=True, slots=True)
class Generation:
    """A finished round, exactly as a worker saw it, so that the next can extend it."""

    request: Request
    ids: Sequence[int]
    """The output, with the end-of-turn token if the worker sent one."""
    worker: str
    reply: Turn | None = None
    """What `ids` were read as, before any plugin edited it."""


@dataclass(frozen=True, slots=True)
class Round:
    """Where a request stands in the MCP loop. Above it, or without one, only `reserve` is set."""

    index: int = 0
    """How many rounds of this reply came before."""
    resumed: bool = False
    """Tools have run for this reply. After an approval that is so from the first round."""
    previous: Generation | None = None
    """The round before, whose worker is tried first. None in a later round means a fresh render."""
    narrow: bool = True
    """False leaves the tools that `tool_choice` excludes in the prompt, for later rounds."""
    reserve: int = 0
    """Refuse a prompt that leaves fewer tokens than this, or than a quarter of the context."""
    aside: bool = False
    """The last message is the proxy's own question, for which no template may drop thoughts."""


@dataclass(frozen=True)
class Request:
    id: str
    model: str
    items: tuple[Item, ...] = ()
    raw: str | tuple[int, ...] | None = None
    """A completion's prompt, in place of `items`. It is not templated, nor its output parsed."""
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    constraint: Constraint | None = None
    sampling: Sampling = Sampling()
    n: int = 1
    thinking: Thinking = Thinking()
    prefill: bool = False
    """The last item is the start of the reply, which the model continues."""
    template_args: Json = field(default_factory=dict)
    mcp: Mcp = Mcp()
    caller: Caller = field(default_factory=Caller)
    extra: Json = field(default_factory=dict)
    """Fields that the API does not use. A chat upstream gets them; elsewhere, a warning."""

    resumed: bool = False
    previous: Generation | None = None
    """These two are the older names of the fields of `round`."""

    # Set on the way down, each by one stage.
    prompt: Prompt | None = None
    grammar: Grammar | None = None
    round: Round = Round()

    purpose: Purpose = "generate"
    """To `count` the prompt's tokens or to `explain` a request, no tool is run."""
    harmless: frozenset[str] = frozenset()
    """The keys of `extra` that get no warning, such as hints that change no answer."""
    tally: bool = False
    """The client wants the usage so far with every chunk."""
    token_ids: bool = False
    """The client wants the ids of the prompt and of the output."""
    serving: Serving = PLAIN
    edits: Edits | None = None
    """What the client lets the proxy do to a long conversation."""

    @property
    def head(self) -> tuple[Tool, ...]:
        """The tools that the template lists."""
        return self.tools and tuple([tool for tool in self.tools if not tool.deferred])


_Wide = TypeVar("_Wide", Request, Sampling)
_Fields = ParamSpec("_Fields")


def amended(value: _Wide, /, **changes: object) -> _Wide:
    """`dataclasses.replace` at a tenth of its cost, for the stages that every request passes.
    With `_quick`, it saves about 4% of a short request."""
    copy = object.__new__(type(value))
    object.__setattr__(copy, "__dict__", {**vars(value), **changes})
    return copy


def _quick(kind: Callable[_Fields, _Wide]) -> Callable[_Fields, _Wide]:
    """A constructor that takes keywords, and spares the call that a frozen dataclass makes for each
    field. It must be given every field that has no constant default, dictionaries too."""
    blank = object.__new__(cast(Any, kind))
    vars(blank).update({x.name: x.default for x in fields(blank) if x.default is not MISSING})
    return cast("Callable[_Fields, _Wide]", partial(amended, amended(blank)))


new_request, new_sampling = _quick(Request), _quick(Sampling)
