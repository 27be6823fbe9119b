"""A pattern for many literals at once. A vocabulary can have thousands that start alike."""

import re
from collections.abc import Iterable
from itertools import groupby


def any_of(literals: Iterable[str]) -> str:
    """Match the longest of `literals`, at a cost that does not grow with their number."""
    ordered = sorted({literal for literal in literals if literal})
    return _tree(ordered) if ordered else "(?!)"


def _tree(ordered: list[str]) -> str:
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = [
        re.escape(first) + _tree([literal[1:] for literal in group])
        for first, group in groupby(ordered, key=lambda literal: literal[:1])
        if first
    ]
    return f"(?:{'|'.join(branches)})" + ("" if ordered[0] else "?")
