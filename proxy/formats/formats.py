"""The two formats of one model, and all that the other layers ask of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import countOf

from proxy.core.items import Call, Turn
from proxy.core.request import Prompt, Request, Tool
from proxy.formats.definition import ReasoningFormat, State, ToolFormat, Wrapper
from proxy.formats.families import JSON
from proxy.formats.ids import history_id
from proxy.formats.opaque import OpaqueFormat, OpaqueScanner
from proxy.formats.pattern import literals
from proxy.formats.scanner import Plan, Scanner
from proxy.formats.syntax.values import Judge

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_MARKUP = re.compile(r"[<\[◁].*[\w|]")


@dataclass(frozen=True)
class Formats:
    tool: ToolFormat | OpaqueFormat | None = None
    reasoning: ReasoningFormat | None = None
    judge: Judge | None = None
    """Chooses among the readings of a call. Without one, the likeliest is taken."""
    _plans: dict[object, Plan] = field(default_factory=dict, init=False, compare=False, repr=False)

    def scanner(
        self,
        opening: str,
        tools: Sequence[Tool],
        calls_before: int = 0,
        tool_format: str | None = None,
        start: State | None = None,
    ) -> Scanner:
        """A scanner for one reply. `tool_format` is "json" if a grammar forces bare JSON calls."""
        tool = JSON if tool_format == JSON.name else self.tool
        if not (plan := self._plans.get(key := (tool is JSON, bool(tools)))):
            own = tool if isinstance(tool, ToolFormat) else None
            plan = Plan(own, self.reasoning, self.wrapper, bool(tools), self.judge)
            self._plans[key] = plan
        if isinstance(tool, OpaqueFormat) and tools:
            return OpaqueScanner(tool, plan, opening, tools, start)
        return Scanner(plan, opening, tools, calls_before, start)

    def scanner_for(self, request: Request) -> Scanner:
        """The scanner for the output that follows this request's prompt."""
        prompt, grammar = request.prompt or Prompt(()), request.grammar
        calls = countOf(map(type, request.items), Call) if request.tools else 0
        tool_format = grammar.tool_format if grammar else None
        return self.scanner(prompt.opening, request.tools, calls, tool_format, prompt.start)

    def warm(self) -> None:
        """Compile the patterns that replies need, which would else stall the first of them."""
        own = self.tool if isinstance(self.tool, ToolFormat) else None
        tools = [Tool("f", parameters={"properties": {"list": {"type": "array"}}})]
        call = Call("", "f", '{"text": "a <b>", "list": [1]}')
        calls = [form.write([call, call]) for form in (own, *own.variants)] if own else []
        for offered in (tools, []):
            plan = Plan(own, self.reasoning, self.wrapper, bool(offered))
            for turn in (Turn("Hm.", "So."), Turn("".join(calls), "".join(calls))):
                Scanner(plan, "", offered, 0).rehearse(self.write(turn))

    def state(self, opening: str) -> State:
        """Whether a reply that the prompt began with `opening` is inside a thought."""
        return self.reasoning.state(opening) if self.reasoning else "closed"

    @cached_property
    def wrapper(self) -> Wrapper | None:
        of_tool = self.tool.wrapper if isinstance(self.tool, ToolFormat) else None
        return (self.reasoning and self.reasoning.wrapper) or of_tool

    @cached_property
    def markers(self) -> frozenset[str]:
        """Every literal that the scanner looks for, and each tag within them."""
        templates = list(self.wrapper.templates) if self.wrapper else []
        given: list[str] = []
        if self.reasoning:
            given += [*self.reasoning.openers, *self.reasoning.closers]
        if isinstance(self.tool, OpaqueFormat):
            given += self.tool.markers
        elif self.tool:
            given += self.tool.openers
            for form in (self.tool, *self.tool.variants):
                templates += [*form.section, *form.block, form.head, form.tail]
                templates += form.syntax.templates
        lines = [
            x for template in templates for text in literals(template) for x in text.split("\n")
        ]
        given += [line.strip() for line in lines if _MARKUP.search(line)]
        return frozenset(given + _TAG.findall("\n".join(given)))

    @property
    def special_tokens(self) -> bool:
        """Whether the scanner needs every special token, not only those in `markers`."""
        return isinstance(self.tool, OpaqueFormat) and self.tool.special_tokens

    def write(self, turn: Turn, calls_before: int = 0) -> str:
        """A whole reply as the model would write it. Parts that have no format are left out."""
        blocks, wrapper = [], self.wrapper or Wrapper("", "")
        if turn.thought and self.reasoning:
            blocks.append(self.reasoning.open + turn.thought + self.reasoning.close)
        if turn.text:
            blocks.append(wrapper.open + turn.text + wrapper.close)
        if turn.calls and isinstance(self.tool, ToolFormat):
            blocks.append(self.tool.write(turn.calls, calls_before))
        return wrapper.between.join(blocks)

    def history_id(self, call: Call, index: int) -> str:
        """The id that a template needs for the conversation's call number `index`, from 0."""
        rule = self.tool.ids if isinstance(self.tool, ToolFormat) else "openai"
        return history_id(rule, call.name, index, call.id)
