"""`/v1/responses/compact`: a response to a `compaction_trigger`, given as the next input."""

import time

from proxy.api.operation import encode
from proxy.api.responses.decoder import Decoded
from proxy.api.responses.encoder import ResponseEncoder
from proxy.api.responses.records import Record, listed
from proxy.api.responses.summaries import outlasts
from proxy.context import ModelFacts
from proxy.core.events import Event
from proxy.core.request import Json

TRIGGER: Json = {"type": "compaction_trigger"}
_USUAL_CONTEXT = 32_768
_MOST_KEPT = 80_000


def inherited(response: Json) -> Json:
    """The fields that shaped the head of a stored response's prompt. With them, the summary's
    prompt extends that one. An MCP server's address is not stored."""
    fields = {key: response[key] for key in ("instructions", "reasoning") if response.get(key)}
    return fields | {"tools": [tool for tool in response["tools"] if tool["type"] != "mcp"]}


class CompactionEncoder(ResponseEncoder):
    def __init__(self, decoded: Decoded, history: list[Json], model: ModelFacts | None) -> None:
        super().__init__(decoded, time.time, None)
        context = model.context_length if model else None
        # No token is shorter than a byte, so they take a quarter of the context at the most.
        self._before = _kept(history, min((context or _USUAL_CONTEXT) // 4, _MOST_KEPT))

    async def fold(self, events: list[Event]) -> Json:
        response = await super().fold(events)
        summary = [item for item in response["output"] if item["type"] == "compaction"]
        return {key: response[key] for key in ("id", "created_at", "usage")} | {
            "object": "response.compaction",
            "output": [*listed(Record(0, response, self._before)), *summary],
        }


def _kept(history: list[Json], room: int) -> list[Json]:
    """Instructions, changes of settings, and the user's latest messages that fit `room` bytes."""
    kept = []
    for item in reversed(history):
        if item.get("role") == "user" and (size := len(encode(item))) <= room:
            kept.append(item)
            room -= size
        elif outlasts(item):
            kept.append(item)
    return kept[::-1]
