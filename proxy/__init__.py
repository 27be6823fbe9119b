"""A sidecar that gives any open model reasoning, tool calls, structured output and MCP tools.

These names are what a middleware plugin may rely on. `proxy.testing` has the kit for testing one.
"""

from proxy.context import Context, ModelFacts
from proxy.core.errors import (
    ConfigError,
    ContextOverflow,
    Forbidden,
    InvalidRequest,
    Overloaded,
    ProxyError,
    Unavailable,
)
from proxy.core.events import (
    ApprovalNeeded,
    CallDelta,
    CallEnd,
    CallStart,
    Choice,
    Compacted,
    Event,
    Finish,
    FinishReason,
    McpCall,
    McpResult,
    RoundBreak,
    Span,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.core.items import Call, Item, Media, Result, Text, Thought
from proxy.core.request import Approval, Grammar, Request, Round, Sampling, Tool, ToolChoice
from proxy.core.steering import Steering
from proxy.core.stream import Middleware, Next, NextTool, Stream, ToolResult, ToolRun, Transform

__all__ = [
    "Approval",
    "ApprovalNeeded",
    "Call",
    "CallDelta",
    "CallEnd",
    "CallStart",
    "Choice",
    "Compacted",
    "ConfigError",
    "Context",
    "ContextOverflow",
    "Event",
    "Finish",
    "FinishReason",
    "Forbidden",
    "Grammar",
    "InvalidRequest",
    "Item",
    "McpCall",
    "McpResult",
    "Media",
    "Middleware",
    "ModelFacts",
    "Next",
    "NextTool",
    "Overloaded",
    "ProxyError",
    "Request",
    "Result",
    "Round",
    "RoundBreak",
    "Sampling",
    "Span",
    "Steering",
    "Stream",
    "Text",
    "TextDelta",
    "Thought",
    "ThoughtDelta",
    "Tool",
    "ToolChoice",
    "ToolResult",
    "ToolRun",
    "Transform",
    "Unavailable",
    "Usage",
]
