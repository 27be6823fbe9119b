"""The built-in formats. Names that are the same on the wire are aliases of one definition."""

from proxy.formats.families.reasoning import REASONING_FORMATS
from proxy.formats.families.self_typed import JSON, SELF_TYPED
from proxy.formats.families.tagged import TAGGED

TOOL_FORMATS = (*SELF_TYPED, *TAGGED)

UNREAD = frozenset(
    {
        *("beam", "ergo", "muse", "musespark", "muse_glimmer", "cohere_xml"),
        *("append_think", "minimax_append_think", "minimax_m2_append_think"),
    }
)
"""Parsers that other servers have, for formats that are not read here."""

__all__ = ["JSON", "REASONING_FORMATS", "TOOL_FORMATS", "UNREAD"]
