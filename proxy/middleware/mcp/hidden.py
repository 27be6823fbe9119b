"""MCP rounds that the client's history does not hold.

When such a reply ends in a call to the client, it is stored under the caller and that call's id.
A later request gets it back in place of the client's copy, which has the text and lacks the MCP
calls. The model so sees what it has already done, and does not do it again.
"""

import asyncio
import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from proxy import Call, Item, Request, Result, Text, Thought
from proxy.middleware.mcp.transcript import Clipped, Entry, is_assistants
from proxy.store import Store

_MAX_LOOKUPS = 200
# Other conversations have these too: ids that are counted, like `functions.search:0`, and short
# ones, which a model may have written itself.
_COMMON_ID = re.compile(r".{0,19}|.*[:_-]\d{1,6}", re.DOTALL)
_KINDS: dict[str, type[Entry]] = {"text": Text, "thought": Thought, "call": Call, "result": Clipped}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class _Record(msgspec.Struct):
    before: list[tuple[str, object]]
    """All that precedes the client's calls."""
    after: list[Clipped]
    """The results of MCP calls made in the same turn as the client's."""


async def save(
    store: Store, request: Request, reply: Sequence[Entry], calls: Sequence[Call]
) -> None:
    """`reply` follows the last input of `request`, and holds the client's `calls`."""
    if _keeps_calls(request):
        return
    before = [entry for entry in reply if not any(entry is call for call in calls)]
    after: list[Clipped] = []
    while isinstance(last := before[-1], Clipped) and reply[-1 - len(after)] is last:
        after.insert(0, last)
        before.pop()
    record = msgspec.json.encode(_Record([(_NAMES[type(each)], each) for each in before], after))
    history = hashlib.sha256()
    _digest(history, request.items)
    for call in calls:  # The client may send back only some of them.
        await store.put(request.caller.id, "rounds", _key(call, history), record)


async def restore(store: Store, request: Request) -> list[Entry]:
    if _keeps_calls(request):
        return list(request.items)
    runs = [list(run) for _, run in groupby(request.items, is_assistants)]
    keys = list(_keys(runs))[-_MAX_LOOKUPS:]
    found = await asyncio.gather(*(store.get(request.caller.id, "rounds", key) for _, key in keys))
    restored: list[Sequence[Entry]] = list(runs)
    for (index, _), stored in zip(keys, found, strict=True):
        if stored is not None:
            record = msgspec.json.decode(stored, type=_Record)
            before = [msgspec.convert(value, _KINDS[kind]) for kind, value in record.before]
            calls = [item for item in runs[index] if isinstance(item, Call)]
            restored[index] = [*before, *calls, *record.after]
    return [entry for run in restored for entry in run]


def _keeps_calls(request: Request) -> bool:
    """Some clients that are shown MCP calls leave them out of the history all the same."""
    own = {tool.name for tool in request.tools}
    return request.mcp.visible and any(
        isinstance(item, Call) and item.name not in own for item in request.items
    )


def _keys(runs: Sequence[Sequence[Item]]) -> Iterator[tuple[int, str]]:
    """The place and the key of each of the assistant's runs that holds a call."""
    history = hashlib.sha256()
    digested = 0
    for index, run in enumerate(runs):
        if call := next((item for item in run if isinstance(item, Call)), None):
            if _COMMON_ID.fullmatch(call.id):
                for earlier in runs[digested:index]:
                    _digest(history, earlier)
                digested = index
            yield index, _key(call, history)


def _digest(history: "hashlib._Hash", items: Sequence[Item]) -> None:
    """Only inputs count: clients rewrite system prompts, and drop or trim the assistant's words."""
    for item in items:
        if isinstance(item, Result) or (isinstance(item, Text) and item.role == "user"):
            history.update(item.text.encode(errors="replace") + b"\0")


def _key(call: Call, history: "hashlib._Hash") -> str:
    key = history.copy() if _COMMON_ID.fullmatch(call.id) else hashlib.sha256()
    key.update(call.id.encode(errors="replace"))
    return key.hexdigest()
