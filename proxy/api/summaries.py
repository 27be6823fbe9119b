"""Summaries in a history that a client sends back. The latest stands for what came before it."""

from dataclasses import dataclass, replace

from proxy.core.edits import SUMMARY_LEAD, summarized
from proxy.core.items import Call, Item, Result, Text

_UNREADABLE = "[An earlier part of this conversation was summarized, but the summary is lost.]"
_LATE = "The result of a tool call that was made earlier:\n"


@dataclass(frozen=True, slots=True)
class Summary(Text):
    """It is among the items only until `resumed` has read them. Without text it is unreadable."""

    keeps: bool = False
    """The user's messages before it were chosen to stay."""


def lost(what: str, warnings: list[str]) -> Summary:
    warnings.append(f"{what} is damaged or another server's, and was replaced by a note")
    return Summary("user", "")


def resumed(items: list[Item]) -> list[Item]:
    if Summary not in map(type, items):
        return items
    out: list[Item] = []
    calls: set[str] = set()
    last = max((at for at, x in enumerate(items) if type(x) is Summary and x.text), default=-1)
    for at, item in enumerate(items):
        if type(item) is Summary and at == last:
            messages = [x for x in out if isinstance(x, Text) and x.role != "assistant"]
            note = Text("user", SUMMARY_LEAD + item.text)
            out = [*messages, note] if item.keeps else summarized(out, item.text)
            calls.clear()
        elif type(item) is Summary:
            out += [Text("user", _UNREADABLE)] if at > last else []
        elif isinstance(item, Result) and item.call_id not in calls and at > last:
            media = tuple(replace(x, at=x.at + len(_LATE)) for x in item.media)
            out.append(Text("user", _LATE + item.text, media))
        else:
            out.append(item)
            calls.update([item.id] if isinstance(item, Call) else ())
    return out
