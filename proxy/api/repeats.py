"""Long lists of deferred tools, which a client sends again with every request, are read once.

A list is known by its caller and a digest of its bytes. What is kept is shared between requests, so
it is never changed.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from proxy.api.body import values_in
from proxy.api.toolbox import Toolbox
from proxy.config.server import Limits
from proxy.core.aside import HEAVY
from proxy.core.request import Json
from proxy.store.cache import Cache

B = TypeVar("B", bound=Toolbox)

_LONG = 32 << 10
_BYTE, _VALUE = 7, 120
"""About the memory that a list and its toolbox take, for each byte and value of its JSON."""
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Kept(list[Json]):
    read: tuple[object, Any] | None = None
    """Its latest toolbox, after all else that went into that."""


_lists = Cache[_Kept]("tool_lists", 32 << 20)


def parse(usual: Callable[[bytes, Limits], Json], data: bytes, limits: Limits, caller: str) -> Json:
    """What `usual` gives. It is spared a list that it has accepted under the same limits."""
    fields = {}
    if len(data) > _LONG and not HEAVY.get() and b'"defer_loading"' in data:
        with suppress(ValueError, RecursionError):  # `usual` says what is wrong.
            fields = _fields(data)
    if len(raw := fields.pop("tools", b"")) <= _LONG:
        return usual(data, limits)
    key = caller, hashlib.sha256(raw).digest(), limits.nesting, limits.tools
    too_many = len(data) > limits.values and values_in(data) > limits.values
    if not too_many and (tools := _lists.get(key)) is not None:
        return usual(msgspec.json.encode(fields), limits) | {"tools": tools}
    body = usual(data, limits)
    if isinstance(body["tools"], list):
        body["tools"] = tools = _Kept(body["tools"])
        _lists.put(key, tools, _BYTE * len(raw) + _VALUE * values_in(bytes(raw)))
    return body


def toolbox(body: Json, read: Callable[[list[str]], B], inputs: object, warnings: list[str]) -> B:
    """What `read(warnings)` makes of the body's tools. `inputs` is all else that it depends on."""
    if not isinstance(tools := body.get("tools"), _Kept):
        return read(warnings)
    if (known := tools.read) is None or known[0] != inputs:
        known = tools.read = inputs, read([])
    first: B = known[1]
    return first.fork(warnings)
