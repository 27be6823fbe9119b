"""Responses input items as a conversation."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from proxy.api import custom
from proxy.api.body import convert, invalid
from proxy.api.history import NOT_FETCHED, joined, unknown, unpack
from proxy.api.operation import encode
from proxy.api.responses import actions, web
from proxy.api.responses.records import kind_of
from proxy.api.responses.summaries import read_summary
from proxy.api.responses.tools import Tools
from proxy.api.responses.updates import placed, update_tools
from proxy.api.summaries import resumed
from proxy.api.web import SEARCH
from proxy.core.items import Call, Item, Media, Result, Text, Thought
from proxy.core.request import Approval, Json
from proxy.search.text import found

# Like the calls of hosted tools, these belong to features that only the vendor has.
_HOSTED = {
    "current_time_reminder",
    "program",
    "program_output",
    "reasoning_deadline",
}
_FAILED = "Error: The search was not run."


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    filename: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Passage(Struct):
    text: str


class _Reasoning(Struct):
    content: list[_Passage] | None = None
    summary: list[_Passage] | None = None
    encrypted_content: str | None = None


class _CallItem(Struct):
    call_id: str
    name: str
    namespace: str | None = None


class _Output(Struct):
    call_id: str
    output: str | list[_Part]


class _SearchItem(Struct):
    call_id: str | None = None
    execution: Literal["server", "client"] | None = None
    status: str | None = None
    arguments: object = None


class _McpCall(Struct):
    id: str
    name: str
    arguments: str
    output: str | None = None
    error: str | Json | None = None
    call_id: str | None = None

    def __post_init__(self) -> None:
        self.id = self.call_id or self.id


class _Answer(Struct):
    approval_request_id: str
    approve: bool
    reason: str | None = None


class InputReplay:
    """A call that waits for approval is not among the items: the MCP loop keeps it."""

    def __init__(self, items: list[tuple[str, Json]], tools: Tools, warnings: list[str]) -> None:
        self._tools = tools
        self._warnings = warnings
        self._asked: set[str] = set()
        self._searches: list[str] = []
        """The ids of the searches that have no output yet."""
        self._call_ids: dict[str, str] = {}
        """Those of the actions, by their items' ids."""
        self.items: list[Item] = []
        self.approvals: dict[str, Approval] = {}
        """The answers given since the assistant last wrote."""
        self.restored: list[Text] = []
        """The instructions that compaction items brought back."""
        self.triggered = False
        """The last item is a `compaction_trigger`."""
        for path, item in items:
            if self.triggered and item.get("type") != "compaction":
                warnings.append("input: a compaction_trigger that is not last was left out")
            self._read(path, item)
            self.triggered = item.get("type") == "compaction_trigger"
        self.items = resumed(self.items)
        if self._asked - self.approvals.keys():
            warnings.append("input: a call whose approval request has no answer was left out")

    def _read(self, path: str, item: Json) -> None:
        match kind := kind_of(item):
            case "message":
                message = convert(item, _Message, path)
                text, media = _content(message.content, f"{path}.content")
                if message.role != "assistant":
                    self.items.append(Text(message.role, text, media))
                else:
                    self._wrote(Text("assistant", text, media))
            case "reasoning":
                if thought := _thought(convert(item, _Reasoning, path)):
                    self._wrote(Thought(thought))
            case "function_call" | "custom_tool_call":
                call = convert(item, _CallItem, path)
                key = "arguments" if kind == "function_call" else "input"
                written = convert(item.get(key), str, f"{path}.{key}")
                arguments = custom.arguments(written) if key == "input" else written or "{}"
                name = self._tools.name(call.name, call.namespace)
                self._tools.own.called(name)
                self._wrote(Call(call.call_id, name, arguments))
            case "function_call_output" | "custom_tool_call_output":
                output = convert(item, _Output, path)
                text, media = _content(output.output, f"{path}.output")
                self.items.append(Result(output.call_id, text, media=media))
            case str() if kind in actions.CALLS:
                self._action(actions.CALLS[kind], item, path)
            case str() if kind in actions.OUTPUTS:
                self.items.append(actions.result_of(item, path, self._call_ids))
            case "web_search_call" if search := web.read(item):
                self._tools.web.copies.add(search[0].id)
                self._wrote(search[0])
                self.items.append(search[1])
            case "web_search_call" if SEARCH in self._tools.web.tools:
                pass  # The client has kept too little of it, so the MCP loop restores it.
            case "mcp_call":
                served = convert(item, _McpCall, path)
                self._wrote(Call(served.id, served.name, served.arguments))
                self.items.append(_mcp_result(served))
            case "mcp_approval_request":
                self._asked.add(convert(item.get("id"), str, f"{path}.id"))
            case "mcp_approval_response":
                answer = convert(item, _Answer, path)
                key = answer.approval_request_id
                approval = Approval(key, answer.approve, answer.reason)
                if self.approvals.setdefault(key, approval).approved != answer.approve:
                    raise invalid(path, "This request is both approved and denied.")
            case "tool_search_call":
                self._search(convert(item, _SearchItem, path))
            case "tool_search_output":
                self._found(convert(item, _SearchItem, path), item, path)
            case "additional_tools":
                self._announce(self._tools.add(placed(item, path)))
            case "configuration_update":
                self._announce(update_tools(item, path, self._tools))
            case "mcp_list_tools" | "item_reference" | "compaction_trigger":
                pass
            case "compaction":
                self._resume(item)
            case str() if kind in _HOSTED or kind.endswith(("_call", "_call_output")):
                self._warnings.append(f"input: {kind[:80]} items were left out")
            case _:
                raise invalid(f"{path}.type", f"Items of type {kind!r:.80} are not supported.")

    def _resume(self, item: Json) -> None:
        restored, summary = read_summary(item, self.items, self.triggered, self._warnings)
        self.restored += restored
        self.items[:0] = restored
        if summary:
            self._wrote(summary)

    def _action(self, kind: str, item: Json, path: str) -> None:
        call = actions.call_of(kind, item, self._tools.typed(kind), path)
        if isinstance(key := item.get("id"), str):
            self._call_ids[key] = call.id
        self._wrote(call)

    def _search(self, wire: _SearchItem) -> None:
        arguments = {} if wire.arguments is None else wire.arguments
        written = arguments if isinstance(arguments, str) else encode(arguments).decode()
        self._searches.append(wire.call_id or f"search_{len(self.items)}")
        self._wrote(Call(self._searches[-1], self._tools.typed("tool_search"), written))

    def _found(self, wire: _SearchItem, item: Json, path: str) -> None:
        lines = [*self._tools.found(placed(item, path), by_us=wire.execution != "client")]
        # The vendor's own searches have no ids, and are answered in order.
        call_id = wire.call_id or next(iter(self._searches), None)
        if call_id is None or call_id not in self._searches:
            self._announce(lines)
            return
        self._searches.remove(call_id)
        failed = wire.status == "incomplete" and not lines
        self.items.append(Result(call_id, _FAILED if failed else found(lines), failed))

    def _announce(self, lines: Iterable[str]) -> None:
        if text := "\n".join(filter(None, lines)):
            self.items.append(Text("developer", text))

    def _wrote(self, item: Item) -> None:
        self._asked.clear()
        self.approvals.clear()
        self.items.append(item)


def _thought(wire: _Reasoning) -> str:
    if wire.content:
        return "".join(passage.text for passage in wire.content)
    summary = "\n\n".join(passage.text for passage in wire.summary or ())
    return unpack(wire.encrypted_content) or summary


def _mcp_result(call: _McpCall) -> Result:
    error = call.error
    if isinstance(error, dict):
        detail = error.get("content") or error.get("message") or ""
        error = detail if isinstance(detail, str) else encode(detail).decode()
    if error is None and call.output is None:
        error = "The call was interrupted. It may or may not have taken effect."
    return Result(call.id, error or call.output or "", is_error=error is not None)


def _content(content: str | list[_Part], path: str) -> tuple[str, tuple[Media, ...]]:
    if isinstance(content, str):
        return content, ()
    return joined(_part(part, f"{path}[{index}]") for index, part in enumerate(content))


def _part(part: _Part, path: str) -> str | Media:
    if part.type == "input_image":
        if part.image_url is None:
            return Media(0, {"type": "image_url"}, f"{path}.image_url", NOT_FETCHED)
        detail = {"detail": part.detail} if part.detail in ("low", "high") else {}
        return Media(0, {"type": "image_url", "image_url": {"url": part.image_url} | detail})
    if part.type == "input_file":
        if part.file_data is None:
            return Media(0, {"type": "file"}, f"{path}.file_data", NOT_FETCHED)
        file = {"file_data": part.file_data, "filename": part.filename or "file"}
        return Media(0, {"type": "file", "file": file})
    if part.type not in ("input_text", "output_text", "text", "refusal"):
        return unknown(part.type, path)
    key = "refusal" if part.type == "refusal" else "text"
    return convert(getattr(part, key), str, f"{path}.{key}")
