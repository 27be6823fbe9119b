"""Wire shapes that OpenAI's APIs have in common."""

from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from proxy.api.body import convert
from proxy.core.errors import ProxyError
from proxy.core.request import Json, McpSource, Thinking

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Meta(ge=-1, lt=2**31)]

# Hints for the vendor's own routing, caching and accounts, which change no answer.
HINTS = {
    "client_metadata",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "user",
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ProxyError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": _ERROR_TYPES.get(error.status, kind),
            "param": error.param,
            "code": error.code,
        }
    }


def harmless(extra: Json) -> frozenset[str]:
    """The hints, and the fields that ask for what happens anyway."""
    usual = {"store": False, "modalities": ["text"], "verbosity": "medium"}
    return frozenset(key for key in extra if key in HINTS or extra[key] == usual.get(key))


@lru_cache(64)
def thinking(effort: Effort | None, budget: int | None, separate: bool = True) -> Thinking:
    """A budget of -1 is vLLM's way to ask for none."""
    if effort == "none":
        return Thinking(False, None, separate)
    return Thinking(True if effort else None, effort, separate, None if budget == -1 else budget)


class _ToolFilter(Struct, forbid_unknown_fields=True):
    tool_names: tuple[str, ...] | None = None
    read_only: bool | None = None


class _NameFilter(Struct, forbid_unknown_fields=True):
    tool_names: tuple[str, ...] = ()


class _ApprovalFilter(Struct, forbid_unknown_fields=True):
    always: _NameFilter | None = None
    never: _NameFilter | None = None


class _McpTool(Struct, forbid_unknown_fields=True):
    type: str
    server_label: Annotated[str, Meta(min_length=1, max_length=128)]
    server_url: str | None = None
    server_description: str | None = None
    defer_loading: bool | None = None
    authorization: str | None = None
    headers: dict[str, str] | None = None
    allowed_tools: tuple[str, ...] | _ToolFilter | None = None
    require_approval: Literal["always", "never"] | _ApprovalFilter | None = None


def mcp_source(tool: Json, path: str) -> McpSource:
    """Read a `{"type": "mcp"}` tool."""
    wire = convert(tool, _McpTool, path)
    headers = dict(wire.headers or {})
    if wire.authorization:
        headers["authorization"] = f"Bearer {wire.authorization}"
    allowed = wire.allowed_tools
    if not isinstance(allowed, _ToolFilter):
        allowed = _ToolFilter(allowed)
    approval = wire.require_approval
    overrides: dict[str, bool] = {}
    ask = approval == "always"
    if isinstance(approval, _ApprovalFilter):
        # Naming the tools that need no approval leaves the others needing it.
        ask = approval.never is not None
        for names, answer in (approval.never, False), (approval.always, True):
            overrides |= dict.fromkeys(names.tool_names if names else (), answer)
    return McpSource(
        wire.server_label,
        wire.server_url,
        headers,
        allowed.tool_names,
        bool(allowed.read_only),
        ask,
        overrides,
        defer=wire.defer_loading,
        description=wire.server_description,
    )
