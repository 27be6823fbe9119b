"""Ranks tools for a query, by SQLite's BM25, or for a pattern. Both block, so use a thread.

An index is known by a digest of all that it holds, so only a request with those tools can use it.
"""

import hashlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from operator import call
from typing import TypeAlias
from weakref import ref

import jsonschema_rs
import msgspec

from proxy.core.request import Tool
from proxy.store.cache import Cache

Entry: TypeAlias = tuple[str, Tool]
"""A tool after the label of its server, which is searched as a part of its name."""

_TABLE = """CREATE VIRTUAL TABLE tools USING fts5(
    name, description, parameters, content='', tokenize='porter unicode61 remove_diacritics 2')"""
_RANKED = "SELECT rowid FROM tools(?) ORDER BY bm25(tools, 3, 2, 1), rowid LIMIT ?"
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
"""Thai, Japanese and Chinese put no spaces between words, so each character counts as one."""
_WORD = re.compile(r"[^\W_]+")
_FILLERS = frozenset({"a", "and", "for", "in", "of", "the", "to"})
"""Each is in half of all tools or more. BM25 gives it no weight, but would score them all."""
_MAX_WORDS = 64
_MAX_PATTERN = 200
_MAX_TEXT = 8000
"""The characters of a description, or of all parameters, that are searched."""
_LINEAR = jsonschema_rs.RegexOptions(size_limit=1 << 20)
"""Rust's engine never backtracks. Python's would let one pattern hold up every request."""

_indexes = Cache[bytes]("tool_indexes", 32 << 20)
_digests = Cache[tuple[bytes, list[ref[Tool]]]]("tool_digests", 4 << 20)
_DIGESTED_BYTES = 200
"""What each tool adds to an entry of `_digests`."""


def by_query(entries: Sequence[Entry], query: str, limit: int) -> list[Tool]:
    """The best tools, best first. A query that is a tool's name puts that tool in front."""
    words = [*dict.fromkeys(_WORD.findall(_words(query[:_MAX_TEXT]).lower()))][:_MAX_WORDS]
    words, name = [word for word in words if word not in _FILLERS] or words, query.strip()
    ranked = [row for row, (_, tool) in enumerate(entries) if tool.name == name]
    if words:
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(_index(entries))
            any_word = " OR ".join(f'"{word}"' for word in words)
            ranked += (row for (row,) in database.execute(_RANKED, (any_word, limit)))
    return [entries[row][1] for row in dict.fromkeys(ranked)][:limit]


def by_pattern(entries: Sequence[Entry], pattern: str, limit: int) -> list[Tool]:
    """Matches in names, then in descriptions, then in parameters. A bad pattern is a ValueError."""
    if len(pattern) > _MAX_PATTERN:
        raise ValueError(f"The pattern is longer than {_MAX_PATTERN} characters")
    try:
        schema = {"pattern": f"(?i){pattern}"}
        matches = jsonschema_rs.Draft202012Validator(schema, pattern_options=_LINEAR).is_valid
    except ValueError:
        raise ValueError("The pattern is not valid, or uses lookaround or backreferences") from None
    ranked: dict[str, Tool] = {}
    for part in _name, _description, _parameters:
        for _, tool in entries:
            if len(ranked) < limit and matches(part(tool)):
                ranked[tool.name] = tool
    return [*ranked.values()]


def _index(entries: Sequence[Entry]) -> bytes:
    """The database as bytes, so that threads share no connection."""
    if (index := _indexes.get(key := _digest(entries))) is None:
        rows = (
            (row, *map(_words, (f"{label} {tool.name}", _description(tool), _parameters(tool))))
            for row, (label, tool) in enumerate(entries)
        )
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute(_TABLE)
            insert = "INSERT INTO tools(rowid, name, description, parameters) VALUES (?, ?, ?, ?)"
            database.executemany(insert, rows)
            database.commit()
            index = database.serialize()
        _indexes.put(key, index, len(index))
    return index


def _digest(entries: Sequence[Entry]) -> bytes:
    """Requests share their tools' objects, and an address stands for one as long as it lives."""
    addresses = tuple([(label, id(tool)) for label, tool in entries])
    if (known := _digests.get(addresses)) and all(map(call, known[1])):
        return known[0]
    digest = hashlib.sha256(msgspec.json.encode(entries)).digest()
    living = [ref(tool) for _, tool in entries]
    _digests.put(addresses, (digest, living), _DIGESTED_BYTES * len(entries))
    return digest


def _words(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", _HUMP.sub(" ", text))


def _name(tool: Tool) -> str:
    return tool.name


def _description(tool: Tool) -> str:
    return (tool.description or "")[:_MAX_TEXT]


def _parameters(tool: Tool) -> str:
    return " ".join(_prose(tool.parameters))[:_MAX_TEXT]


def _prose(schema: object) -> Iterator[str]:
    """The names, descriptions and choices in a schema, without JSON Schema's own keywords."""
    waiting = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), list):
            waiting += reversed(node)
        elif isinstance(node, dict):
            waiting += reversed(node.values())
            if isinstance(description := node.get("description"), str):
                yield description
            for words in node.get("properties"), node.get("enum"):
                if isinstance(words, dict | list):
                    yield from (word for word in words if isinstance(word, str))
