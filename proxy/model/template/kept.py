"""Old thoughts: whether a template drops them, and putting back those that it does.

Few templates have a switch for that, and each has another name for it. So a thought that the
template leaves out goes in as a mark at the start of its turn's text, and takes the mark's place
after rendering.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from proxy.core.items import Item, Result, Text, Thought, Turn, is_assistants, turns
from proxy.core.request import Request
from proxy.formats import Formats, ReasoningFormat, Wrapper
from proxy.model.escape import Escaper, new_mark
from proxy.model.literals import any_of
from proxy.model.template.probe import ANSWER, ASK, CALL, RESULT, THOUGHT
from proxy.model.template.template import Template

_MARK = new_mark()
_NEAR = 200
"""How many characters before a mark an empty thought may begin."""


def drops_thoughts(template: Template, request: Request, end: int) -> bool:
    """Whether the inputs from `end` on make the template drop the thoughts that came before."""
    items: list[Item] = [Text("user", ASK), Thought(f"{_MARK}1"), CALL, Result(CALL.id, RESULT)]
    if not isinstance(request.items[end], Result):
        items += Thought(f"{_MARK}2"), Text("assistant", ANSWER)
    roles = {x.role: None for x in request.items[end:] if isinstance(x, Text)}
    items += (Text(role, ASK) for role in roles if role != "assistant")
    text, _ = template.render(replace(request, items=tuple(items), prefill=False))
    return any(isinstance(item, Thought) and item.text not in text for item in items)


def with_thoughts(
    template: Template, request: Request, formats: Formats, escaper: Escaper
) -> tuple[str, str]:
    """As `Template.render`, but every thought is in the prompt. If only an aside asks for that,
    it is those that would be there without it."""
    begun = len([*takewhile(is_assistants, reversed(request.items))]) if request.prefill else 0
    history = [*turns(request.items[: len(request.items) - begun])]
    thinking = {n: x for n, x in enumerate(history) if isinstance(x, Turn) and x.thought.strip()}
    if not (thinking and (reasoning := formats.reasoning)):
        return template.render(request)

    def render(changed: dict[int, Turn], end: int | None = None) -> tuple[str, str]:
        items = [item for n, entry in enumerate(history) for item in _items(changed.get(n, entry))]
        items += request.items[len(request.items) - begun :]
        return template.render(replace(request, items=tuple(items[:end])))

    def shown(end: int | None = None) -> set[int]:
        marked = {n: replace(x, thought=f"{_MARK}{n:09}") for n, x in thinking.items()}
        return {int(part[:9]) for part in render(marked, end)[0].split(_MARK)[1:]}

    wanted = shown(-1) if request.round.aside and not request.thinking.keep else set(thinking)
    dropped = {n: thinking[n] for n in wanted - shown()}
    text, opening = render(
        {n: Turn("", f"{_MARK}{n:09}{x.text}", x.calls) for n, x in dropped.items()}
    )

    wrapper = formats.wrapper or Wrapper("", "")
    opener, closer = _spacing(template, request, reasoning)
    empty = rf"(?:(?:{any_of(reasoning.openers)})\s*)?(?:{any_of(reasoning.closers)})\s*"
    lead = re.compile(rf"(?:{empty})?({re.escape(wrapper.open)})?\Z")
    first, *parts = text.split(_MARK)
    done = [first]
    for part in parts:
        turn, rest = dropped[int(part[:9])], part[9:]
        found = lead.search(done[-1], max(len(done[-1]) - _NEAR, 0))
        assert found
        done[-1] = done[-1][: found.start()] + opener + escaper.text(turn.thought.strip()) + closer
        if turn.text:
            done.append(wrapper.between + (found[1] or "") + rest)
        else:  # The mark was all of the text, so what was written around it goes too.
            done.append(rest.removeprefix(wrapper.close if found[1] else "").lstrip())
    return "".join(done), opening


def _items(entry: Text | Result | Turn) -> Iterator[Item]:
    if not isinstance(entry, Turn):
        yield entry
        return
    if entry.thought:
        yield Thought(entry.thought)
    if entry.text or not entry.calls:
        yield Text("assistant", entry.text)
    yield from entry.calls


def _spacing(template: Template, request: Request, reasoning: ReasoningFormat) -> tuple[str, str]:
    """The two markers, with the whitespace that the template gives a thought that it keeps."""
    items = Text("user", ASK), Thought(THOUGHT), Text("assistant", ANSWER)
    text, _ = template.render(replace(request, items=items, prefill=False))
    opener, closer = re.escape(reasoning.openers[0]), re.escape(reasoning.closers[0])
    found = re.search(rf"({opener}\s*){THOUGHT}(\s*{closer}\s*)", text)
    return (found[1], found[2]) if found else (reasoning.open, reasoning.close)
