"""The table, its JSON form, and the rule for the exit status."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from proxy.cli.verify.judge import Column
from proxy.core.errors import ConfigError

_EXAMPLES = 3


@dataclass(frozen=True, slots=True)
class _Row:
    title: str
    shows: Literal["passes", "misses", "count"]
    allowed: float = 100
    """The percentage that may miss. Only what a server can guarantee must never."""


_ROWS = {
    "due": _Row("Calls made when due", "passes"),
    "undue": _Row("Calls made when not due", "misses"),
    "unknown": _Row("Calls made, due unknown", "misses"),
    "choice": _Row("tool_choice obeyed", "passes", 0),
    "calls": _Row("Calls valid against their schema", "passes", 0),
    "cut_calls": _Row("Calls cut by length", "count"),
    "answers": _Row("Answers valid against their schema", "passes", 0),
    "unchecked": _Row("Not checked: unreadable schema", "count"),
    "markup": _Row("Markup leaked into content", "misses", 0),
    "equal": _Row("Streamed equal to unstreamed", "passes"),
    "cut": _Row("Replies cut by length", "misses"),
    "errors": _Row("Errors", "misses", 0),
}
_RARE = ("unknown", "unchecked")


def allowances(words: Sequence[str]) -> dict[str, float]:
    """Read `ROW=PERCENT`s, on top of the defaults."""
    allowed = {key: row.allowed for key, row in _ROWS.items() if row.shows != "count"}
    for word in words:
        found = re.fullmatch(r"(\w+)=(100|\d\d?(?:\.\d+)?)%?", word)
        if not found or found[1] not in allowed:
            raise ConfigError(f"--allow takes ROW=PERCENT, and the rows are {', '.join(allowed)}")
        allowed[found[1]] = float(found[2])
    return allowed


def failures(column: Column, allowed: Mapping[str, float]) -> list[str]:
    found = [
        f"{key}: {column.missed(key)} of {column.checked[key]} missed, and {share:g}% may"
        for key, share in allowed.items()
        if 100 * column.missed(key) > share * column.checked[key]
    ]
    if column.checked["due"] and not (column.checked["calls"] or column.checked["unchecked"]):
        found.append("calls were due, and not one whole call came")
    return found


def as_text(columns: Sequence[Column], requests: int, failed: Sequence[str]) -> str:
    rows = [["", *(x.name for x in columns)], ["Model", *(x.model for x in columns)]]
    for key, row in _ROWS.items():
        if key not in _RARE or any(x.checked[key] for x in columns):
            rows.append([row.title, *(_cell(x, key) for x in columns)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = [f"{requests} requests, each sent unstreamed and streamed", ""]
    lines += ["   ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]
    first = columns[0]
    for key in ("errors", "choice", "calls", "answers", "markup", "equal"):
        if misses := [miss for miss in first.misses if miss.row == key]:
            lines += ["", f"{_ROWS[key].title}, at {first.name}:"]
            named = list({miss.request: miss for miss in misses}.values())
            lines += [f"  {miss.request}: {miss.why:.200}" for miss in named[:_EXAMPLES]]
            if named[_EXAMPLES:]:
                lines.append(f"  and {len(named) - _EXAMPLES} more, which --json lists")
    lines += ["", *([f"FAIL  {why}" for why in failed] or [f"ok    {first.name} passed"])]
    # A server's text must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in x) for x in lines)


def _cell(column: Column, key: str) -> str:
    checked, missed, shows = column.checked[key], column.missed(key), _ROWS[key].shows
    if shows == "count":
        return str(missed)
    if not checked:
        return "-"
    shown = missed if shows == "misses" else checked - missed
    # Rounded so that a single miss never reads as 100%, or as 0%.
    bad = -(-100 * missed // checked)
    return f"{shown}/{checked} ({bad if shows == 'misses' else 100 - bad}%)"


def as_json(columns: Sequence[Column], requests: int, failed: Sequence[str]) -> str:
    servers = [
        {
            "name": x.name,
            "url": x.url,
            "model": x.model,
            "rows": {key: {"checked": x.checked[key], "missed": x.missed(key)} for key in _ROWS},
            "misses": [asdict(miss) for miss in x.misses],
        }
        for x in columns
    ]
    report = {"passed": not failed, "failures": failed, "requests": requests, "servers": servers}
    return json.dumps(report, indent=2)
