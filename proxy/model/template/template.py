"""One chat template, made to render any conversation.

All text that this module returns is escaped, and is for the encoder.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import msgspec

from proxy.core.errors import InvalidRequest
from proxy.core.items import Item, Result, Text, Thought, Turn, turns
from proxy.core.request import Json, Request, Thinking, Tool
from proxy.formats import Formats
from proxy.model.escape import Escaper, new_mark, unescape
from proxy.model.literals import any_of
from proxy.model.template.images import Placeholder
from proxy.model.template.jinja import Lasting, Refusal
from proxy.model.template.listing import Listing
from proxy.model.template.messages import Conversation
from proxy.model.template.probe import ASK, ATOM, CALL, RESULT, THOUGHT, USER, Probe, say
from proxy.model.template.quirks import learn
from proxy.model.template.thinking import Switches, settle
from proxy.model.template.tools import SHAPES, as_sent, describe
from proxy.store.cache import Cache

_PREFILL_END = new_mark() + " "
"""The space shows whether the template trims."""
_TOOL_CACHE_BYTES = 4 << 20
_OBJECT_BYTES = 10
"""About how many times larger JSON is as Python objects, with their text."""
_ROUND = (Text("user", ASK), CALL, Result(CALL.id, RESULT))


class Template:
    def __init__(
        self,
        probe: Probe,
        formats: Formats,
        escaper: Escaper,
        configured: Json,
        image: Placeholder | None = None,
    ) -> None:
        learned = cache(partial(Placeholder.learned, probe, escaper))
        self.placeholder: Callable[[], Placeholder | None] = lambda: image or learned()
        """What stands for an image. It is learned when one first comes."""
        self._jinja = probe.jinja
        self._complete = probe.complete
        self._formats = formats
        self._escaper = escaper
        self.lists_tools = probe.lists_tools
        self.dated = "strftime_now" in probe.jinja.source
        self.listing = Listing(probe)
        self.switches = Switches(probe)
        self.quirks = learn(probe, formats, self.switches.on)
        self._thinking = settle(Thinking(), configured)
        self._variables = probe.no_tools | self.switches.variables(self._thinking) | configured
        self._tools = Cache[list[Json]]("tools", _TOOL_CACHE_BYTES)
        self._own = re.compile(any_of(()))
        self._openings = dict(self._learn_openings(probe, items) for items in (_ROUND[:1], _ROUND))
        """By the last message's role, the generation prompts that thinking chooses among."""
        self._header = "".join(ATOM.findall(self._openings["user"][0])[:1])
        self._own = self._learn_own_markers(probe)

    def render(self, request: Request) -> tuple[str, str]:
        """The prompt, and the end of it that belongs to the reply."""
        if not request.items:
            raise InvalidRequest("the conversation has no messages", param="items")
        if request.prefill and isinstance(reply := [*turns(request.items)][-1], Turn):
            return self._prefilled(request, reply)
        text, role = self._render(request)
        known = self._openings.get(role, self._openings["user"])
        for opening in known:
            if text.endswith(opening) and (opening or len(known) == 1):
                return text, opening
        return text, _added(text, self._render(request, prompt=False)[0])

    def _prefilled(self, request: Request, reply: Turn) -> tuple[str, str]:
        if reply.calls:
            raise InvalidRequest("a message with tool calls cannot be continued", param="items")
        before = request.items[:-1] if reply.text else request.items
        while before and isinstance(before[-1], Thought):
            before = before[:-1]
        if not reply.text and before and before[-1] == Text("assistant", ""):
            before = before[:-1]
        earlier = replace(request, items=before or (Text("user", ""),), prefill=False)
        text, opening = self.render(earlier)
        reasoning = self._formats.reasoning

        thought = None if reply.text or not reply.thought else self._escaper.text(reply.thought)
        if reasoning and self._formats.state(reply.text) == "open":
            begun = reply.text.lstrip().removeprefix(reasoning.open)
            thought = self._conversation().own_text(begun)
        if thought is not None:
            if reasoning is None:
                raise InvalidRequest("this model has no reasoning to continue", param="items")
            if self._formats.state(opening) == "closed":
                text, opening = self.render(replace(earlier, thinking=Thinking(enabled=True)))
            more = thought if self._formats.state(opening) == "open" else reasoning.open + thought
            return text + more, opening + more
        if not reply.text:
            return text, opening

        items = (
            *earlier.items,
            Thought(reply.thought),
            Text("assistant", reply.text + _PREFILL_END),
        )
        whole, _ = self._render(replace(request, items=items), prompt=False)
        cut, found, rest = whole.rpartition(_PREFILL_END.strip())
        if not found:
            raise InvalidRequest("the chat template drops the message to continue", param="items")
        cut = cut if rest.startswith(" ") else cut.rstrip()
        history = text[: len(text) - len(opening)]
        if cut.startswith(history):
            start = len(history)
        elif not self._header or (start := cut.rfind(self._header)) < 0:
            start = len(cut) - len(self._conversation().own_text(reply.text))
        if self._formats.state(cut[start:]) == "open" and request.thinking.enabled is not False:
            # Nemotron Nano v2 would put the start of the answer inside a thought.
            return self._prefilled(replace(request, thinking=Thinking(enabled=False)), reply)
        return cut, cut[start:]

    def _render(self, request: Request, prompt: bool = True) -> tuple[str, str]:
        """The text, and the role of its last message."""
        args = request.template_args
        if args and (reserved := self._jinja.reserved.intersection(args)):
            raise InvalidRequest(
                f"template arguments cannot set {', '.join(sorted(reserved))}",
                param="template_args",
            )
        thinking = settle(request.thinking, args)
        command = self.switches.command(self._thinking if thinking.enabled is None else thinking)

        def attempt(tools: Json, preamble: str) -> tuple[str, str]:
            variables = self._variables | tools
            if args or thinking.enabled is not None or thinking.effort:
                asked = self.switches.variables(thinking) | args
                variables |= {name: self._escaper.data(value) for name, value in asked.items()}
            conversation = self._conversation()
            messages = conversation.messages(request.items, f"{preamble}\n{command}".strip())
            text = self._jinja.render(self._complete(messages), variables, prompt=prompt)
            return conversation.restore(text), messages[-1]["role"]

        try:
            return self._with_tools(head, attempt) if (head := request.head) else attempt({}, "")
        except InvalidRequest:
            raise
        except Exception as error:  # a template is a program, and fails as programs do
            verb = "refuses" if isinstance(error, Refusal) else "cannot render"
            raise InvalidRequest(
                f"the model's chat template {verb} this conversation: {unescape(str(error))}",
                param="items",
                code="chat_template_error",
            ) from error

    def _with_tools(
        self, tools: Sequence[Tool], attempt: Callable[[Json, str], tuple[str, str]]
    ) -> tuple[str, str]:
        """Offer the tools in the richest way that the template gets through."""
        for shape in SHAPES if self.lists_tools else ():
            try:
                return attempt({"tools": self._shaped(tools, shape, listed=True)}, "")
            except InvalidRequest:
                raise
            except Exception:
                continue
        return attempt({}, describe(self._shaped(tools, as_sent, listed=False), self._formats))

    def _shaped(
        self, tools: Sequence[Tool], shape: Callable[[Tool], Json], listed: bool
    ) -> list[Json]:
        """`listed` says that the template writes them, and not the proxy."""
        key = msgspec.json.encode((shape.__name__, listed, tools))
        if (shaped := self._tools.get(key)) is None:
            tools = self.listing.complete(tools) if listed else tools
            shaped = [Lasting(self._escaper.data(shape(tool))) for tool in tools]
            self._tools.put(key, shaped, len(msgspec.json.encode(shaped)) * _OBJECT_BYTES)
        return shaped

    def _conversation(self) -> Conversation:
        return Conversation(self.quirks, self._formats, self._escaper, self._own, self.placeholder)

    def _learn_openings(self, probe: Probe, items: Sequence[Item]) -> tuple[str, list[str]]:
        found = set()
        for thinking in map(Thinking, (None, False, True)):
            messages = self._conversation().messages(items, self.switches.command(thinking))
            variables = self.switches.variables(thinking)
            text, bare = (probe.render(messages, on, **variables) for on in (True, False))
            # Some templates write their generation prompt without being asked to.
            tail = re.split(f"{ASK}|{RESULT}", text)[-1]
            eos = self._jinja.tokens.get("eos_token")
            if eos and eos in tail:
                tail = tail.rpartition(eos)[2].lstrip()
            elif not self._formats.reasoning or self._formats.state(tail) == "undecided":
                tail = ""
            found.add(_added(text, bare) or tail)
        return messages[-1]["role"], sorted(found, key=len, reverse=True)

    def _learn_own_markers(self, probe: Probe) -> re.Pattern[str]:
        """What an assistant's text may hold: the formats' markers, but none that frames a turn."""
        end = ATOM.findall(probe.render([USER], False).partition(ASK)[2])[:1]
        frame = {*end, self._header, self._jinja.tokens.get("eos_token")} - {"", None}
        markers = [m for m in self._formats.markers if frame.isdisjoint(ATOM.findall(m))]
        if reasoning := self._formats.reasoning:
            thinking = say("assistant", reasoning.open + THOUGHT + reasoning.close)
            markers = markers if probe.reply(thinking) else []
        return re.compile(f"({any_of(markers)})")


def _added(prompted: str, bare: str) -> str:
    return prompted[len(bare) :] if prompted.startswith(bare) else ""
