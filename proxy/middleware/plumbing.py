"""The stages that have no toggle, and those that stand in for a disabled one."""

from dataclasses import replace

from proxy.core.errors import InvalidRequest
from proxy.core.events import Event, Span, TextDelta
from proxy.core.request import Request
from proxy.core.stream import Next, Stream


async def check_tool_choice(request: Request, call_next: Next) -> Stream:
    """Refuse a choice that cannot be met. It runs below the MCP loop, whose tools count too."""
    choice = request.tool_choice
    offered = [tool.name for tool in request.tools]
    for name in choice.names or ():
        if name not in offered:
            known = ", ".join(offered[:50]) or "none"
            message = f"tool_choice names {name[:256]!r}, which is not among the tools ({known})."
            raise InvalidRequest(message, param="tool_choice")
    if choice.mode == "required" and not any(map(choice.allows, offered)):
        message = "tool_choice requires a call, but there is no tool to call."
        raise InvalidRequest(message, param="tool_choice")
    return await call_next(request)


async def keep_unclaimed(request: Request, call_next: Next) -> Stream:
    """Turn the spans that no middleware claimed into content, verbatim."""
    return (await call_next(request)).pipe(_Unclaimed())


class _Unclaimed:
    def feed(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is Span:
                return [
                    TextDelta(event.raw) if type(event) is Span else event
                    for event in events
                    if type(event) is not Span or event.raw
                ]
        return events

    def finish(self) -> list[Event]:
        return []


async def without_constraints(request: Request, call_next: Next) -> Stream:
    asked = [request.constraint.param] if request.constraint else []
    if request.tool_choice.mode == "required":
        asked.append("a forced tool call")
    if any(tool.strict for tool in request.tools):
        asked.append("a strict tool")
    stream = await call_next(replace(request, constraint=None))
    stream.warnings += [f"{what} is not enforced: constraints are turned off" for what in asked]
    return stream


async def without_mcp(request: Request, call_next: Next) -> Stream:
    if request.mcp.sources or request.mcp.approvals:
        message = "MCP tools are turned off on this server (middleware.mcp.enabled)."
        raise InvalidRequest(message, param="tools", code="mcp_disabled")
    return await call_next(request)
