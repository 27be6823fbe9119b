"""The tools on offer to one request: the policy, the names and the order.

The order is that of the servers in the configuration, then that of the tools' own names, so equal
requests get equal prompts. A request can narrow the operator's policy and never widen it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal

from proxy.core.events import McpListed
from proxy.core.request import McpSource, Tool
from proxy.mcp.tools import Listed, Server
from proxy.search.text import group

_UNSAFE = re.compile(r"[^\w.-]")
_UNASKABLE = "they need approval, which this API cannot ask for"


@dataclass(frozen=True, slots=True)
class Attached:
    """A server that a request may use, as it stands now."""

    server: Server
    source: McpSource
    tools: tuple[Listed, ...]
    error: str | None
    purpose: str | None = None


@dataclass(frozen=True, slots=True)
class Offered:
    tool: Tool
    """As the model sees it."""
    server: Server
    name: str
    """The server's own name for it."""
    read_only: bool
    ask: bool
    fault: str | None = None


@dataclass(slots=True)
class Toolset:
    """Shared between requests, so never changed once it is built."""

    offered: dict[str, Offered] = field(default_factory=dict)
    """By the name that the model sees."""
    deferred: dict[str, Tool] = field(default_factory=dict)
    """Those of them that wait to be found."""
    withheld: dict[str, str] = field(default_factory=dict)
    """Tools that the model may know of and cannot have, each with its server's label."""
    listings: list[McpListed] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    """A line on each server that has deferred tools. An outage does not change it."""


def build_toolset(attached: Sequence[Attached], clients: Set[str], can_ask: bool) -> Toolset:
    """`clients` holds the names of the client's own tools."""
    toolset = Toolset()
    permitted = [list(_permitted(each, toolset)) for each in attached]
    owners = Counter(offer.tool.name for offers in permitted for offer in offers)
    taken = set(clients)
    for each, offers in zip(attached, permitted, strict=True):
        label = each.server.label
        tools = []
        left_out: dict[str, list[str]] = defaultdict(list)
        for offer in offers:
            name = offer.tool.name
            if owners[name] > 1:
                name = _prefix(each.server) + name
                offer = replace(offer, tool=replace(offer.tool, name=name))
            if not _wanted(offer, each.source) or each.error:
                toolset.withheld[name] = label
            elif name in taken:
                left_out["other tools have their names"].append(name)
            elif offer.fault or (offer.ask and not can_ask):
                toolset.withheld[name] = label
                left_out[offer.fault or _UNASKABLE].append(name)
            else:
                taken.add(name)
                toolset.offered[name] = offer
                tools.append(offer.tool)
        if names := [x.tool.name for x in offers if x.tool.deferred and _wanted(x, each.source)]:
            purpose = each.source.description or each.server.settings.description or each.purpose
            toolset.groups.append(group(label, purpose, names))
        toolset.listings.append(McpListed(label, tuple(tools), each.error))
        left_out["it has no such tools, or they are denied"] = _missing(each, offers)
        toolset.warnings += _warnings(each, left_out)
    toolset.deferred = {name: x.tool for name, x in toolset.offered.items() if x.tool.deferred}
    return toolset


def _warnings(attached: Attached, left_out: dict[str, list[str]]) -> Iterator[str]:
    """`left_out` has the names of the tools that are not offered, by the reason."""
    server = attached.server
    if attached.error:
        yield f"MCP server {server.label} is unavailable: {attached.error}"
    unsent = {name.lower() for name in attached.source.headers} - dict(server.headers).keys()
    for names, text in (
        *((names, f"does not offer {{}}: {why}") for why, names in left_out.items()),
        (sorted(unsent), "is not sent the headers {}: they are not in its forward_headers"),
    ):
        if names:
            listed = ", ".join(names[:10]) + (", ..." if names[10:] else "")
            yield f"MCP server {server.label} {text.format(listed)}"


def policy(server: Server, name: str) -> Literal["allow", "ask", "deny"]:
    """The operator's rule for a tool. A pattern may match its own name or its alias."""
    settings = server.settings
    alias = settings.aliases.get(name, name)

    def named_in(patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(name, each) or fnmatchcase(alias, each) for each in patterns)

    if named_in(settings.deny) or not named_in(settings.allow):
        return "deny"
    return "ask" if named_in(settings.ask) else "allow"


def idle_rules(server: Server, tools: Sequence[Listed]) -> Iterator[str]:
    """A line on each `deny` or `ask` pattern that matches no tool, since it may be misspelt."""
    settings = server.settings
    names = [each.tool.name for each in tools]
    names += [settings.aliases[name] for name in names if name in settings.aliases]
    for key, patterns in ("deny", settings.deny), ("ask", settings.ask):
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                folded = {name.lower(): name for name in names}
                nearest = get_close_matches(pattern.lower(), folded, 1, 0)
                hint = "".join(f"; the nearest is {folded[name][:100]!r}" for name in nearest)
                yield f"{pattern!r} in {key} matches no tool{hint}"


def _permitted(attached: Attached, toolset: Toolset) -> Iterator[Offered]:
    server, source = attached.server, attached.source
    defer = server.settings.defer if source.defer is None else source.defer
    for listed in attached.tools:
        own = listed.tool.name
        name = server.settings.aliases.get(own) or _UNSAFE.sub("_", own)
        if (rule := policy(server, own)) == "deny":
            toolset.withheld[name] = server.label
            continue
        spellings = (own, name, _prefix(server) + name)
        wishes = [source.ask_overrides[each] for each in spellings if each in source.ask_overrides]
        ask = rule == "ask" or (any(wishes) if wishes else source.ask)
        deferred = source.defer_overrides.get(own, source.defer_overrides.get(name, defer))
        tool = listed.tool
        if deferred or name != own:
            tool = replace(tool, name=name, deferred=deferred)
        yield Offered(tool, server, own, listed.read_only, ask, listed.fault)


def _prefix(server: Server) -> str:
    return f"{_UNSAFE.sub('_', server.label)}__"


def _wanted(offer: Offered, source: McpSource) -> bool:
    names = {offer.name, offer.tool.name}
    if (source.read_only and not offer.read_only) or names.intersection(source.denied):
        return False
    return source.allowed is None or not names.isdisjoint(source.allowed)


def _missing(attached: Attached, offers: Sequence[Offered]) -> list[str]:
    """The tools that the request asked for by name and cannot have."""
    if attached.error or not attached.source.allowed:
        return []
    prefix = _prefix(attached.server)
    known = {name for offer in offers for name in (offer.name, offer.tool.name)}
    return [x for x in attached.source.allowed if known.isdisjoint((x, x.removeprefix(prefix)))]
