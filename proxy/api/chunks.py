"""The chunk stream that Chat Completions and Completions share, and its fold.

A `Writer` turns one choice's events into pieces of a choice. Streamed, each piece is a chunk;
unstreamed, the same pieces are added up, as a client's SDK would.
"""

import time
from collections.abc import Callable
from typing import Protocol

from proxy.api.openai import error_body
from proxy.api.operation import encode, sse
from proxy.api.sampling import usage_body
from proxy.core.errors import ProxyError
from proxy.core.events import (
    CallDelta,
    Choice,
    Event,
    Finish,
    Tally,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.core.request import Json, Request

PROMPT_IDS = "prompt_token_ids"
EVENT = "event"
"""A piece's notice for a chat UI. Like a chat's prompt ids, it stands beside the choices."""
_DONE = b"data: [DONE]\n\n"
_INDEXED = ("tool_calls", "mcp_calls")
# The prefix of the id, and the `object` of an unstreamed body and of a chunk.
_CHAT = "chatcmpl", "chat.completion", "chat.completion.chunk"
_COMPLETION = "cmpl", "text_completion", "text_completion"


class Writer(Protocol):
    def pieces(self, event: Event) -> list[Json]:
        """What the event adds to the choice: its fields, but for `index`. A `Choice` only
        opens it."""

    def whole(self, choice: Json) -> Json:
        """The sum of the pieces, in the shape of an unstreamed choice."""


class ChunkEncoder:
    def __init__(
        self,
        request: Request,
        writer: Callable[[int], Writer],
        usage: bool,
        notices: bool = False,
        uniform: bool = False,
    ) -> None:
        """`usage` asks for a last chunk with the usage. With `notices`, pieces may have `EVENT`.
        `uniform` says that the writer's deltas of one kind in a row differ only in their text."""
        prefix, self._whole, chunk = _CHAT if request.raw is None else _COMPLETION
        self._n = request.n
        self._new_writer = writer
        self._include_usage, self._tally = usage, request.tally
        self._lifts_ids = request.token_ids and request.raw is None
        self._plain = not (self._tally or self._lifts_ids or notices)
        self._uniform = uniform and self._plain
        self._repeating: type | None = None
        self._frame: tuple[bytes, bytes, bytes] | None = None
        """The chunk of such a delta, parted at its text."""
        self._envelope = {
            "id": f"{prefix}-{request.id}",
            "object": chunk,
            "created": int(time.time()),
            "model": request.model,
        }
        envelope = self._envelope | {"usage": None} if usage else self._envelope
        self._head = b"data: %b," % encode(envelope)[:-1]
        self._writers: dict[int, Writer] = {}
        self._opened = 0
        self._usages: dict[int, Usage] = {}
        """Each choice's, so far."""
        self._sums: dict[int, Json] = {}
        """Each choice's pieces, added up."""

    def _pieces(self, events: list[Event]) -> list[Json]:
        out, index = [], 0
        for event in events:
            if type(event) is Choice:
                index = event.index
                continue
            if type(event) is Finish:
                self._usages[index] = event.reported
            elif type(event) is Tally:
                self._usages[index] = self._usages.get(index, Usage()) + event.more
            for piece in (self._writers.get(index) or self._writer(index)).pieces(event):
                if index >= self._opened:
                    out += self._open_before(index)
                piece["index"] = index
                out.append(piece)
        return out

    def _writer(self, index: int) -> Writer:
        if index not in self._writers:
            self._writers[index] = self._new_writer(index)
        return self._writers[index]

    def _open_before(self, index: int) -> list[Json]:
        """The SDK's stream helper fails unless the choices first appear in their order."""
        earlier, self._opened = range(self._opened, index), index + 1
        return [x | {"index": at} for at in earlier for x in self._writer(at).pieces(Choice(at))]

    def feed(self, events: list[Event]) -> bytes:
        last = events[-1]
        if not (self._uniform and isinstance(last, (TextDelta, ThoughtDelta, CallDelta))):
            self._repeating = None
        elif type(last) is self._repeating and len(events) == 1:
            # Most tokens come so, and need only their text encoded.
            self._frame = self._frame or self._chunks([type(last)("\0")]).rpartition(b'"\\u0000"')
            before, shown, after = self._frame
            return shown and before + encode(last.text) + after
        else:
            self._repeating, self._frame = type(last), None
        return self._chunks(events)

    def _chunks(self, events: list[Event]) -> bytes:
        pieces = self._pieces(events)
        if self._lifts_ids and (told := [x.pop(PROMPT_IDS) for x in pieces if PROMPT_IDS in x]):
            pieces[0][PROMPT_IDS] = told[0]
        if not self._plain:
            return b"".join(map(self._chunk, pieces))
        return b"".join([b'%b"choices":[%b]}\n\n' % (self._head, encode(each)) for each in pieces])

    def _chunk(self, piece: Json) -> bytes:
        chunk = self._body([piece])
        if EVENT in piece:
            chunk[EVENT] = piece.pop(EVENT)
        if self._tally or self._include_usage:
            usage = self._usages.get(piece["index"]) if self._tally else None
            chunk["usage"] = None if usage is None else usage_body({0: usage}, 1)
        return sse(chunk)

    def _body(self, choices: list[Json]) -> Json:
        """A chat has one prompt, so its ids stand beside the choices."""
        body = self._envelope | {"choices": choices}
        for choice in choices:
            if self._lifts_ids and PROMPT_IDS in choice:
                body[PROMPT_IDS] = choice.pop(PROMPT_IDS)
        return body

    async def end(self) -> bytes:
        if not self._include_usage:
            return _DONE
        usage = usage_body(self._usages, self._n)
        return sse(self._envelope | {"choices": [], "usage": usage}) + _DONE

    async def fail(self, error: ProxyError) -> bytes:
        return sse(error_body(error))

    def hold(self, events: list[Event]) -> None:
        for piece in self._pieces(events):
            if (total := self._sums.setdefault(piece["index"], piece)) is not piece:
                _add(total, piece)

    async def fold(self, events: list[Event]) -> Json:
        self.hold(events)
        choices = [self._writers[at].whole(total) for at, total in sorted(self._sums.items())]
        usage = usage_body(self._usages, self._n)
        return self._body(choices) | {"object": self._whole, "usage": usage}


def _add(total: Json, piece: Json) -> None:
    """Text and lists are joined, and calls merge by their `index`, which counts from 0."""
    for key, more in piece.items():
        if (had := total.get(key)) is None:
            total[key] = more
        elif type(more) is dict:
            _add(had, more)
        elif type(more) is str:
            total[key] = None  # A text that has no other name grows in place.
            had += more
            total[key] = had
        elif type(more) is list:
            for member in more:
                if key in _INDEXED and member["index"] < len(had):
                    _add(had[member["index"]], member)
                else:
                    had.append(member)
        elif more is not None:
            total[key] = more
