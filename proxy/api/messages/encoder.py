"""Events as a message's content blocks, and as the stream that builds them.

One block is open at a time. A call whose arguments are not a whole JSON object is never closed for
the model: its block stops as `incomplete` and goes to `incomplete_content`, and the message ends
there, because the SDK's two stream helpers disagree on the index of a block that would follow.
"""

from dataclasses import replace

import msgspec
import pydantic_core

from proxy.api.history import pack
from proxy.api.messages.edits import applied, summary_block
from proxy.api.messages.threads import NoThread
from proxy.api.messages.web import Blocks
from proxy.api.operation import encode, sse
from proxy.api.web import Web
from proxy.core.errors import ContextOverflow, ProxyError
from proxy.core.events import (
    CallDelta,
    CallEnd,
    CallStart,
    Cleared,
    Compacted,
    Compacting,
    Event,
    Finish,
    McpCall,
    McpListed,
    McpResult,
    RoundBreak,
    Started,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.core.items import Call
from proxy.core.request import Json, Request
from proxy.search.text import announced

# For each block that takes deltas: the delta's type, and its field.
_DELTAS = {
    "text": (b"text_delta", b"text"),
    "thinking": (b"thinking_delta", b"thinking"),
    "tool_use": (b"input_json_delta", b"partial_json"),
    "server_tool_use": (b"input_json_delta", b"partial_json"),
    "mcp_tool_use": (b"input_json_delta", b"partial_json"),
}
_ENVELOPE = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: ProxyError) -> Json:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    message = error.message
    too_long = error.code == ContextOverflow.code
    if isinstance(error, ContextOverflow):
        prompt, context = error.prompt_tokens, error.context_length
        too_long = error.param != "max_tokens"
        if prompt and context and prompt > context:
            message = f"{prompt} tokens > {context} maximum"
    if too_long:
        # Claude Code compacts the conversation when it reads these words.
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(error.status, kind)
    details = {"details": {"error_code": error.code}} if isinstance(error, NoThread) else {}
    return {"type": "error", "error": {"type": kind, "message": message} | details}


class _Arguments:
    """Lets a call's arguments through while they are the start of JSON. The SDK's stream helpers
    parse them after every delta, and raise on anything else.
    """

    def __init__(self) -> None:
        self.text = ""
        self._sent = self._tried = 0

    def feed(self, text: str) -> str:
        self.text += text
        # A check reads everything, so long arguments are checked in growing steps.
        return self.release() if len(self.text) - self._tried > self._tried // 32 else ""

    def release(self, whole: bool = False) -> str:
        self._tried = len(self.text)
        if not whole:
            try:
                pydantic_core.from_json(self.text, allow_partial=True)
            except ValueError:
                return ""
        sent, self._sent = self._sent, len(self.text)
        return self.text[sent:]


class MessageEncoder:
    def __init__(self, request: Request, hide_thoughts: bool, web: Web) -> None:
        self._web = Blocks(web) if web.tools else None
        self._hide_thoughts = hide_thoughts
        self._show_mcp = request.mcp.visible
        self._search_tools = request.mcp.search.kinds if request.mcp.search else {}
        self._searches: set[str] = set()
        self._content: list[Json] = []
        self._message: Json = {
            "id": f"msg_{request.id}",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._out: list[bytes] = []
        self._open: str | None = None
        self._pieces: list[str] = []
        self._envelope = b""
        self._arguments = _Arguments()
        self._broken = False
        self._edits = request.edits
        self._summaries: list[Compacted] = []
        self._applied = {"context_management": applied(())} if request.edits else {}

    def feed(self, events: list[Event]) -> bytes:
        if "usage" not in self._message:
            if all(type(event) is McpListed for event in events):
                return b""  # The prompt's length is still to come.
            prompt = next((e.prompt_tokens for e in events if type(e) is Started), 0)
            self._message["usage"] = _usage(Usage(prompt))
            self._emit("message_start", {"message": self._message})
        for event in events:
            if self._broken and type(event) is not Finish:
                continue
            if type(event) is TextDelta:
                if self._open != "text":
                    self._start({"type": "text", "text": ""})
                self._pieces.append(event.text)
                self._delta(event.text)
            elif type(event) is ThoughtDelta:
                if self._open != "thinking":
                    self._start({"type": "thinking", "thinking": "", "signature": ""})
                self._pieces.append(event.text)
                # Empty deltas show a client that the model is still at work.
                self._delta("" if self._hide_thoughts else event.text)
            elif type(event) is CallDelta:
                if text := self._arguments.feed(event.text):
                    self._delta(text)
            else:
                self._other(event)
        data = b"".join(self._out)
        self._out.clear()
        return data

    async def end(self) -> bytes:
        return sse({"type": "message_stop"}, "message_stop")

    async def fail(self, error: ProxyError) -> bytes:
        return sse(error_body(error), "error")

    def hold(self, events: list[Event]) -> None:
        self.feed(events)

    async def fold(self, events: list[Event]) -> Json:
        self.feed(events)
        return self._message

    def _other(self, event: Event) -> None:
        match event:
            case RoundBreak() if self._open == "text":  # A new block needs no blank line.
                self._pieces.append("\n\n")
                self._delta("\n\n")
            case CallStart():
                self._start({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            case CallEnd():
                self._end_call(event.complete)
            case McpCall(call=call) if call.name in self._search_tools:
                self._searches.add(call.id)
                self._served({"type": "server_tool_use"}, call)
            case McpCall() if self._web and (shown := self._web.use(event)):
                self._served({"type": "server_tool_use"}, shown)
            case McpCall(call=call) if self._show_mcp:
                self._served({"type": "mcp_tool_use", "server_name": event.server}, call)
            case McpResult(call_id=call_id) if call_id in self._searches:
                self._searches.remove(call_id)
                found = {"tool_use_id": call_id, "content": _found(event)}
                self._start({"type": "tool_search_tool_result"} | found)
                self._stop()
            case McpResult() if self._web and (block := self._web.result(event)):
                self._start(block)
                self._stop()
            case McpResult() if self._show_mcp:
                result = {"tool_use_id": event.call_id, "is_error": event.is_error}
                content = [{"type": "text", "text": event.text}]
                self._start({"type": "mcp_tool_result", "content": content} | result)
                self._stop()
            case Compacting():
                self._start(summary_block(self._edits))
            case Compacted():
                self._summaries.append(event)
                self._content[-1]["content"] = event.summary
                delta = {"type": "compaction_delta", "content": event.summary}
                self._emit("content_block_delta", {"index": len(self._content) - 1, "delta": delta})
                self._stop()
            case Cleared():
                self._applied = {"context_management": applied(event.edits)}
            case Finish():
                self._finish(event)

    def _served(self, fields: Json, call: Call) -> None:
        self._start(fields | {"id": call.id, "name": call.name, "input": {}})
        if value := _object(call.arguments):  # If they are broken, the result says so.
            self._content[-1]["input"] = value
            self._delta(call.arguments)
        self._stop()

    def _start(self, block: Json) -> None:
        self._stop()
        index = len(self._content)
        self._emit("content_block_start", {"index": index, "content_block": block})
        self._content.append(block)
        self._open = block["type"]
        if names := _DELTAS.get(block["type"]):
            self._envelope = _ENVELOPE % (index, *names)

    def _delta(self, text: str) -> None:
        self._out.append(self._envelope % encode(text))

    def _end_call(self, complete: bool) -> None:
        arguments, self._arguments = self._arguments, _Arguments()
        value = _object(arguments.text or "{}") if complete else None
        if rest := arguments.release(whole=value is not None):
            self._delta(rest)
        if value is not None:
            self._content[-1]["input"] = value
            self._stop()
            return
        block, written = self._content.pop(), {"partial_json": arguments.text}
        self._open, self._broken = None, True
        self._message["incomplete_content"] = [
            {"type": "incomplete_tool_use", "tool_use_id": block["id"], "name": block["name"]}
            | written
        ]
        self._emit(
            "content_block_stop", {"index": len(self._content), "incomplete": True} | written
        )

    def _stop(self) -> None:
        kind, self._open = self._open, None
        if kind is None:
            return
        text = "".join(self._pieces)
        self._pieces.clear()
        block, place = self._content[-1], {"index": len(self._content) - 1}
        if kind == "text":
            block["text"] = text
        elif kind == "thinking":
            # Clients send back only signed thoughts. A hidden one travels in its signature.
            block["thinking"] = "" if self._hide_thoughts else text
            block["signature"] = pack(text if self._hide_thoughts else "")
            delta = {"type": "signature_delta", "signature": block["signature"]}
            self._emit("content_block_delta", place | {"delta": delta})
        self._emit("content_block_stop", place)

    def _finish(self, event: Finish) -> None:
        self._stop()
        if event.reason == "length":
            reason = "max_tokens"
        elif event.reason == "content_filter":
            reason = "refusal"
        elif self._summaries and self._summaries[-1].last:
            reason = "compaction"
        elif self._broken:
            reason = "schema_enforcement_failed"
        elif any(block["type"] == "tool_use" for block in self._content):
            reason = "tool_use"
        else:
            reason = "end_turn" if event.stop is None else "stop_sequence"
        stop = event.stop if reason == "stop_sequence" else None
        delta = {"stop_reason": reason, "stop_sequence": stop}
        totals = {"usage": _totals(event, self._summaries)} | self._applied
        if self._web:
            totals["usage"]["server_tool_use"] = self._web.usage
        self._message |= delta | totals
        self._emit("message_delta", {"delta": delta} | totals)

    def _emit(self, name: str, fields: Json) -> None:
        self._out.append(sse({"type": name} | fields, name))


def _object(arguments: str) -> Json | None:
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None


def _found(result: McpResult) -> Json:
    if result.is_error:
        why = {"error_code": "invalid_tool_input", "error_message": result.text}
        return {"type": "tool_search_tool_result_error"} | why
    references = [{"type": "tool_reference", "tool_name": x} for x in announced(result.text)]
    return {"type": "tool_search_tool_search_result", "tool_references": references}


def _totals(finish: Finish, summaries: list[Compacted]) -> Json:
    """Claude Code takes the last of `iterations` for the size of its context. A summary's tokens
    are only there."""
    if not (finish.rounds or summaries):
        return _usage(finish.reported)
    iterations = [{"type": "message"} | _usage(each) for each in finish.rounds]
    for each in reversed(summaries):
        iterations.insert(each.round, {"type": "compaction"} | _usage(each.usage))
    answered = replace(finish, usage=sum(finish.rounds, Usage()))
    return _usage(answered.reported) | {"iterations": iterations}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
