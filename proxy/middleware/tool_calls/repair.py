"""Has a broken call written again, under a grammar, from where it began.

All that came before the call is kept, and has been passed on. When no attempt is left, or none can
be made, the call is passed on as it is.
"""

import re
from dataclasses import replace

import structlog

from proxy import CallEnd, Event, ProxyError, Request, Steering, TextDelta
from proxy.formats import ToolFormat
from proxy.grammar.wanted import Wanted, callees
from proxy.middleware.constraints import Constrainer
from proxy.middleware.tool_calls.hold import Holder

log = structlog.get_logger(__name__)


class Repair(Holder):
    def __init__(
        self, request: Request, attempts: int, model: Constrainer, round: Steering
    ) -> None:
        super().__init__(request, attempts)
        self._round, self._model = round, model
        round.provisional = True
        tool = model.formats.tool
        self._tool = tool if isinstance(tool, ToolFormat) else None
        openers = "|".join(map(re.escape, self._tool.openers if self._tool else ())) or "(?!)"
        self._torn = re.compile(rf"(?:{openers})\s*[{{\[<]")
        """The start of a call that the scanner could not read, and so left in the text."""
        self._backticks = 0
        self._after_call = False
        self._place: tuple[int, bool] | None = None
        """Where the call under way is being written again, and whether that is inside a run."""

    async def settle(self, held: list[Event], end: CallEnd) -> list[Event] | None:
        if self.is_broken(end) and await self._rewrite(end.source):
            return None
        self._after_call, self._place = True, None
        return held

    async def between(self, event: Event, passed: list[Event]) -> bool:
        if type(event) is TextDelta:
            torn = None if self.cut else self._find_torn(event.text)
            before = event.text[: torn.start()] if torn else event.text
            self._backticks += before.count("`")  # Between them, markup is only quoted.
            if before.strip():
                self._after_call, self._place = False, None
            if torn and self._backticks % 2 == 0 and await self._rewrite(event.text[len(before) :]):
                passed += [TextDelta(before)] if before.strip() else []
                return True
            self._backticks += event.text.count("`", len(before))
        return await super().between(event, passed)

    def _find_torn(self, text: str) -> re.Match[str] | None:
        """Markup is only text in a constrained answer, and in a thought that stays in the text."""
        torn, reasoning = self._torn.search(text), self._model.formats.reasoning
        if torn is None or self.request.constraint:
            return None
        if reasoning is None:
            return torn
        output, prompt = self._round.output(), self.request.prompt
        start = self._start(output, text)
        said = (prompt.opening if prompt else "") + output[: max(start, 0)]
        matches = self._torn.finditer(text)
        return next(
            (x for x in matches if reasoning.state(said + text[: x.start()]) != "open"), None
        )

    def _start(self, output: str, source: str) -> int:
        """Where the event at hand stands in the output. The same text may come again after it."""
        return output.rfind(source, 0, len(output) - self.ahead())

    async def _rewrite(self, source: str) -> bool:
        """Have the call that was written as `source` written again, if that can be done."""
        request, choice = self.request, self.request.tool_choice
        allowed, surplus = callees(request, "parameter"), self.calls and not choice.parallel
        if surplus or not (
            self.attempts and allowed and (place := self._place or self._find(source))
        ):
            return False
        self.attempts -= 1
        keep, in_run = place
        free = choice.mode != "required" and request.constraint is None
        wanted = Wanted(allowed, (), True, choice.parallel, None, "closed", False, in_run, free)
        try:
            grammar = await self._model.grammar_for(wanted)
            assert grammar
            await self._round.go_on(
                "repair",
                keep=keep,
                grammar=replace(grammar, rest=_checked_here),
                within=self._tool.opening if self._tool and in_run else "",
                calls=self.calls,
            )
        except ProxyError as error:
            log.warning("call not repaired", model=request.model, cause=error.code)
            self.attempts = 0
            return False
        self._place = place
        return True

    def _find(self, source: str) -> tuple[int, bool] | None:
        """A call's source starts with what parts it from the text or the call before."""
        if not source.strip() or (start := self._start(self._round.output(), source)) < 0:
            return None
        tool = self._tool if self._after_call else None
        call = source.lstrip().removeprefix(tool.separator.strip() if tool else "").lstrip()
        opening = tool.opening.strip() if tool and self._model.native else ""
        return start + len(source) - len(call), not call.startswith(opening)


async def _checked_here(output: str) -> None:
    """If its worker dies, the call goes on without a grammar. It is still held and checked."""
