"""Events as a response's output items, and as the stream that builds them.

Every item that is added is also done, whatever ends the stream. One item at a time takes deltas; an
`mcp_call` or a `web_search_call` stays open beside it until its result. The response is stored
before its last event.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Raw

from proxy.api.custom import InputReader
from proxy.api.history import pack
from proxy.api.logprobs import written
from proxy.api.openai import error_body
from proxy.api.operation import encode, sse
from proxy.api.responses import actions, web
from proxy.api.responses.decoder import Decoded
from proxy.api.responses.searches import search_call, search_output
from proxy.core.errors import ProxyError
from proxy.core.events import (
    ApprovalNeeded,
    CallDelta,
    CallEnd,
    CallStart,
    Compacted,
    Compacting,
    Event,
    Finish,
    Logprob,
    Logprobs,
    McpCall,
    McpListed,
    McpResult,
    RoundBreak,
    TextDelta,
    ThoughtDelta,
)
from proxy.core.items import Call
from proxy.core.request import Json

# For each item that takes deltas: its id's prefix, and what its events are named after.
_KINDS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_SUMMARY = " summary"
"""Its key among the running items, which is no call's id."""
_DONE = b"data: [DONE]\n\n"


@dataclass(slots=True)
class _Open:
    kind: str
    item: Json
    place: Json
    """The fields by which events point at it."""
    envelope: bytes
    """Its delta event, as a format that takes the text and the sequence number."""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Raw] = field(default_factory=list)
    reader: InputReader | None = None


class ResponseEncoder:
    def __init__(
        self,
        decoded: Decoded,
        clock: Callable[[], float],
        save: Callable[[Json], Awaitable[None]] | None,
    ) -> None:
        self._hex = decoded.request.id
        self._tools = decoded.tools
        self._listings: list[McpListed] = []
        self._show_thoughts = decoded.show_thoughts
        self._pack_thoughts = decoded.pack_thoughts
        self._compaction = decoded.compaction
        self._clock = clock
        self._save = save
        self._output: list[Json] = []
        self._response: Json = {
            "id": f"resp_{self._hex}",
            "object": "response",
            "created_at": int(clock()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
        } | decoded.echo
        self._out: list[bytes] = []
        self._sequence = 0
        self._streamed = True
        self._open: _Open | None = None
        self._running: dict[str, Json] = {}
        self._visits: dict[str, Call] = {}
        self._unplaced: list[Logprob] = []
        self._thought = False
        self._emit("created", {"response": self._response})
        self._emit("in_progress", {"response": self._response})

    def feed(self, events: list[Event]) -> bytes:
        for event in events:
            if type(event) is TextDelta:
                self._delta(self._current("message"), event.text)
            elif type(event) is ThoughtDelta:
                self._thought = True
                if self._show_thoughts:
                    self._delta(self._current("reasoning"), event.text)
            elif type(event) is CallDelta and (call := self._open):
                self._delta(call, call.reader.feed(event.text) if call.reader else event.text)
            else:
                self._other(event)
        return self._drain()

    def keep_alive(self) -> bytes:
        """Codex's idle timer ignores comments. This event is one that every client knows."""
        if self._response["status"] == "in_progress":
            self._emit("in_progress", {"response": self._response})
        return self._drain()

    def leave_turn_open(self) -> None:
        """Codex then asks again, although the response has no call."""
        self._response["end_turn"] = False

    async def end(self) -> bytes:
        await self._store()
        return self._last(self._response["status"])

    async def fail(self, error: ProxyError) -> bytes:
        self._settle("incomplete")
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        code = "invalid_prompt" if error.status == 400 else code
        self._response |= {"status": "failed", "completed_at": None, "incomplete_details": None}
        self._response["error"] = {"code": code, "message": error.message}
        with suppress(ProxyError):
            await self._store()
        # The event's type is flat, but the SDK raises only on a nested error.
        nested = error_body(error)
        self._send(nested["error"] | nested | {"type": "error"})
        return self._last("failed")

    def _last(self, name: str) -> bytes:
        self._emit(name, {"response": self._response})
        self._out.append(_DONE)
        return self._drain()

    def hold(self, events: list[Event]) -> None:
        self._streamed = False
        self.feed(events)

    async def fold(self, events: list[Event]) -> Json:
        self.hold(events)
        await self._store()
        return self._response

    async def _store(self) -> None:
        save, self._save = self._save, None
        if save is not None:
            await save(self._response)

    def _other(self, event: Event) -> None:
        match event:
            case RoundBreak() if self._open and self._open.kind == "message":
                self._delta(self._open, "\n\n")  # A new item needs no blank line.
            case CallStart():
                self._start_call(event)
            case CallEnd(call=call) if self._tools.target(call.name).kind == "tool_search":
                item = search_call(call, "client", event.complete)
                self._done(self._add("tool_search_call", "tsc", item))
            case CallEnd(call=call) if self._tools.target(call.name).kind in actions.KINDS:
                self._act(call, event.complete)
            case CallEnd(complete=complete):
                if self._open and self._open.reader:
                    self._delta(self._open, self._open.reader.finish(complete))
                self._close("completed" if complete else "incomplete")
            case Logprobs():
                self._score(event.tokens)
            case McpListed():
                self._list_tools(event)
            case McpCall(call=call) if call.name in self._tools.own.searches:
                self._done(self._add("tool_search_call", "tsc", search_call(call, "server")))
            case McpCall(call=call) if visit := self._tools.web.visit(event):
                place = self._add("web_search_call", "ws", web.begun(call, visit))
                self._running[call.id], self._visits[call.id] = place, call
                self._emit("web_search_call.in_progress", place)
                self._emit("web_search_call.searching", place)
            case McpCall():
                self._start_mcp_call(event)
            case McpResult(call_id=call_id) if call_id in self._running:
                self._end_mcp_call(event)
            case McpResult():
                item = search_output(event, self._tools, self._listings)
                self._done(self._add("tool_search_output", "tso", item))
            case ApprovalNeeded():
                item = {"id": event.id} | _served(event.server, event.call)
                self._done(self._add("mcp_approval_request", "mcpr", item))
            case Compacting():
                item = {"encrypted_content": self._compaction.pack()}
                self._running[_SUMMARY] = self._add("compaction", "cmp", item)
                self._emit("compaction.compacting", self._running[_SUMMARY])
            case Compacted():
                place = self._running.pop(_SUMMARY)
                content = self._compaction.pack(event.summary or "")
                self._output[place["output_index"]]["encrypted_content"] = content
                self._done(place)
            case Finish():
                self._finish(event)

    def _current(self, kind: str) -> _Open:
        current = self._open
        if current is not None and current.kind == kind:
            return current
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        current = self._start(kind, fields | {"content": []}, {"content_index": 0})
        self._emit("content_part.added", current.place | {"part": _part(current, "")})
        return current

    def _start_call(self, event: CallStart) -> None:
        target = self._tools.target(event.name)
        fields = {"call_id": event.id, "name": target.name}
        if target.namespace:
            fields["namespace"] = target.namespace
        if target.kind == "tool_search" or target.kind in actions.KINDS:
            self._close("completed")  # Their items begin once the whole call is known.
        elif target.kind == "custom":
            self._start("custom_tool_call", fields | {"input": ""}, {}).reader = InputReader()
        else:
            self._start("function_call", fields | {"arguments": ""}, {})

    def _act(self, call: Call, complete: bool) -> None:
        """What makes no whole action goes out as a function's call, which no client runs."""
        kind = self._tools.target(call.name).kind
        if not complete or (fields := actions.item_of(kind, call)) is None:
            fields = {"call_id": call.id, "name": call.name, "arguments": ""}
            self._delta(self._start("function_call", fields, {}), call.arguments)
            self._close("completed" if complete else "incomplete")
            return
        prefix = actions.KINDS[kind].prefix
        place = self._add(f"{kind}_call", prefix, fields | {"status": "in_progress"})
        for name, own in actions.events_of(fields):
            self._emit(name, place | own)
        self._output[-1]["status"] = "completed"
        self._done(place)

    def _start(self, kind: str, fields: Json, inner: Json) -> _Open:
        prefix, stem = _KINDS[kind]
        place = self._add(kind, prefix, fields | {"status": "in_progress"}) | inner
        name = f"response.{stem}.delta"
        fixed: Json = {"type": name} | place | ({"logprobs": []} if kind == "message" else {})
        envelope = sse(fixed, name)[:-3] + b',"delta":%b,"sequence_number":%d}\n\n'
        self._open = _Open(kind, self._output[-1], place, envelope)
        return self._open

    def _delta(self, current: _Open, text: str) -> None:
        if not text:
            return
        current.pieces.append(text)
        self._out.append(current.envelope % (encode(text), self._sequence))
        self._sequence += 1

    def _score(self, tokens: list[Logprob]) -> None:
        """Logprobs follow their text, except at the start, where the text may be held back."""
        current = self._open
        if current is not None and current.kind == "message":
            early = (
                self._unplaced if current.place["output_index"] == 0 and not self._thought else []
            )
            logprobs = written(early + tokens)
            current.logprobs += logprobs
            self._unplaced.clear()
            self._emit("output_text.delta", current.place | {"delta": "", "logprobs": logprobs})
        elif not self._output:
            self._unplaced += tokens

    def _close(self, status: str) -> None:
        current, self._open = self._open, None
        if current is None:
            return
        item, text = current.item, "".join(current.pieces)
        name = f"{_KINDS[current.kind][1]}.done"
        if "content" in item:
            part = _part(current, text)
            item["content"] = [part]
            said = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit(name, current.place | said)
            self._emit("content_part.done", current.place | {"part": part})
            if self._pack_thoughts and current.kind == "reasoning":
                item["encrypted_content"] = pack(text)
        else:
            key = "input" if current.reader else "arguments"
            item[key] = text
            self._emit(name, current.place | {"name": item["name"], key: text})
        item["status"] = status
        self._done(current.place)

    def _list_tools(self, event: McpListed) -> None:
        self._listings.append(event)
        listed = [tool for tool in event.tools if not tool.deferred]
        named = any(source.label == event.server for source in self._tools.named)
        if (event.tools and not listed) or (self._tools.web.hides(event.server) and not named):
            return
        place = self._add("mcp_list_tools", "mcpl", {"server_label": event.server, "tools": []})
        self._emit("mcp_list_tools.in_progress", place)
        # Vercel's SDK rejects the whole response for a null in this item.
        if event.error:
            self._output[-1]["error"] = event.error
        self._output[-1]["tools"] = [
            {"name": tool.name, "input_schema": tool.parameters or {"type": "object"}}
            | ({"description": tool.description} if tool.description else {})
            for tool in listed
        ]
        self._emit("mcp_list_tools.failed" if event.error else "mcp_list_tools.completed", place)
        self._done(place)

    def _start_mcp_call(self, event: McpCall) -> None:
        fields = _served(event.server, event.call) | {
            "call_id": event.call.id,  # Not OpenAI's field. With it, the reply is known again.
            "arguments": "",
            "status": "in_progress",
            "approval_request_id": event.approval_id,
            "output": None,
            "error": None,
        }
        place = self._running[event.call.id] = self._add("mcp_call", "mcp", fields)
        arguments = self._output[-1]["arguments"] = event.call.arguments
        self._emit("mcp_call.in_progress", place)
        self._emit("mcp_call_arguments.delta", place | {"delta": arguments})
        self._emit("mcp_call_arguments.done", place | {"arguments": arguments})

    def _end_mcp_call(self, event: McpResult) -> None:
        # What the model writes after a result is a new item.
        if self._open and "content" in self._open.item:
            self._close("completed")
        place = self._running.pop(event.call_id)
        item = self._output[place["output_index"]]
        item["status"] = "failed" if event.is_error else "completed"
        if call := self._visits.pop(event.call_id, None):
            web.end(item, call, event)
        elif event.is_error:
            item["error"] = {"type": "mcp_tool_execution_error", "content": event.text}
        else:
            item["output"] = event.text
        if not (call and event.is_error):  # A failed search has no event of its own.
            self._emit(f"{item['type']}.{item['status']}", place)
        self._done(place)

    def _finish(self, event: Finish) -> None:
        reason = _INCOMPLETE.get(event.reason)
        status = "incomplete" if reason else "completed"
        self._settle(status)
        usage = event.reported
        self._response |= {
            "status": status,
            "completed_at": None if reason else int(self._clock()),
            "incomplete_details": {"reason": reason} if reason else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _settle(self, status: str) -> None:
        self._close(status)
        for place in self._running.values():
            self._output[place["output_index"]]["status"] = "incomplete"
            self._done(place)
        self._running.clear()

    def _add(self, kind: str, prefix: str, fields: Json) -> Json:
        """Begin an item, and return the fields by which events point at it."""
        self._close("completed")
        index = len(self._output)
        item = {"id": f"{prefix}_{self._hex}_{index}", "type": kind} | fields
        self._output.append(item)
        self._emit("output_item.added", {"output_index": index, "item": item})
        return {"item_id": item["id"], "output_index": index}

    def _done(self, place: Json) -> None:
        index = place["output_index"]
        self._emit("output_item.done", {"output_index": index, "item": self._output[index]})

    def _emit(self, name: str, fields: Json) -> None:
        self._send({"type": f"response.{name}"} | fields)

    def _send(self, event: Json) -> None:
        event["sequence_number"] = self._sequence
        self._sequence += 1
        if self._streamed:
            self._out.append(sse(event, event["type"]))

    def _drain(self) -> bytes:
        data = b"".join(self._out)
        self._out.clear()
        return data


def _part(current: _Open, text: str) -> Json:
    if current.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": current.logprobs}


def _served(server: str, call: Call) -> Json:
    return {"server_label": server, "name": call.name, "arguments": call.arguments}
