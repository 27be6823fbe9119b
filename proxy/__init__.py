"""A sidecar that gives any open model reasoning, tool calls, structured output and MCP tools.

These names are what a middleware plugin may rely on. `proxy.testing` has the kit for testing one.
"""

from proxy.core.errors import Forbidden, InvalidRequest, Overloaded, ProxyError, Unavailable
from proxy.core.events import (
    CallDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.core.items import Call, Item, Result, Text, Thought
from proxy.core.request import Request, Sampling, Tool, ToolChoice
from proxy.core.stream import Middleware, Next, Stream, Transform

__all__ = [
    "Call",
    "CallDelta",
    "CallEnd",
    "CallStart",
    "Event",
    "Finish",
    "Forbidden",
    "InvalidRequest",
    "Item",
    "Middleware",
    "Next",
    "Overloaded",
    "ProxyError",
    "Request",
    "Result",
    "Sampling",
    "Stream",
    "Text",
    "TextDelta",
    "Thought",
    "ThoughtDelta",
    "Tool",
    "ToolChoice",
    "Transform",
    "Unavailable",
    "Usage",
]
