"""From bytes to a typed body, with errors that name the field."""

import asyncio
import gc
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

import msgspec

from proxy.api.piecewise import PIECE, Piecewise
from proxy.config.server import Limits
from proxy.core.aside import HEAVY, aside
from proxy.core.errors import InvalidRequest
from proxy.core.request import Json, Request

T = TypeVar("T")

HOLD = ContextVar[Callable[[bytes], None]]("hold")
"""Counts JSON as a part of the current request's body, in the budget for memory."""

_FAULT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$(.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
_KEPT_BYTES = 2**19
_HEAVY_BYTES, _HEAVY_VALUES = 2**22, 50_000


def values_in(data: bytes) -> int:
    steps = range(0, len(data), PIECE)  # Between two of them, another thread can run.
    return sum(data.count(mark, at, at + PIECE) for at in steps for mark in b",[{")


def note_weight(*parts: bytes, most_values: float = math.inf) -> None:
    """The request is heavy if the JSON that it brings, or names, is."""
    size = sum(map(len, parts))
    doubtful = size > PIECE and most_values > _HEAVY_VALUES
    if size > _HEAVY_BYTES or (doubtful and sum(map(values_in, parts)) > _HEAVY_VALUES):
        HEAVY.set(True)


def parse(data: bytes, limits: Limits) -> Json:
    """The fields that are set. Clients send null for the others."""
    # Decoded, a small value takes some twenty times its bytes, so they are counted first.
    values = values_in(data) if len(data) > limits.values or HEAVY.get() else 0
    if values > limits.values:
        raise _over("JSON values in the body", "values", limits.values)
    try:
        if values <= _HEAVY_VALUES:
            body = msgspec.json.decode(data)
        else:
            body = (reader := Piecewise()).decode(data, limits.nesting)
            # Each copy of a huge object is one long step, and the inner ones are copied most.
            outer = len(body) if isinstance(body, dict) else 0
            if values + 3 * reader.wide - 2 * outer > limits.values:
                what = "JSON values, since those of an object over 256 KB count several times"
                raise _over(what, "values", limits.values)
    except RecursionError:
        raise _over("levels of nesting", "nesting", limits.nesting) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    # `check` has the last word on these, but decoding a long list would hold the loop for seconds.
    for field, key in ("messages", "messages"), ("input", "messages"), ("tools", "tools"):
        if isinstance(body.get(field), list) and len(body[field]) > getattr(limits, key):
            raise _over(key, key, getattr(limits, key), field)
    if _deeper_than(body, limits.nesting):
        raise _over("levels of nesting", "nesting", limits.nesting)
    if None in body.values():
        return {key: value for key, value in body.items() if value is not None}
    return body


async def parse_stored(*lists: bytes) -> list[Json]:
    """Items that a body names in place of sending them. Raises `Overloaded`."""
    for items in lists:
        HOLD.get(lambda _: None)(items)
    note_weight(*lists)
    return await aside(lambda: [item for items in lists for item in Piecewise().decode(items)])


def _deeper_than(body: Json, limit: int) -> bool:
    level: list[object] = [body]
    for _ in range(limit):
        # These are the members of all its objects and arrays, ten times as fast as by a loop.
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(member, dict | list) for member in level)


async def likeness(data: bytes) -> bytes:
    """JSON that is equal for equal bodies. Keeping a small one costs less than hashing it."""
    if len(data) <= _KEPT_BYTES:
        return data
    return msgspec.json.encode((await asyncio.to_thread(hashlib.sha256, data)).digest())


def convert(value: object, shape: type[T], path: str = "") -> T:
    """Check `value`, which is at `path` in the body, against a msgspec type."""
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        fault = _FAULT.fullmatch(str(error))
        assert fault
        message, param = fault[1], path + (fault[2] or "").replace("[...]", "")
        if missing := _MISSING.fullmatch(message):
            message, param = "This field is required", f"{param}.{missing[1]}"
        raise invalid(param.lstrip("."), f"{message[:200]}.") from None


def invalid(param: str, message: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {message}", param=param)


def unused(body: Json, shape: type[msgspec.Struct]) -> Json:
    """The fields that `shape` does not read, for `Request.extra`."""
    return {key: value for key, value in body.items() if key not in shape.__struct_encode_fields__}


def check(requests: Sequence[Request], limits: Limits) -> None:
    """Refuse what no API accepts. The requests of a batch differ only in their prompts."""
    request = requests[0]
    if len(request.items) > limits.messages:
        raise _over("messages and tool calls", "messages", limits.messages, "items")
    if len(request.tools) + len(request.mcp.sources) > limits.tools:
        raise _over("tools", "tools", limits.tools, "tools")
    if len(request.tool_choice.names or ()) + len(request.mcp.choice) > limits.tools:
        raise _over("tools in tool_choice", "tools", limits.tools, "tool_choice")
    if request.n * len(requests) > limits.n:
        raise _over("choices", "n", limits.n, "n")
    names = set(request.mcp.search.kinds if request.mcp.search else ())
    for tool in request.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise invalid("tools", "A name is 1 to 256 letters, digits and the signs _ - . : /")
        if tool.name in names:
            raise invalid("tools", f"Two tools are named {tool.name!r}.")
        names.add(tool.name)


def _over(what: str, key: str, limit: int, param: str | None = None) -> InvalidRequest:
    message = f"Too many {what}: the limit is {limit} (limits.{key})."
    return InvalidRequest(message, param=param, code="limit_exceeded")
