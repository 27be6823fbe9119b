"""MCP rounds that the client's history does not hold.

A reply with such rounds is stored under its caller. A later request gets it back in place of the
client's copy, which has the text and lacks the MCP calls. The model so sees what it has already
done, and does not do it again. Words that the client has changed are never put back.
"""

from collections.abc import Sequence
from itertools import groupby, takewhile

import msgspec

from proxy import Call, Item, Request, Text, Thought
from proxy.mcp import Toolset
from proxy.middleware.mcp.keys import Keys, texts
from proxy.middleware.mcp.transcript import Clipped, Entry, is_assistants
from proxy.store import Store

_MAX_LOOKUPS = 1000
_KINDS: dict[str, type[Entry]] = {"text": Text, "thought": Thought, "call": Call, "result": Clipped}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class _Record(msgspec.Struct):
    before: list[tuple[str, object]]
    """All that precedes the client's calls."""
    after: list[Clipped]
    """The results of MCP calls made in the last turn, which is that of any calls to the client."""


async def save(
    store: Store, request: Request, toolset: Toolset, reply: Sequence[Entry], calls: Sequence[Call]
) -> None:
    """`reply` follows the last input of `request`, and holds the client's `calls`."""
    answered = {entry.call_id for entry in reply if isinstance(entry, Clipped)}
    if not answered or _keeps_calls(request):
        return
    before = [entry for entry in reply if not any(entry is call for call in calls)]
    after: list[Clipped] = []
    while isinstance(last := before[-1], Clipped) and reply[-1 - len(after)] is last:
        after.insert(0, last)
        before.pop()
    # A call that waits for approval joins the conversation once it is answered.
    before = [entry for entry in before if not isinstance(entry, Call) or entry.id in answered]
    record = msgspec.json.encode(_Record([(_NAMES[type(each)], each) for each in before], after))
    keys, items = Keys(toolset), request.items
    keys.read(items[: len(items) - len([*takewhile(is_assistants, reversed(items))])])
    # The client may send back only some of its calls.
    for key in [keys.of_call(call) for call in calls] or [keys.of_answer(reply)]:
        await store.put(request.caller.id, "rounds", key, record)


async def restore(store: Store, request: Request, toolset: Toolset) -> list[Entry]:
    """The request's items with their hidden rounds, from at most one read of the store."""
    if not any(map(is_assistants, request.items)) or _keeps_calls(request):
        return list(request.items)
    runs = [list(run) for _, run in groupby(request.items, is_assistants)]
    keys = list(Keys(toolset).of_replies(runs))[-_MAX_LOOKUPS:]
    found = await store.get_many(request.caller.id, "rounds", [key for _, key in keys])
    restored: list[Sequence[Entry]] = list(runs)
    for (index, _), stored in zip(keys, found, strict=True):
        if stored is not None:
            restored[index] = _merge(msgspec.json.decode(stored, type=_Record), runs[index])
    if request.prefill and not _ends_alike(restored[-1], runs[-1]):
        restored[-1] = runs[-1]
    return [entry for run in restored for entry in run]


def _merge(record: _Record, copy: Sequence[Item]) -> list[Entry]:
    """The stored reply. If the client has edited its `copy`, the MCP calls and then that copy."""
    before = [msgspec.convert(value, _KINDS[kind]) for kind, value in record.before]
    if _spells(texts(before), texts(copy)) and _spells(_thoughts(before), _thoughts(copy)):
        return [*before, *(item for item in copy if isinstance(item, Call)), *record.after]
    return [*(each for each in before if isinstance(each, Call | Clipped)), *record.after, *copy]


def _spells(pieces: list[str], copies: list[str]) -> bool:
    """Clients join the rounds' pieces, trim them and drop some. That is no edit."""
    rest = "".join(copies)
    for piece in pieces:
        rest = rest.lstrip().removeprefix(piece.strip())
    return not rest.strip()


def _thoughts(entries: Sequence[Entry]) -> list[str]:
    return [entry.text for entry in entries if isinstance(entry, Thought)]


def _ends_alike(restored: Sequence[Entry], copy: Sequence[Item]) -> bool:
    """A prefill is continued from its last character, so there even white space counts."""
    ours, theirs = restored[-1], copy[-1]
    return isinstance(ours, Text) and isinstance(theirs, Text) and theirs.text.endswith(ours.text)


def _keeps_calls(request: Request) -> bool:
    """Some clients that are shown MCP calls leave them out of the history all the same."""
    own = {tool.name for tool in request.tools}
    return request.mcp.visible and any(
        isinstance(item, Call) and item.name not in own for item in request.items
    )
