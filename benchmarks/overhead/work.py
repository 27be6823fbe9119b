"""The requests, and what the worker answers to each. A request's `seed` names its script."""

import itertools
import json
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

Json = dict[str, Any]

_PROSE = " ".join(" ".join(topics.values()).split())
_nonces = itertools.count()


@dataclass(frozen=True)
class Script:
    seed: int
    text: str
    thought: str = ""
    call: tuple[str, Json] | None = None
    pace: float = 0
    """Seconds between tokens."""

    @property
    def output(self) -> str:
        output = f"<think>\n{self.thought}\n</think>\n\n" * bool(self.thought) + self.text
        if self.call:
            body = json.dumps({"name": self.call[0], "arguments": self.call[1]})
            output += f"\n<tool_call>\n{body}\n</tool_call>"
        return output


def _mixed(seed: int, size: int, pace: float) -> Script:
    line = "The tide turns at noon, so the boat should leave the harbour well before that. "
    part = (line * size).strip()
    return Script(seed, part, part, ("tool_0", {"path": "notes.txt", "text": part}), pace)


SHORT = Script(1, "High water is at noon.")
PACED = _mixed(2, 5, 0.02)
SLOW = _mixed(3, 1, 0.1)
RUSH, LONG_RUSH = _mixed(4, 20, 0), _mixed(5, 200, 0)
HELD = Script(6, "High water is at noon.", pace=3600)
STEADY = Script(7, "The tide turns at noon. " * 60, pace=0.02)
CLOCK = Script(8, "", call=("get_current_time", {"timezone": "Asia/Tokyo"}))
SCRIPTS = {s.seed: s for s in (SHORT, PACED, SLOW, RUSH, LONG_RUSH, HELD, STEADY, CLOCK)}


def tools(count: int) -> list[Json]:
    def function(n: int) -> Json:
        properties = {
            "path": {"type": "string", "description": _PROSE[n * 90 : n * 90 + 90]},
            "text": {"type": "string", "description": _PROSE[n * 70 : n * 70 + 70]},
            "mode": {"type": "string", "enum": ["read", "write", "append"]},
            "limit": {"type": "integer", "minimum": 1},
        }
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        description = _PROSE[n * 400 : n * 400 + 400]
        return {"name": f"tool_{n}", "description": description, "parameters": parameters}

    return [{"type": "function", "function": function(n)} for n in range(count)]


def request(script: Script, messages: list[Json] | None = None, **fields: Any) -> bytes:
    """A streamed request whose last message no server has seen."""
    question = {"role": "user", "content": f"When is high water on day {next(_nonces)}?"}
    body = {"model": "m", "messages": [*(messages or []), question], "seed": script.seed}
    if script.call and "tools" not in fields:
        body["tools"] = tools(1)
    return json.dumps(body | {"stream": True} | fields).encode()


def history(characters: int, *, fresh: bool) -> list[Json]:
    """39 messages of an agent's work. `fresh` ones are new to every cache."""
    mark = f"{next(_nonces)} " if fresh else ""
    size = characters // 20

    def text(n: int) -> str:
        start = n * size % (len(_PROSE) - size)
        return f"{mark}{n} {_PROSE[start : start + size]}"

    messages: list[Json] = [{"role": "system", "content": text(0)}]
    for n in range(1, 20):
        function = {"name": "tool_0", "arguments": json.dumps({"path": f"{mark}src/{n}.py"})}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "Reading on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(n)})
    return messages


def verify(script: Script, reply: bytes, *, parsed: bool = True) -> None:
    """Raise unless the reply is what the script wrote. A bare relay's is not `parsed`."""
    if reply.startswith(b'{"id"'):
        deltas = [json.loads(reply)["choices"][0]["message"]]
    else:
        chunks = [json.loads(line[6:]) for line in reply.splitlines() if line[:7] == b"data: {"]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk.get("choices", ())]

    def joined(parts: list[Json], key: str) -> str:
        return "".join(part.get(key) or "" for part in parts).strip()

    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]
    call = (joined(calls, "name"), json.loads(joined(calls, "arguments"))) if calls else None
    found = joined(deltas, "reasoning_content"), joined(deltas, "content"), call
    right = script.thought, script.text.strip(), script.call
    if found != (right if parsed else ("", script.output.strip(), None)):
        raise AssertionError(f"a wrong answer to script {script.seed}: {reply[-500:]!r}")
