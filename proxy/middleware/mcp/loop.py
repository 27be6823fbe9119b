"""The middleware: settles which tools a request gets and what its history is, then replies."""

from collections.abc import Awaitable, Sequence
from dataclasses import replace

from proxy import (
    Call,
    ConfigError,
    Context,
    InvalidRequest,
    Next,
    Request,
    Stream,
    ToolChoice,
    Unavailable,
)
from proxy.config.mcp import McpLoopSettings
from proxy.config.server import is_loopback
from proxy.config.settings import Settings
from proxy.mcp import Hub, Toolset
from proxy.middleware.mcp import hidden, shown
from proxy.middleware.mcp.dispatcher import Dispatcher
from proxy.middleware.mcp.execution import Execution
from proxy.middleware.mcp.journal import Journal
from proxy.middleware.mcp.outcomes import Outcomes
from proxy.middleware.mcp.pictures import Pictures
from proxy.middleware.mcp.recorder import Recorder
from proxy.middleware.mcp.resends import Attempt
from proxy.middleware.mcp.rounds import Rounds
from proxy.middleware.mcp.search import Searcher
from proxy.middleware.mcp.transcript import Entry, Transcript
from proxy.store.cache import Cache


class McpLoop:
    Settings = McpLoopSettings

    def __init__(self, settings: McpLoopSettings, context: Context) -> None:
        self._settings = settings
        self._context = context
        self._store = context.store
        self._hub = Hub(context.config.mcp, context.keep)
        servers = context.config.mcp.servers.values()
        self._forwarded = frozenset(name for each in servers for name in each.forward_headers)
        self._failures = Cache[float]("failed_attempts", 2**20)
        if self._hub.configured:
            _check(context.config)

    async def __aenter__(self) -> None:
        try:
            await self._hub.start()
        except BaseException:
            await self._hub.aclose()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self._hub.aclose()

    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]:
        if self._hub.concerns(request) or request.mcp.search:
            return self._run(request, call_next)
        return call_next(request)

    async def _run(self, request: Request, call_next: Next) -> Stream:
        toolset = await self._hub.offer(request)
        if (choice := _resolve_choice(request, toolset)) is not request.tool_choice:
            request = replace(request, tool_choice=choice)
        searcher = None
        if toolset.groups or request.mcp.search:
            searcher = Searcher(request, toolset)
            toolset, call_next = searcher.toolset, searcher.before(call_next)
        allows = request.tool_choice.allows
        if request.n > 1 and any(map(allows, toolset.offered)):
            raise InvalidRequest(
                "n must be 1 while MCP tools are on offer, since each choice would run them. "
                'Set tool_choice to "none" to sample several answers without tools.',
                param="n",
            )
        warnings = list(toolset.warnings)
        bare = shown.without_searches(request)
        try:
            entries: Sequence[Entry] = bare.items
            if self._hub.concerns(request):
                entries = await hidden.restore(self._store, bare, toolset)
            transcript = Transcript(shown.with_searches(entries, request))
        except Unavailable:
            # A plain answer says what was done. A call to the client does not.
            called = any(isinstance(item, Call) for item in bare.items)
            if called and any(allows(k) and not x.read_only for k, x in toolset.offered.items()):
                raise  # Unaware of what it has done, the model could repeat a side effect.
            warnings.append("any earlier MCP calls are left out: the store is unavailable")
            transcript = Transcript(request.items)
        pictures, facts = None, self._context.models.get(request.model)
        if facts and facts.sees:
            pictures = Pictures(self._context, request)
            call_next = pictures.before(call_next)
        rounds = Rounds(request, toolset, transcript, self._settings, call_next)
        if request.purpose == "generate":
            dispatcher = Dispatcher(self._hub, self._context, toolset, request, searcher, pictures)
            recorder = self._recorder(request, dispatcher)
            stream = await Execution(
                bare, toolset, dispatcher, rounds, self._store, recorder
            ).open()
        else:  # No tool runs, and no approval is used up.
            stream = await rounds.start()
        stream.warnings += warnings
        return stream

    def _recorder(self, request: Request, dispatcher: Dispatcher) -> Recorder:
        patience = self._context.config.store.timeout
        served = self._hub.concerns(request)
        attempt = Attempt.of(request, self._forwarded, self._failures) if served else None
        journal = Journal(self._store, attempt, patience) if attempt else None
        return Recorder(journal, Outcomes(self._store, request.caller.id, patience), dispatcher)


def _check(settings: Settings) -> None:
    server = settings.server
    keyed = server.api_keys or server.api_key_files or settings.callers
    if not (is_loopback(server.host) or keyed or server.allow_unauthenticated):
        raise ConfigError(
            f"anyone who can reach {server.host}:{server.port} could run the MCP servers' tools; "
            "set server.api_keys, or server.allow_unauthenticated = true"
        )
    for model in settings.models:
        parsed = model.protocol != "chat" or model.tool_format != "auto"
        if parsed and not settings.middleware.tool_calls.enabled:
            raise ConfigError(
                f"MCP servers need middleware.tool_calls to read the calls of {model.name!r}; "
                'enable it, disable middleware.mcp, or leave parsing to protocol = "chat"'
            )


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
