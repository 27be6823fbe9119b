"""Servers, their tools and their results, in our own terms, so that few modules need the SDK."""

from dataclasses import dataclass, field

from proxy.config.mcp import McpServerSettings
from proxy.core.request import Tool
from proxy.mcp.allowlist import Allowlist

CLIENT_NAME = "llm-edge-proxy"


@dataclass(frozen=True, slots=True)
class Server:
    """One server, as one caller reaches it."""

    label: str
    settings: McpServerSettings = field(repr=False)
    caller: str | None = None
    """Set when the connection is this caller's alone."""
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The caller's own, on top of those in `settings`."""
    allowlist: Allowlist | None = None
    """Set when a request named the URL. Every HTTP request to the server must then match it."""


@dataclass(frozen=True, slots=True)
class Listed:
    """A tool under its server's own name for it."""

    tool: Tool
    read_only: bool
    fault: str | None = None
    """Why it cannot be called, and so is not offered."""


@dataclass(frozen=True, slots=True)
class Picture:
    label: str
    """What stands for it in a result's text."""
    media_type: str
    size: int
    base64: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Outcome:
    text: str
    error: str | None = None
    """A short, stable word such as `timeout`, for logs and metrics."""
    pictures: tuple[Picture, ...] = ()


class LinkFailed(Exception):
    """A connection could not be made, or broke. The message holds no secret."""


class SessionExpired(LinkFailed):
    """The server has forgotten the session, and so refused the call without running it."""
