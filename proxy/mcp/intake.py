"""What a server sends, measured as it arrives and before anything parses it.

The SDK would buffer a message of any size, parse it slowly on the event loop, and leave a call
waiting if it could not. So it is given only short messages. A result is parsed here and held, the
SDK gets a ticket in its place, and `Intake.restore` swaps the two back. A reply that is beyond the
limits becomes an error for the request that it answers, and the connection goes on.
"""

import asyncio
import itertools
import re
from contextlib import suppress
from typing import Any, ClassVar

import mcp_types as types
import msgspec
from pydantic_core import from_json

from proxy.core.request import Json

REFUSED = -31413
"""The JSON-RPC code of the errors that stand for replies."""
MAX_VALUES = 500_000
MAX_NESTING = 200
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"

_MAX_BYTES = 48 * 2**20
_MAX_WIDE_BYTES = 16 * 2**20  # One emoji makes Python spend four bytes on every character.
_MAX_LAX_BYTES = 4 * 2**20
_SHARED_BYTES = 192 * 2**20
_ENDLESS_BYTES = 256 * 2**20
_SHORT_BYTES = 2**16
_EDGE_BYTES = 512
_HOLD_SECONDS = 10

_MEMBER = rb'\s*"\w+"\s*:\s*(?:"[^"\\]*"|[\w.-]+)\s*'
_FIRST_MEMBERS = re.compile(rb"\s*\{((?:%b,)*)" % _MEMBER)
_LAST_MEMBERS = re.compile(rb"((?:,%b)+)\}\s*\Z" % _MEMBER)
_ID = re.compile(rb'"id"\s*:\s*(?:(\d{1,18})|"([\w.:-]*)")')
_METHOD = re.compile(rb'"method"\s*:')


class Message:
    """One message on its way in. Of one that is refused, only the two ends are kept."""

    _taken: ClassVar[int] = 0
    """The bytes of all servers' messages that are arriving or held."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.size = 0
        self.fault: str | None = None
        self._head = self._tail = self._escape = b""
        self._values = self._share = 0
        self._quoted = self._wide = False

    @property
    def endless(self) -> bool:
        """Whether to give up on reading to its end."""
        return self.size > _ENDLESS_BYTES

    def feed(self, piece: bytes) -> None:
        self.size += len(piece)
        self._head += piece[: _EDGE_BYTES - len(self._head)]
        self._tail = (self._tail + piece[-_EDGE_BYTES:])[-_EDGE_BYTES:]
        if self.fault:
            return
        self._count(piece)
        self.body += piece
        self._take(self.size * (4 if self._wide else 1))
        if self.size > (limit := _MAX_WIDE_BYTES if self._wide else _MAX_BYTES):
            self.fault = f"it is too large, with more than {limit >> 20} MiB"
        elif self._values > MAX_VALUES:
            self.fault = f"it is too large, with more than {MAX_VALUES:,} JSON values"
        elif Message._taken > _SHARED_BYTES and self.size > 16 * _SHORT_BYTES:
            self.fault = "too many large replies are arriving at once"
        if self.fault:
            self.release()

    def release(self) -> None:
        self.body = bytearray()
        self._take(0)

    def refusal(self, why: str) -> bytes:
        """The error that stands for it, or nothing if it is no reply."""
        found = _FIRST_MEMBERS.match(self._head), _LAST_MEMBERS.search(self._tail)
        envelope = b"".join(each[1] for each in found if each)
        if _METHOD.search(envelope):
            return b""
        # A line of a server's log may have an id too, or quote a message.
        named = _ID.search(envelope) if found[0] and b'"jsonrpc"' in envelope else None
        if not named and 0 < len(self.body) <= _SHORT_BYTES:
            return bytes(self.body)  # A banner, an SSE endpoint or an HTTP error's page.
        request = named and (int(named[1]) if named[1] else named[2].decode())
        error = {"code": REFUSED, "message": f"its reply was refused, since {why}"}
        return msgspec.json.encode({"jsonrpc": "2.0", "id": request, "error": error})

    def _take(self, share: int) -> None:
        Message._taken += share - self._share
        self._share = share

    def _count(self, piece: bytes) -> None:
        """Values are counted as the commas and opening brackets outside strings."""
        self._wide |= not piece.isascii()
        if self._escape or b"\\" in piece:
            piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" if piece.endswith(b"\\") else b""
            self._wide |= b"\\u" in piece
        parts = piece.split(b'"') if b'"' in piece else [piece]
        self._values += sum(map(b"".join(parts[self._quoted :: 2]).count, b",[{"))
        self._quoted ^= len(parts) % 2 == 0


class Intake:
    """The results of one connection, between their arrival and the SDK's asking for them."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Json, Message]] = {}
        self._tickets = itertools.count()

    def admit(self, message: Message) -> bytes:
        """What the SDK gets for a whole message, which may be nothing."""
        try:
            return message.refusal(message.fault) if message.fault else self._stand_in(message)
        except RecursionError:
            short = message.refusal(TOO_DEEP)
        except ValueError as error:
            short = message.refusal(str(error))
        message.release()
        return short

    def restore(self, response: types.JSONRPCResponse) -> None:
        response.result = self._redeem(response.result.get("ticket", -1))

    def _stand_in(self, message: Message) -> bytes:
        parsed = _parse(message.body)
        result = parsed.get("result") if isinstance(parsed, dict) else None
        if isinstance(result, dict):
            parsed["result"] = {"ticket": (ticket := next(self._tickets))}
        short = msgspec.json.encode(parsed) if isinstance(result, dict) else message.body.strip()
        if len(short) > _SHORT_BYTES:
            raise ValueError(f"it is no result, and has more than {_SHORT_BYTES >> 10} KiB")
        try:
            types.jsonrpc_message_adapter.validate_json(short, by_name=False)
        except ValueError:
            raise ValueError("it is not a JSON-RPC message") from None
        if isinstance(result, dict):
            message.body = bytearray()
            self._held[ticket] = result, message
            # The SDK drops a ticket if its call is cancelled just now.
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._redeem, ticket)
        else:
            message.release()
        return bytes(short)

    def _redeem(self, ticket: int) -> Json:
        if ticket not in self._held:
            return {}
        result, message = self._held.pop(ticket)
        message.release()
        return result


def _parse(body: bytearray) -> Any:
    with suppress(ValueError):
        return msgspec.json.decode(body)
    if len(body) <= _MAX_LAX_BYTES:  # Servers also write NaN, and bytes that are not UTF-8.
        with suppress(ValueError):
            return from_json(body.decode("utf-8-sig", "replace"))
    raise ValueError("it is not valid JSON")
