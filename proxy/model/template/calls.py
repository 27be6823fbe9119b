"""Calls of the history, written out where a template does not write them."""

import json
from collections.abc import Sequence

from proxy.core.items import Call
from proxy.formats import Formats, ToolFormat


def write_calls(calls: Sequence[Call], formats: Formats) -> str:
    """In the model's own format, or as bare JSON when the proxy cannot write that."""
    if isinstance(formats.tool, ToolFormat):
        return formats.tool.write(calls)
    return "\n".join(
        f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}'
        for call in calls
    )
