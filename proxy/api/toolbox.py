"""What Responses and Messages share in reading tools."""

import re
from collections.abc import Iterable
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

from proxy.api.body import invalid
from proxy.api.inventory import Inventory
from proxy.api.web import FETCH, SEARCH, Web
from proxy.config.mcp import HostedTool, HostedTools
from proxy.core.errors import InvalidRequest
from proxy.core.request import Json, McpSource, ToolChoice

_VERSION = re.compile(r"(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$")
_STEP = 4
"""What it costs to copy or to pass a name, in the characters that `Inventory.spend` counts."""


@dataclass
class Toolbox:
    """One request's own tools, and the MCP servers that it asks for by name or as hosted tools."""

    hosted: HostedTools
    warnings: list[str]
    named: list[McpSource] = field(default_factory=list)
    own: Inventory = field(default_factory=Inventory)
    _stand_ins: dict[str, HostedTool] = field(default_factory=dict)
    _declared: dict[str, McpSource] = field(default_factory=dict)
    """The named servers as they were before any switch."""
    _missing: str | None = None
    """A hosted tool of the request's own list that has no stand-in."""

    def __post_init__(self) -> None:
        self.web = Web(self.warnings)

    def fork(self, warnings: list[str]) -> Self:
        """A copy for one request to change. It warns there, also of what this one has."""
        warnings += self.warnings
        copied = {id(self.hosted): self.hosted, id(self.warnings): warnings}
        return deepcopy(self, copied | {id(each): copy(each) for each in self._collections()})

    def _collections(self) -> Iterable[object]:
        """Those that grow with the tools. Their members are never changed, so forks share them."""
        return self.own.tools, self.own.unseen

    def host(self, kind: str, wire: Json | None = None, path: str = "") -> HostedTool | None:
        """Offer the stand-in for a hosted tool, or warn that it is left out."""
        if stand_in := self.hosted.get(name := family(kind)):
            self._stand_ins[name] = stand_in
            if name in (SEARCH, FETCH):
                self.web.offer(name, stand_in, wire or {}, path)
        else:
            self._missing = kind if path.startswith("tools") else self._missing
            self.warnings.append(f"tools: {kind[:80]} is not available and was left out")
        return stand_in

    def chosen(self, kind: str, forced: bool) -> list[tuple[str, str | None]]:
        """The stand-in for a hosted tool that `tool_choice` names, as `Mcp.choice` takes it."""
        if stand_in := self.hosted.get(family(kind)):
            return [(stand_in.server, name) for name in stand_in.tools or [None]]
        if forced:
            raise _unmapped("tool_choice", kind)
        return []

    def require_some(self, choice: ToolChoice) -> None:
        """Left with none of its tools, a model would invent what they would have found."""
        left = self.own.tools or self.own.searches or self.named or self._stand_ins
        if self._missing and not left and choice.mode != "none":
            raise _unmapped("tools" if choice.mode == "auto" else "tool_choice", self._missing)

    def unhost(self, kind: str) -> None:
        self._stand_ins.pop(family(kind), None)

    def attach(self, source: McpSource) -> None:
        """In mid-conversation, where it replaces any server with its label."""
        self.own.spend(_STEP * len(self.named))
        self._declared.pop(source.label, None)
        self.named = [*(each for each in self.named if each.label != source.label), source]

    def switch(self, label: str, name: str, on: bool) -> None:
        """Offer or withdraw a named server's tool, or without a `name` all, in mid-conversation."""
        self.own.spend(_STEP * len(self.named))
        if (source := next((x for x in self.named if x.label == label), None)) is None:
            self.warnings.append(f"tools: a change to the undeclared {label[:80]} was left out")
            return
        self.own.spend(_STEP * (len(source.denied) + len(source.allowed or ())))
        self.own.spend(_STEP * len(source.defer_overrides))
        declared = self._declared.setdefault(label, source)
        if not name:
            changed = replace(declared, defer=False) if on else replace(source, allowed=())
        elif on:
            changed = replace(
                source,
                allowed=None if source.allowed is None else (*source.allowed, name),
                denied=tuple(each for each in source.denied if each != name),
                defer_overrides={**source.defer_overrides, name: False},
            )
        else:
            changed = replace(source, denied=(*source.denied, name))
        self.named = [changed if each is source else each for each in self.named]

    def clear(self) -> dict[str, str]:
        """Withdraw every tool. By name, gives the lines that say so of the client's own."""
        self._stand_ins.clear()
        for source in [*self.named]:
            self.switch(source.label, "", on=False)
        return {name: self.own.remove(name) for name in (*self.own.tools, *self.own.searches)}

    def sources(self) -> tuple[McpSource, ...]:
        """Each server once, though it may stand in for several tools."""
        allowed: dict[str, tuple[str, ...] | None] = {}
        for stand_in in self._stand_ins.values():
            before, more = allowed.get(stand_in.server, ()), stand_in.tools
            allowed[stand_in.server] = None if before is None or more is None else before + more
        for source in self.named:
            allowed.pop(source.label, None)
        hosts = (McpSource(label, allowed=names, defer=False) for label, names in allowed.items())
        return (*self.named, *hosts)


def _unmapped(param: str, kind: str) -> InvalidRequest:
    advice = f"The operator can map it to an MCP server, under [hosted_tools.{family(kind)}]."
    return invalid(param, f"{kind[:80]} is not available on this server. {advice}")


def family(kind: str) -> str:
    """A hosted tool's type, less its version."""
    return _VERSION.sub("", kind[:80], count=1)
