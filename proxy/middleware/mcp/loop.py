"""The middleware: settles which tools a request gets and what its history is, then replies."""

from dataclasses import replace

from proxy.config.mcp import McpLoopSettings
from proxy.core.errors import InvalidRequest, Unavailable
from proxy.core.request import Request, ToolChoice
from proxy.core.stream import Next, Stream
from proxy.mcp import Hub, Toolset
from proxy.middleware.mcp import hidden
from proxy.middleware.mcp.dispatcher import Dispatcher
from proxy.middleware.mcp.execution import Execution
from proxy.middleware.mcp.rounds import Rounds
from proxy.middleware.mcp.transcript import Transcript
from proxy.store.base import Store


class McpLoop:
    def __init__(self, hub: Hub, store: Store, settings: McpLoopSettings) -> None:
        self._hub = hub
        self._store = store
        self._settings = settings

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        if not self._hub.concerns(request):
            return await call_next(request)
        toolset = await self._hub.offer(request)
        request = replace(request, tool_choice=_resolve_choice(request, toolset))
        usable = [
            each for name, each in toolset.offered.items() if request.tool_choice.allows(name)
        ]
        if request.n > 1 and usable:
            raise InvalidRequest(
                "n must be 1 while MCP tools are on offer, since each choice would run them. "
                'Set tool_choice to "none" to sample several answers without tools.',
                param="n",
            )
        warnings = list(toolset.warnings)
        try:
            transcript = Transcript(await hidden.restore(self._store, request))
        except Unavailable:
            if not all(offer.read_only for offer in usable):
                raise  # Unaware of what it has done, the model could repeat a side effect.
            warnings.append("any earlier MCP calls are left out: the store is unavailable")
            transcript = Transcript(request.items)
        dispatcher = Dispatcher(self._hub, toolset, request, self._settings)
        rounds = Rounds(request, toolset, transcript, self._settings, call_next)
        stream = await Execution(request, toolset, dispatcher, rounds, self._store).open()
        stream.warnings += warnings
        return stream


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
    if choice.after and any(map(choice.allows, toolset.offered)):
        # The next round may call any tool, and can extend this prompt only if it shows them all.
        choice = replace(choice, narrow=False)
    if down and choice.mode == "required":
        available = [*toolset.offered, *(tool.name for tool in request.tools)]
        if not any(map(choice.allows, available)):
            raise Unavailable(
                f"tool_choice requires a call, and the MCP server {down[0]} is unavailable."
            )
    return choice
