"""Continues a round after its tool results, keeping every token that the worker has seen.

Rendering the longer conversation would not do: templates drop earlier thoughts, rewrite calls and
move the tools, and a model may spell a text in other tokens than the tokenizer does. So only what
the template writes after the round's last call is taken, and appended.

That is right only while nothing else has changed. An edit to an earlier item, to the reply, to the
tools or to the template's arguments, by a plugin or by the MCP loop, means a fresh render.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from proxy.core.items import Call, Item, Result, Text, Thought, Turn, is_assistants
from proxy.core.request import Generation, Prompt, Request
from proxy.model.escape import new_mark, unescape
from proxy.model.model import Model
from proxy.model.template.probe import ATOM
from proxy.model.template.tools import write_calls
from proxy.prompt.ids import TokenIds

_MARK = new_mark()
_ARGUMENTS = f'{{"mark": {_MARK}}}'
_SLACK = 100
"""How many characters a template may add to the end of a call."""


def resume(model: Model, request: Request, encode: Callable[[str], TokenIds]) -> Prompt | None:
    """None if there is no earlier prompt that can be extended."""
    previous = request.round.previous
    if previous is None or (earlier := previous.request).prompt is None:
        return None
    if not (_same_frame(request, earlier) and (added := _added(request, previous))):
        return None
    if (found := _after_calls(model, request, earlier, *added)) is None:
        return None
    closer, rest, opening = found
    output, rest = _meet(model, previous.ids, closer, rest)
    ids = TokenIds.join([TokenIds.of(earlier.prompt.ids), TokenIds.of(output), encode(rest)])
    text = earlier.prompt.text + model.tokenizer.decode(output) + unescape(rest)
    return Prompt(ids, text, unescape(opening))


def _same_frame(request: Request, earlier: Request) -> bool:
    """A tool that may not be called in this round need not leave the prompt."""
    allows = request.tool_choice.allows
    tools = tuple(tool for tool in earlier.tools if allows(tool.name) or tool in request.tools)
    frame = request.tools, request.template_args, request.thinking, request.constraint
    return frame == (tools, earlier.template_args, earlier.thinking, earlier.constraint)


def _added(request: Request, previous: Generation) -> tuple[list[Call], Sequence[Item]] | None:
    """The calls of the earlier round and the inputs that follow them, if all else is as it was."""
    items, earlier = request.items, previous.request.items
    # The reply starts with any prefill, which has since become one item with its continuation.
    start = len(earlier) - len([*takewhile(is_assistants, reversed(earlier))])
    run = [*takewhile(is_assistants, items[start:])]
    inputs = items[start + len(run) :]
    given = (isinstance(x, Result) or (isinstance(x, Text) and x.role == "user") for x in inputs)
    if items[:start] != earlier[:start] or not all(given):
        return None
    begun, reply = _as_turn(earlier[start:]), previous.reply
    if reply and _as_turn(run) != Turn(
        begun.thought + reply.thought, begun.text + reply.text, begun.calls + reply.calls
    ):
        return None
    return [*_as_turn(run).calls[len(begun.calls) :]], inputs


def _as_turn(items: Sequence[Item]) -> Turn:
    return Turn(
        "".join(item.text for item in items if isinstance(item, Thought)),
        "".join(item.text for item in items if isinstance(item, Text)),
        tuple(item for item in items if isinstance(item, Call)),
    )


def _after_calls(
    model: Model, request: Request, earlier: Request, calls: list[Call], inputs: Sequence[Item]
) -> tuple[str, str, str] | None:
    """The end of the last call's markup, what follows it, and the generation prompt."""
    template = model.template.choose(earlier.tools)
    quirks = template.quirks
    if not calls or not inputs:
        return None
    if quirks.calls and (model.formats.tool is None or (len(calls) > 1 and not quirks.parallel)):
        return None

    calls[-1] = replace(calls[-1], arguments=_ARGUMENTS)
    items = (*earlier.items, *calls, *inputs)
    text, opening = template.render(
        replace(request, items=items, tools=earlier.tools, prefill=False)
    )
    # Templates and writers differ in spacing and in ids, but close a call with the same markup.
    ending = write_calls(calls[-1:], model.formats).partition(_MARK)[2]
    closer = "".join(ATOM.findall(ending)[-1:])
    parts = text.partition(_MARK)[2].split(closer, ending.count(closer)) if closer else []
    skipped = closer.join(parts[:-1])
    if len(parts) <= ending.count(closer) or len(skipped) > len(ending) + _SLACK:
        return None
    # If the template writes calls in another format, the closer found is a later message's.
    if any(token not in ending for token in model.escaper.control.findall(skipped)):
        return None
    return closer, parts[-1], opening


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
