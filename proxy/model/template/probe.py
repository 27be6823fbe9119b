"""Small conversations that show what a template does. Each part is a word found nowhere else."""

import json
import re
from itertools import takewhile

from proxy.core.items import Call
from proxy.core.request import Json
from proxy.formats.probes import PROBE_ANSWER, PROBE_CALL, PROBE_THOUGHT, PROBE_TOOL, PROBE_VALUE
from proxy.model.template.jinja import Jinja
from proxy.model.template.tools import as_sent

ASK, ANSWER, RULE, RESULT, AGAIN, DONE = "Zask", PROBE_ANSWER, "Zrule", "Zresult", "Zagain", "Zdone"
THOUGHT, VALUE = PROBE_THOUGHT, PROBE_VALUE
CALL = PROBE_CALL
OTHER_VALUE = "Zother"
OTHER_CALL = Call("b2C3d4E5f", CALL.name, CALL.arguments.replace(VALUE, OTHER_VALUE))

ATOM = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]|\S")
"""What looks like one token, or else one character."""
_PIECE = re.compile(rf"{ATOM.pattern}|\s")


def say(role: str, content: object, **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def calling(*calls: Call, text: str | None = "", parsed: bool = True) -> Json:
    written = [
        tool_call(call.id, call.name, json.loads(call.arguments) if parsed else call.arguments)
        for call in calls
    ]
    return say("assistant", text, tool_calls=written)


def tool_call(id: str, name: str, arguments: Json | str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call: Call = CALL, text: str = RESULT) -> Json:
    return say("tool", text, tool_call_id=call.id)


USER = say("user", ASK)


class Probe:
    """One template, with tools on offer or without."""

    def __init__(self, jinja: Jinja, variables: Json, with_tools: bool) -> None:
        self.jinja = jinja
        self._variables = variables
        self._system: list[Json] = []
        self._blank: Json = {}
        # transformers passes None for no tools. Hermes 3 loops over them without asking.
        self.no_tools: Json = {"tools": None}
        if not self.render([USER]):
            self.no_tools = {}
        # K2 Horizon refuses an assistant's message without a thought.
        if not self.render([USER, say("assistant", ANSWER)]):
            self._blank = {"reasoning_content": ""}
        self.lists_tools = False
        offer = {"tools": [as_sent(PROBE_TOOL)]}
        # FunctionGemma lists tools only after a system message.
        for system in ([], [say("system", "")]) if with_tools else ():
            if self.shows([*system, USER], PROBE_TOOL.name, **offer):
                self.lists_tools, self._system, self._variables = True, system, variables | offer
                break

    def complete(self, messages: list[Json]) -> list[Json]:
        """Add the empty parts that the template cannot do without."""
        if self._blank:
            messages = [self._blank | m if m["role"] == "assistant" else m for m in messages]
        return messages if messages[0]["role"] == "system" else self._system + messages

    def render(self, messages: list[Json], prompt: bool = True, **variables: object) -> str:
        """Empty if the template fails."""
        try:
            variables = self.no_tools | self._variables | variables
            return self.jinja.render(self.complete(messages), variables, prompt=prompt)
        except Exception:
            return ""

    def shows(self, messages: list[Json], *words: str, **variables: object) -> bool:
        """Whether the messages render, with these words in this order."""
        text, at = self.render(messages, True, **variables), 0
        return bool(text) and all((at := text.find(word, at)) >= 0 for word in words)

    def reply(self, message: Json, *after: Json, **variables: object) -> str:
        """What follows the user's text, for an assistant's message and those after it."""
        return self.render([USER, message, *after], False, **variables).partition(ASK)[2]

    def output(self, message: Json, **variables: object) -> str:
        """An assistant's message as the model writes it, without the frame of its turn."""
        head = self.render([USER], True, **variables).partition(ASK)[2]
        tail = self.reply(say("assistant", ANSWER), **variables).partition(ANSWER)[2]
        atoms = _PIECE.findall(self.reply(message, **variables))
        atoms = past_shared(atoms, _PIECE.findall(head))
        return "".join(past_shared(atoms[::-1], _PIECE.findall(tail)[::-1])[::-1])


def past_shared(atoms: list[str], others: list[str]) -> list[str]:
    """What is left of `atoms` from where they first differ from `others`."""
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(atoms, others, strict=False))
    return atoms[len(list(shared)) :]
