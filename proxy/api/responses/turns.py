"""The messages of a WebSocket, as requests to `/v1/responses`, and their replies as messages.

A turn's reply ends with exactly one message: `error`, or the event that has the response's last
state. A connection remembers each lane's last response, if the store does not. Any of them may be
forgotten, since clients then send the whole conversation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from proxy.api import body
from proxy.api.openai import error_body
from proxy.api.operation import Answer, Errand, Exchange, Incoming, Operation, encode
from proxy.api.responses import operations
from proxy.api.responses.records import Past, StoredResponses, measure, output_of
from proxy.app.gateway import Gateway
from proxy.config.server import Limits
from proxy.core.errors import InvalidRequest
from proxy.core.events import Finish, Usage
from proxy.core.request import Caller, Json
from proxy.store.cache import Cache

_MAX_LANES = 16
_REMEMBERED = Cache[bytes]("websocket", 64 << 20)
_TOLD = (b"x-request-id", b"x-proxy-warning", b"retry-after")
_WARNING, _DATA = b": x-proxy-warning: ", b"\ndata: "

EXPIRED = encode(
    {"type": "error", "status": 400}
    | error_body(
        InvalidRequest(
            "A connection lasts for an hour at most. Open a new one.",
            code="websocket_connection_limit_reached",
        )
    )
)


class _Lane(Struct):
    stream_id: Annotated[str, Meta(max_length=256)] | None = None


class _Envelope(Struct):
    generate: bool = True


class Lanes:
    """The conversations that one connection remembers, by the ids of their last responses."""

    def __init__(self) -> None:
        self._last: dict[str | None, str] = {}

    def recall(self, key: str | None) -> bytes | None:
        return _REMEMBERED.get(key) if key in self._last.values() else None

    def remember(self, lane: str | None, key: str, items: bytes) -> None:
        self.forget(self._last.get(lane))
        if len(self._last) == _MAX_LANES:
            self.forget(next(iter(self._last.values())))
        self._last[lane] = key
        _REMEMBERED.put(key, items, len(items))

    def forget(self, key: object) -> None:
        for lane in [lane for lane, last in self._last.items() if last == key]:
            _REMEMBERED.drop(self._last.pop(lane))

    def clear(self) -> None:
        while self._last:
            _REMEMBERED.drop(self._last.popitem()[1])


class _Records(StoredResponses):
    """The store, behind the connection's memory."""

    takes_unstored = True

    def __init__(self, lanes: Lanes, gateway: Gateway) -> None:
        super().__init__(gateway.store, gateway.settings.limits)
        self._lanes = lanes
        self.lane: str | None = None

    async def past(self, caller: Caller, previous: str | None) -> Past:
        if (items := self._lanes.recall(previous)) is None:
            return await super().past(caller, previous)
        size = measure([items], self._limits)
        return Past(await body.parse_stored(items), size=size)

    async def save(self, caller: Caller, past: Past, history: list[Json], response: Json) -> None:
        if response["store"]:
            await super().save(caller, past, history, response)
        elif response["status"] != "failed":
            self._lanes.remember(self.lane, response["id"], encode(history + output_of(response)))


class Turn:
    def __init__(self, lanes: Lanes, gateway: Gateway) -> None:
        self._lanes = lanes
        self._limits = gateway.settings.limits
        self._records = _Records(lanes, gateway)
        known = operations(gateway, self._records)
        self._create = next(each for each in known if each.path == "/v1/responses")
        self._tail = b"}"
        """The end of each message, which names the lane."""
        self._headers: dict[str, str] = {}
        """What HTTP would have said in headers. It goes with the next message."""
        self._previous: object = None
        self._generate = True
        self.parsed = False

    def operation(self) -> Operation:
        return replace(self._create, parse=self._parse, handle=self._handle)

    def _parse(self, data: bytes, limits: Limits) -> Json:
        self.parsed = True
        fields = body.parse(data, limits)
        if (lane := body.convert(fields, _Lane).stream_id) is not None:
            self._records.lane, self._tail = lane, b',"stream_id":%b}' % encode(lane)
        if fields.get("type") != "response.create":
            raise body.invalid("type", "Only response.create is supported.")
        self._previous = fields.get("previous_response_id")
        self._generate = body.convert(fields, _Envelope).generate
        for key in "type", "generate", "stream_id":
            fields.pop(key, None)
        return fields | {"stream": True}

    async def _handle(self, incoming: Incoming) -> Exchange | Errand:
        exchange = await self._create.handle(replace(incoming, warm_up=not self._generate))
        assert isinstance(exchange, Exchange)
        if self._generate:
            return exchange
        body.check(exchange.requests, self._limits)
        return Errand(exchange.requests[0].model, partial(_warm_up, exchange))

    def note(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        for name, value in headers:
            if name in _TOLD:
                known = self._headers.get(key := name.decode())
                self._headers[key] = f"{known}\n{value.decode()}" if known else value.decode()

    def events(self, data: bytes) -> Iterator[bytes]:
        """From whole server-sent events. Those that end a reply may be huge, so each is copied
        only once, and only when it is due."""
        view, start, instead = memoryview(data), 0, None
        while (end := data.find(b"\n\n", start)) >= 0:
            cut = found if (found := data.find(_DATA, start, end)) >= 0 else end
            name, event, start = data[start:cut], view[cut + len(_DATA) : end], end + 2
            if name.startswith(_WARNING):
                self.note([(b"x-proxy-warning", name.removeprefix(_WARNING))])
            elif name == b"event: error":  # `response.failed` follows, and says the same.
                self._lanes.forget(self._previous)
                instead = {"sequence_number": msgspec.json.decode(event)["sequence_number"]}
            elif event:
                yield self._message(
                    encode(msgspec.json.decode(event) | instead) if instead else event
                )

    def error(self, status: int, data: bytes) -> bytes:
        self._lanes.forget(self._previous)
        error = msgspec.json.decode(data)["error"] | {"headers": self._headers}
        return self._message(encode({"type": "error", "status": status, "error": error}))

    def _message(self, event: bytes | memoryview) -> bytes:
        headers = b',"headers":%b' % encode(self._headers) if self._headers else b""
        self._headers = {}
        return b"".join((event[:-1], headers, self._tail))


async def _warm_up(exchange: Exchange) -> Answer:
    """The stream of a response with no output."""
    events = exchange.encoder.feed([Finish("stop", Usage())]) + await exchange.encoder.end()
    return Answer(msgspec.Raw(events), warnings=exchange.warnings)
