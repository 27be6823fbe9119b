"""MCP calls in the forms that a chat UI shows, since such a UI does not know `mcp_calls`.

Text that is added to a reply stands between invisible marks, and `without_activity` takes exactly
that out of a history again. The marks are outside the card, because Open WebUI sends a card back
rewritten. So the model never reads any of it, and the reply is still recognised.
"""

import re
from html import escape

from proxy.api.chunks import EVENT, Writer
from proxy.config.mcp import Activity
from proxy.core.events import Event, McpCall, McpResult, TextDelta, ThoughtDelta
from proxy.core.request import Json

_OPEN, _CLOSE = "\u2063\u2062", "\u2062\u2063"
_UNMARKED = str.maketrans("", "", _OPEN)
# Clients trim a text, and so may take the blank lines at its ends.
_ADDED = re.compile(f"(?:\n\n)?{_OPEN}[^{_OPEN}]*+{_CLOSE}(?:\n\n)?")
_LINE_CHARS, _CARD_CHARS = 200, 4000


def without_activity(text: str) -> str:
    return _ADDED.sub("", text) if _OPEN in text else text


class ActivityWriter:
    def __init__(self, inner: Writer, form: Activity, streamed: bool) -> None:
        """A stream has status lines in every form."""
        self._inner, self._form, self._streamed = inner, form, streamed
        self._running: dict[str, McpCall] = {}

    def pieces(self, event: Event) -> list[Json]:
        pieces = self._inner.pieces(event)
        if type(event) is McpCall:
            self._running[event.call.id] = event
            self._status(pieces, f"Running {_label(event)}")
            line = f"Running {_label(event)} {event.call.arguments}"
            return pieces + self._thought(line)
        if type(event) is McpResult:
            call = self._running.pop(event.call_id)
            line = f"{_label(call)} {'failed' if event.is_error else 'finished'}"
            other = next(iter(self._running.values()), None)
            self._status(pieces, f"Running {_label(other)}" if other else line)
            if self._form == "card":
                return pieces + self._inner.pieces(TextDelta(_marked(_card(call, event))))
            return pieces + self._thought(line)
        return pieces

    def whole(self, choice: Json) -> Json:
        return self._inner.whole(choice)

    def _status(self, pieces: list[Json], line: str) -> None:
        if self._streamed:
            data = {"description": _one_line(line), "done": not self._running}
            pieces[-1][EVENT] = {"type": "status", "data": data}

    def _thought(self, line: str) -> list[Json]:
        if self._form != "reasoning":
            return []
        # As code, so that a UI renders none of the model's arguments as Markdown.
        code = _one_line(line).replace("`", "'")
        return self._inner.pieces(ThoughtDelta(_marked(f"`{code}`")))


def _label(event: McpCall) -> str:
    return f"{event.server}: {event.call.name}" if event.server else event.call.name


def _marked(text: str) -> str:
    return f"\n\n{_OPEN}{text.translate(_UNMARKED)}{_CLOSE}\n\n"


def _cut(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[:chars]}…"


def _one_line(text: str) -> str:
    return " ".join(_cut(text, _LINE_CHARS).split())


def _card(event: McpCall, result: McpResult) -> str:
    """Without a line break in its values, it is one block of HTML, and none of it is Markdown."""
    call = event.call
    key, name, arguments, text = (
        escape(_cut(value, _CARD_CHARS)).replace("\r", "").replace("\n", "&#10;")
        for value in (call.id, call.name, call.arguments, result.text)
    )
    about = f'type="tool_calls" done="true" id="{key}" name="{name}" arguments="{arguments}"'
    return f"\n\n<details {about}>\n<summary>{name}</summary>\n{text}\n</details>\n\n"
