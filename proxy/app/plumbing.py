"""The stages that have no toggle, and those that stand in for a disabled one."""

from collections.abc import Awaitable
from dataclasses import dataclass, replace

from proxy.core.errors import InvalidRequest
from proxy.core.events import Event, Finish, Span, TextDelta
from proxy.core.items import Turn
from proxy.core.request import Generation, Request
from proxy.core.stream import Next, Stream, Transform
from proxy.core.written import Written


def check_tool_choice(request: Request, call_next: Next) -> Awaitable[Stream]:
    """Refuse a choice that cannot be met. It runs below the MCP loop, whose tools count too."""
    choice = request.tool_choice
    if choice.names is None and choice.mode != "required":
        return call_next(request)
    offered = [tool.name for tool in request.tools]
    for name in choice.names or ():
        if name not in offered:
            known = ", ".join(offered[:50]) or "none"
            message = f"tool_choice names {name[:256]!r}, which is not among the tools ({known})."
            raise InvalidRequest(message, param="tool_choice")
    if choice.mode == "required" and not any(map(choice.allows, offered)):
        message = "tool_choice requires a call, but there is no tool to call."
        raise InvalidRequest(message, param="tool_choice")
    return call_next(request)


async def record_reply(request: Request, call_next: Next) -> Stream:
    """Note what a round's tokens were read as, by which a later history is known to hold them."""
    return (await call_next(request)).pipe(Written(_note_reply))


def _note_reply(finish: Finish, reply: Turn) -> None:
    if made := finish.generation:
        finish.generation = Generation(made.request, made.ids, made.worker, reply)


@dataclass(frozen=True)
class Verbatim(Transform):
    """Keeps one owner's spans in the content, as the model wrote them."""

    owner: str

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        return (await call_next(request)).pipe(self)

    def feed(self, events: list[Event]) -> list[Event]:
        out: list[Event] = []
        for event in events:
            if type(event) is not Span or event.owner != self.owner:
                out.append(event)
            elif event.raw:
                out.append(TextDelta(event.raw))
        return out


async def without_reasoning(request: Request, call_next: Next) -> Stream:
    stream = await Verbatim("thought")(request, call_next)
    if request.thinking.budget is not None:
        stream.warnings.append("the proxy does not enforce the thinking budget: reasoning is off")
    return stream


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
    if request.mcp.search is None:
        return await call_next(request)
    tools = tuple(replace(tool, deferred=False) for tool in request.tools)
    stream = await call_next(replace(request, tools=tools))
    why = "deferred tools are offered at once: tool search needs middleware.mcp"
    stream.warnings.append(why)
    return stream
