"""The built-in formats. Names that are the same on the wire are aliases of one definition."""

from proxy.formats.families.reasoning import REASONING_FORMATS
from proxy.formats.families.self_typed import JSON, SELF_TYPED
from proxy.formats.families.tagged import TAGGED

TOOL_FORMATS = (*SELF_TYPED, *TAGGED)

__all__ = ["JSON", "REASONING_FORMATS", "TOOL_FORMATS"]
