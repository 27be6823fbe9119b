"""Continues a round after its tool results, keeping every token that the worker has seen.

Rendering the longer conversation would not do: templates drop earlier thoughts, rewrite calls and
move the tools, and a model may spell a text in other tokens than the tokenizer does. So only what
the template writes after the round's last call is taken, and appended.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from proxy.core.items import Call, Result, Text
from proxy.core.request import Generation, Prompt, Request
from proxy.model.escape import new_mark, unescape
from proxy.model.model import Model
from proxy.model.template.calls import write_calls
from proxy.model.template.probe import ATOM
from proxy.prompt.ids import TokenIds

_MARK = new_mark()
_ARGUMENTS = f'{{"mark": {_MARK}}}'
_SLACK = 100
"""How many characters a template may add to the end of a call."""


def resume(
    model: Model, request: Request, previous: Generation, encode: Callable[[str], TokenIds]
) -> Prompt | None:
    """None if the earlier prompt cannot be extended."""
    earlier = previous.request
    if earlier.prompt is None or any(tool not in earlier.tools for tool in request.tools):
        return None
    found = _after_calls(model, request, earlier)
    if found is None:
        return None
    closer, rest, opening = found
    output, rest = _meet(model, previous.ids, closer, rest)
    ids = TokenIds.join([TokenIds.of(earlier.prompt.ids), TokenIds.of(output), encode(rest)])
    text = earlier.prompt.text + model.tokenizer.decode(output) + unescape(rest)
    return Prompt(ids, text, unescape(opening))


def _after_calls(model: Model, request: Request, earlier: Request) -> tuple[str, str, str] | None:
    """The end of the last call's markup, what follows it, and the generation prompt."""
    new = request.items[len(earlier.items) :]
    calls = [item for item in new if isinstance(item, Call)]
    inputs = [
        item
        for item in new
        if isinstance(item, Result) or (isinstance(item, Text) and item.role != "assistant")
    ]
    template = model.template.choose(earlier.tools)
    quirks = template.quirks
    if not calls or not inputs or any(isinstance(i, Text) and i.role != "user" for i in inputs):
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
