"""What Responses and Messages share in reading tools that their vendors would host."""

import re
from dataclasses import dataclass, field

from proxy.api.body import invalid
from proxy.config.mcp import HostedTool, HostedTools
from proxy.core.request import McpSource

_VERSION = re.compile(r"(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$")


@dataclass
class Toolbox:
    """The MCP servers that one request asks for, by name or through a hosted tool."""

    hosted: HostedTools
    warnings: list[str]
    named: list[McpSource] = field(default_factory=list)
    _stand_ins: dict[str, HostedTool] = field(default_factory=dict)

    def host(self, kind: str) -> HostedTool | None:
        """Offer the stand-in for a hosted tool, or warn that it is left out."""
        if stand_in := self.hosted.get(_family(kind)):
            self._stand_ins[_family(kind)] = stand_in
        else:
            self.warnings.append(f"tools: {kind[:80]} is not available and was left out")
        return stand_in

    def chosen(self, kind: str, forced: bool) -> list[tuple[str, str | None]]:
        """The stand-in for a hosted tool that `tool_choice` names, as `Mcp.choice` takes it."""
        if stand_in := self.hosted.get(_family(kind)):
            return [(stand_in.server, name) for name in stand_in.tools or [None]]
        if forced:
            advice = "Map it to an MCP server under [hosted_tools]."
            raise invalid("tool_choice", f"{kind[:80]} is not available. {advice}")
        return []

    def sources(self) -> tuple[McpSource, ...]:
        """Each server once, though it may stand in for several tools."""
        allowed: dict[str, tuple[str, ...] | None] = {}
        for stand_in in self._stand_ins.values():
            before, more = allowed.get(stand_in.server, ()), stand_in.tools
            allowed[stand_in.server] = None if before is None or more is None else before + more
        for source in self.named:
            allowed.pop(source.label, None)
        return (*self.named, *(McpSource(label, allowed=names) for label, names in allowed.items()))


def _family(kind: str) -> str:
    return _VERSION.sub("", kind[:80], count=1)
