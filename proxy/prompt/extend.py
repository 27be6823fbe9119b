"""What a template writes after a reply, to append to the exact tokens of that reply.

Rendering the longer conversation would not do: templates drop earlier thoughts, rewrite calls and
move the tools, and a model may spell a text in other tokens than the tokenizer does. So the
conversation is rendered with a mark at the reply's end, and only what follows the mark is taken.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from proxy.core.items import Call, Item, Result, Text, Thought, Turn
from proxy.core.request import Request, Tool, amended
from proxy.model.escape import new_mark
from proxy.model.model import Model
from proxy.model.template.kept import with_thoughts
from proxy.model.template.probe import ATOM
from proxy.model.template.template import Template
from proxy.model.template.tools import write_calls
from proxy.prompt.frame import head
from proxy.prompt.replies import as_turn

_MARK, _HEAD = new_mark(), new_mark()
_ARGUMENTS = f'{{"mark": {_MARK}}}'
_TOOLS = (Tool(f"f{_HEAD}", "F", {"type": "object", "properties": {}}),)
"""It stands in for the tools, which are in the earlier prompt already."""
_SLACK = 100
"""How many characters a template may add to the end of a call."""


@dataclass(frozen=True, slots=True)
class Extension:
    output: Sequence[int]
    """The reply's tokens."""
    rest: str
    opening: str


def extension(
    model: Model, request: Request, span: tuple[int, int], output: Sequence[int], tools: bool
) -> Extension | None:
    """What follows the reply at `span` of the items. `tools` says that its prompt had some. None if
    the template cannot be extended there."""
    offered = _TOOLS if tools else ()
    template, items = model.template.choose(offered), request.items
    reply = as_turn(items[span[0] : span[1]])
    marked, new = _marked(model, template, reply), items[span[1] :]
    if not marked or _goes_earlier(template, items, span[0]):
        return None
    system = [Text(item.role, _HEAD) for item in head(items)]
    before = [x for x in items[len(system) : span[0]] if not isinstance(x, Thought)]
    request = amended(request, items=(*system, *before, *marked, *new), tools=offered)
    keeps = request.thinking.keep or request.round.aside
    if keeps and any(isinstance(item, Thought) for item in new):
        text, opening = with_thoughts(template, request, model.formats, model.escaper)
    else:
        text, opening = template.render(request)
    _, found, rest = text.partition(_MARK)
    # Mistral's templates move the tools, or the system message, to the user's last message.
    if not found or _HEAD in rest:
        return None
    if not isinstance(last := marked[-1], Call):
        return Extension(*_after_text(model, output, rest), opening)
    if (after := _after_call(model, last, rest)) is None:
        return None
    return Extension(*_meet(model, output, *after), opening)


def _goes_earlier(template: Template, items: Sequence[Item], start: int) -> bool:
    """Whether an item from `start` on is written before that place, and so would be lost."""
    hoists, calls = template.quirks.hoists_system and template.quirks.late_system, set()
    strays = set()
    for item in items[start:]:
        if isinstance(item, Call):
            calls.add(item.id)
        elif isinstance(item, Result) and item.call_id not in calls:
            strays.add(item.call_id)
        elif hoists and isinstance(item, Text) and item.role in ("system", "developer"):
            return True
    # A result is written after its call, however late it comes.
    return bool(strays) and any(isinstance(x, Call) and x.id in strays for x in items[:start])


def _marked(model: Model, template: Template, reply: Turn) -> list[Item]:
    if not reply.calls:
        return [Text("assistant", _MARK)]
    quirks, (*others, last) = template.quirks, reply.calls
    if quirks.calls and (model.formats.tool is None or (others and not quirks.parallel)):
        return []
    return [*others, replace(last, arguments=_ARGUMENTS)]


def _after_text(model: Model, output: Sequence[int], rest: str) -> tuple[Sequence[int], str]:
    """The model has written the end of its answer's wrapper, and perhaps of its turn. A turn that
    it ended with another token than the template's gets the template's."""
    tokenizer, wrapper = model.tokenizer, model.formats.wrapper
    closers = tuple(x.strip() for x in (wrapper.close, *wrapper.others)) if wrapper else ()
    last = tokenizer.special_ids.get(output[-1], "") if output else ""
    if output and output[-1] in model.eos_ids:
        last = tokenizer.decode(output[-1:])
    written = tokenizer.decode(output[-_SLACK:]).removesuffix(last).rstrip()
    closer = next(filter(rest.lstrip().startswith, closers), None)
    if closer and written.endswith(closers):
        rest = rest.lstrip().removeprefix(closer)
    if last and rest.lstrip().startswith(last):
        return output, rest.lstrip().removeprefix(last)
    # With its stop token withheld, a reply may end in markup that the client got as text.
    ended = last and (output[-1] in model.eos_ids or last not in model.formats.markers)
    return output[:-1] if ended else output, rest


def _after_call(model: Model, call: Call, text: str) -> tuple[str, str] | None:
    """The end of the call's markup and what follows it, given all that follows its mark."""
    # Templates and writers differ in spacing and in ids, but close a call with the same markup.
    ending = write_calls([call], model.formats).partition(_MARK)[2]
    closer = "".join(ATOM.findall(ending)[-1:])
    parts = text.split(closer, ending.count(closer)) if closer else []
    skipped = closer.join(parts[:-1])
    if len(parts) <= ending.count(closer) or len(skipped) > len(ending) + _SLACK:
        return None
    # If the template writes calls in another format, the closer found is a later message's.
    if any(token not in ending for token in model.escaper.control.findall(skipped)):
        return None
    return closer, parts[-1]


def _meet(model: Model, output: Sequence[int], closer: str, rest: str) -> tuple[Sequence[int], str]:
    """Make the turn end once, whether the worker sent its stop token or withheld it."""
    tokenizer = model.tokenizer
    last = tokenizer.added_ids.get(output[-1]) if output else None
    if last and last != closer:
        if rest.lstrip().startswith(last):
            return output, rest.lstrip().removeprefix(last)
        if output[-1] in model.eos_ids:
            # Llama ends a call with another token than its template does.
            if model.template.eos and rest.startswith(model.template.eos):
                return output, rest.removeprefix(model.template.eos)
            output = output[:-1]
    # In Harmony and Apertus, the token that closes a call is the stop token.
    if closer in model.controls and model.controls[closer] not in output:
        withheld = closer not in tokenizer.decode(output)
        return output, closer + rest if withheld else rest
    return output, rest
