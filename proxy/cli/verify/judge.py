"""From replies to counts. It does no I/O."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from proxy.cli.verify.cases import Case
from proxy.cli.verify.client import Completion, Failed
from proxy.core.request import Json
from proxy.formats import Formats, Registry
from proxy.schema.validation import unusable, violation

_Check: TypeAlias = tuple[str, str | None]
"""A row of the table, and what was wrong, if anything."""


@dataclass(frozen=True, slots=True)
class Miss:
    row: str
    request: str
    streamed: bool
    why: str


@dataclass(slots=True)
class Column:
    """One server's results."""

    name: str
    url: str
    model: str
    checked: Counter[str] = field(default_factory=Counter)
    misses: list[Miss] = field(default_factory=list)

    def missed(self, row: str) -> int:
        return sum(miss.row == row for miss in self.misses)


class Judge:
    def __init__(self, registry: Registry) -> None:
        formats = [*map(Formats, registry.tools), *(Formats(None, x) for x in registry.reasonings)]
        # Some markers are ordinary phrases, which prove nothing.
        tags = {x for each in formats for x in each.markers if re.search(r"[<\[◁]", x)}
        special = r"<\|\w+\|>"
        bare_call = r'\{\s*"name":\s*"[^"]{1,128}",\s*"(?:arguments|parameters)":'
        self._markup = re.compile("|".join([*map(re.escape, sorted(tags)), special, bare_call]))

    def score(
        self, column: Column, case: Case, whole: Completion | Failed, streamed: Completion | Failed
    ) -> None:
        checks = [(False, self._checks(case, whole)), (True, self._checks(case, streamed))]
        if case.greedy and isinstance(whole, Completion) and isinstance(streamed, Completion):
            checks.append((True, _compare(whole, streamed)))
        for stream, found in checks:
            for row, why in found:
                column.checked[row] += 1
                if why:
                    column.misses.append(Miss(row, case.name, stream, why[:500]))

    def _checks(self, case: Case, reply: Completion | Failed) -> Iterator[_Check]:
        if isinstance(reply, Failed):
            yield "errors", str(reply)
            return
        yield "errors", None
        # finish_reason alone misleads: vLLM says `tool_calls` of a cut call, and the proxy says
        # `length` of a call that the model broke off.
        cut = reply.finish == "length"
        if case.max_tokens and reply.tokens:
            cut = reply.tokens >= case.max_tokens
        yield "cut", "the reply ran out of tokens" if cut else None
        yield from _choices(case, reply, cut)
        yield from _calls(case, reply, cut)
        if case.answer is not None and not (reply.calls or cut):
            yield _fits("answers", case.answer, reply.content)
        # What the conversation itself spells out, a model may quote.
        said = json.dumps(case.body["messages"], ensure_ascii=False)
        leaks = (x for x in self._markup.findall(reply.content) if _escaped(x) not in said)
        leak = next(leaks, None)
        yield "markup", leak and f"the content has {reply.content[reply.content.index(leak) :]}"


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _choices(case: Case, reply: Completion, cut: bool) -> Iterator[_Check]:
    """Whether the right number of calls was made."""
    names = [name for name, _ in reply.calls.values()]
    made = f"it called {', '.join(names)}" if names else f"it made no call: {reply.content}"
    if case.due:
        yield "due", made if len(names) < case.due else None
    elif case.tools:
        yield "unknown" if case.due is None else "undue", made if names else None
    if case.choice != "auto" or not case.parallel:
        disobeyed = (
            (case.choice == "required" and not (names or cut))
            or (case.choice == "none" and names)
            or (case.named and set(names) - {case.named})
            or (not case.parallel and len(names) > 1)
        )
        if disobeyed or not cut:
            yield "choice", made if disobeyed else None


def _calls(case: Case, reply: Completion, cut: bool) -> Iterator[_Check]:
    for number, (name, arguments) in enumerate(reply.calls.values(), 1):
        row, why = _fits("calls", case.tools.get(name), arguments)
        if name not in case.tools:
            why = "no such tool was offered"
        if why and cut and number == len(reply.calls):
            row = "cut_calls"
        yield row, why and f"{why}, in {name}({arguments})"


def _fits(row: str, schema: Json | None, text: str) -> _Check:
    why = violation(schema, text)
    if not why and schema and (fault := unusable(schema)):
        return "unchecked", f"the schema {fault}"
    return row, why


def _compare(whole: Completion, streamed: Completion) -> Iterator[_Check]:
    one, other = _meaning(whole), _meaning(streamed)
    part = next((part for part in one if one[part] != other[part]), None)
    yield "equal", part and f"{part}: {other[part]!r:.200}, but unstreamed {one[part]!r:.200}"


def _meaning(reply: Completion) -> dict[str, object]:
    """A reply without its ids, the spaces around its texts, or the layout of its arguments."""
    return {
        "calls": [(name, _normal(arguments)) for name, arguments in reply.calls.values()],
        "content": reply.content.strip(),
        "reasoning": reply.reasoning.strip(),
        "finish_reason": reply.finish,
    }


def _normal(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments.strip()
