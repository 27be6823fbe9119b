"""`[mcp]`, the servers, and `[middleware.mcp]`, the loop that uses them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from proxy.config.base import BASE_DIR, LocalPath, Table, resolve
from proxy.config.mcp_file import read_servers
from proxy.config.oauth import OAuth

_UNSAFE = re.compile(r"[^\w.-]")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_TRANSPORT_HEADERS = re.compile(r"host|connection|content-.*|transfer-encoding|mcp-.*")


def safe_name(name: str) -> str:
    """As a model is shown a tool's name."""
    return _UNSAFE.sub("_", name)


def check_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("should be a URL that starts with http:// or https://")


def check_header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError("a header's name may hold only letters, digits and hyphens")
    if _TRANSPORT_HEADERS.fullmatch(name.lower()):
        raise ValueError(f"the header {name} belongs to the transport and cannot be set")
    return name.lower()


def check_header_value(value: str) -> str:
    if not _HEADER_VALUE.fullmatch(value := value.strip()):
        raise ValueError("a header's value should be one line of ASCII text")
    return value


Url = Annotated[str, AfterValidator(check_url)]
HeaderName = Annotated[str, AfterValidator(check_header_name)]
HeaderValue = Annotated[str, AfterValidator(check_header_value)]
Word = Annotated[str, Field(coerce_numbers_to_str=True)]
Activity: TypeAlias = Literal["none", "status", "reasoning", "card"]


class McpLoopSettings(Table):
    """The budgets of one request, and what its client is told that it used."""

    enabled: bool = True
    max_rounds: PositiveInt = 10
    """Rounds that may call tools. One more follows, in which the model must answer."""
    max_calls: PositiveInt = 50
    max_seconds: PositiveFloat = 600
    max_tokens: PositiveInt | None = None
    """Prompt and output tokens, summed over the rounds."""
    max_result_chars: PositiveInt = 50_000
    usage: Literal["auto", "sum", "last"] = "auto"
    """The input tokens that a reply of several rounds reports. `auto` goes by the client."""
    activity: Activity = "none"
    """How Chat Completions shows MCP calls to a chat UI."""


class McpServerSettings(Table):
    command: str | None = Field(None, min_length=1)
    args: tuple[Word, ...] = Field((), repr=False)
    env: dict[str, Word] = Field({}, repr=False)
    cwd: LocalPath = Field(default_factory=lambda: BASE_DIR.get())

    url: Url | None = Field(None, repr=False)
    transport: Literal["auto", "stdio", "http", "sse"] = "auto"
    headers: dict[HeaderName, HeaderValue] = Field({}, repr=False)
    forward_headers: tuple[HeaderName, ...] = ()
    """The caller's headers that this server gets."""
    oauth: OAuth = None

    legacy: bool = False
    """Go straight to the `initialize` handshake of revisions before 2026."""
    connect_timeout: PositiveFloat = 30
    timeout: PositiveFloat = 60
    enabled: bool = True
    required: bool = False
    attach: Literal["always", "on_request"] = "always"
    defer: bool = False
    """Keep its tools out of the prompt until the model has searched for them."""
    description: str | None = None
    """What the model is told that a deferred server is for."""

    allow: tuple[str, ...] = ("*",)
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    aliases: dict[str, Annotated[str, Field(pattern=r"^[\w.-]+$")]] = {}
    """From the server's name for a tool to the name that the model sees."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if not self.enabled:
            return self
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        if self.transport != "auto" and (self.transport == "stdio") != (self.url is None):
            needed = "url" if self.url is None else "command"
            raise ValueError(f"the {self.transport} transport needs a {needed}")
        for key in ("args", "env") if self.url else ("headers", "forward_headers", "oauth"):
            if getattr(self, key):
                raise ValueError(f"{key} goes only with {'command' if self.url else 'url'}")
        if self.oauth and "authorization" in (*self.headers, *self.forward_headers):
            raise ValueError("oauth sets the Authorization header, so no other key may name it")
        if self.oauth and "@" in urlsplit(self.url or "").netloc:
            raise ValueError("with oauth, the url may hold no user or password")
        if len(set(self.aliases.values())) < len(self.aliases):
            raise ValueError("two tools have the same alias")
        return self


class McpSettings(Table):
    config: LocalPath | None = None
    servers: dict[str, McpServerSettings] = {}
    """The enabled servers: those of the `config` file, then those of the tables."""
    allowed_urls: tuple[Url, ...] = ()
    """Where a request's own `server_url` may point."""
    _disabled: list[str]

    @model_validator(mode="before")
    @classmethod
    def _add_the_file(cls, values: Any) -> Any:
        """A table with the name of a server in the file adds to it, or overrides it, by key."""
        if not isinstance(values, dict) or not isinstance(values.get("config"), str | Path):
            return values
        servers = read_servers(resolve(Path(values["config"])))
        if not isinstance(tables := values.get("servers", {}), dict):
            return values
        for name, table in tables.items():
            servers[name] = servers.get(name, {}) | table if isinstance(table, dict) else table
        return values | {"servers": servers}

    def model_post_init(self, _: object) -> None:
        self._disabled = [name for name, server in self.servers.items() if not server.enabled]
        for name in self._disabled:
            del self.servers[name]

    @property
    def labels(self) -> list[str]:
        """Of all servers, the disabled ones too."""
        return [*self.servers, *self._disabled]


class HostedTool(Table):
    """`[hosted_tools.NAME]`: MCP tools that stand in for a tool that a vendor would host."""

    server: str
    """The label of a configured MCP server."""
    tools: tuple[str, ...] | None = Field(None, min_length=1)
    """Left out: all of the server's tools."""
    report: Literal["hosted", "mcp"] = "hosted"
    """The shape in which a client gets the calls of web search and fetch."""
    _aliases: dict[str, str] = {}

    def learn(self, mcp: McpSettings) -> None:
        if server := mcp.servers.get(self.server):
            self._aliases = server.aliases

    def covers(self, server: str, name: str) -> bool:
        """`name` is the server's own for a tool, or the one that the model sees."""
        if server != self.server or self.tools is None:
            return server == self.server
        listed = {safe_name(self._aliases.get(each, each)) for each in self.tools}
        name = safe_name(self._aliases.get(name, name))
        return name in listed or name.removeprefix(f"{safe_name(server)}__") in listed


HostedTools: TypeAlias = Mapping[str, HostedTool]
"""By the tool's `type`, less any `_preview` or date: `web_search`, `code_interpreter`, ..."""
