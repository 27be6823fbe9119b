"""One choice's events as Chat Completions deltas.

Calls that the proxy ran itself go in `mcp_calls`, never in `tool_calls`. Its members carry an
`index` like those of `tool_calls`, so the SDKs' stream helpers add them up the same way.
"""

from collections.abc import Container

from proxy.api.custom import InputReader
from proxy.api.logprobs import written
from proxy.core.events import (
    CallDelta,
    CallEnd,
    CallStart,
    Choice,
    Event,
    Finish,
    Logprobs,
    McpCall,
    McpResult,
    RoundBreak,
    Started,
    TextDelta,
    ThoughtDelta,
)
from proxy.core.request import Json


class ChatWriter:
    def __init__(self, reasoning_field: str | None, custom: Container[str]) -> None:
        """Without a `reasoning_field` thoughts are left out. `custom` names the custom tools."""
        self._reasoning_field = reasoning_field
        self._custom = custom
        self._reader: InputReader | None = None
        self._opened = False
        self._call = -1
        self._mcp_calls = 0
        self._mcp_indexes: dict[str, int] = {}

    def pieces(self, event: Event) -> list[Json]:
        piece: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        delta = piece["delta"]
        if type(event) is TextDelta:
            delta["content"] = event.text
        elif type(event) is ThoughtDelta and self._reasoning_field:
            delta[self._reasoning_field] = event.text
        elif type(event) is Finish:
            piece["finish_reason"] = event.reason
        elif type(event) is Started:
            return []
        elif self._reader and isinstance(event, CallDelta | CallEnd):
            reader = self._reader
            text = (
                reader.finish(event.complete)
                if isinstance(event, CallEnd)
                else reader.feed(event.text)
            )
            if not text:
                return []
            delta["tool_calls"] = [{"index": self._call, "custom": {"input": text}}]
        elif type(event) is CallDelta:
            delta["tool_calls"] = [{"index": self._call, "function": {"arguments": event.text}}]
        elif type(event) is CallStart:
            delta["tool_calls"] = [self._start_call(event)]
        elif type(event) is RoundBreak:
            delta["content"] = "\n\n"
        elif type(event) is McpCall:
            delta["mcp_calls"] = [self._mcp_call(event)]
        elif type(event) is McpResult:
            result = {"output": event.text, "is_error": event.is_error}
            delta["mcp_calls"] = [{"index": self._mcp_indexes.pop(event.call_id), **result}]
        elif type(event) is Logprobs:
            piece["logprobs"] = {"content": written(event.tokens), "refusal": None}
        elif type(event) is not Choice:
            return []
        if self._opened:
            return [piece]
        # The role has a chunk of its own: SDKs mishandle calls and logprobs in the first.
        self._opened = True
        role = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return [role] if type(event) is Choice else [role, piece]

    def _start_call(self, event: CallStart) -> Json:
        self._call += 1
        self._reader = InputReader() if event.name in self._custom else None
        kind, key = ("custom", "input") if self._reader else ("function", "arguments")
        called = {"name": event.name, key: ""}
        return {"index": self._call, "id": event.id, "type": kind, kind: called}

    def _mcp_call(self, event: McpCall) -> Json:
        index = self._mcp_indexes[event.call.id] = self._mcp_calls
        self._mcp_calls += 1
        return {
            "index": index,
            "id": event.call.id,
            "server_label": event.server,
            "name": event.call.name,
            "arguments": event.call.arguments,
        }

    def whole(self, choice: Json) -> Json:
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        silent = message.keys() & {"tool_calls", self._reasoning_field}
        return choice | {"message": {"content": None if silent else "", "refusal": None} | message}
