"""The limits on a parsed result, which keep the SDK's validation short.

The SDK makes a model of each content block. It never sees the bulk of a result, which is the
`structuredContent` of a call or the schemas of a listing, so that may be larger.
"""

import gc

from mcp.shared.exceptions import MCPError

from proxy.core.request import Json
from proxy.mcp.intake import MAX_NESTING, REFUSED, TOO_DEEP

_MAX_MODELLED_VALUES = 20_000
_MAX_BLOCKS = 5_000


def check(method: str, result: Json) -> None:
    # Tools are judged one by one.
    judged = result | {"tools": None} if method == "tools/list" else result
    if isinstance(blocks := result.get("content"), list) and len(blocks) > _MAX_BLOCKS:
        why = f"it is too large, with more than {_MAX_BLOCKS:,} content blocks"
    elif measure(judged)[1] > MAX_NESTING:
        why = TOO_DEEP
    elif measure(judged | {"structuredContent": None})[0] > _MAX_MODELLED_VALUES:
        why = f"it is too large, with more than {_MAX_MODELLED_VALUES:,} values in its content"
    else:
        return
    raise MCPError(REFUSED, f"its reply was refused, since {why}")


def measure(value: object) -> tuple[int, int]:
    """How many values are inside it, and at how many levels."""
    count = depth = 0
    level = [value]
    while level := gc.get_referents(*level):
        count, depth = count + len(level), depth + 1
    return count, depth
