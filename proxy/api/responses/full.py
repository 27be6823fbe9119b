"""Gets Codex past a full context.

Codex only estimates its tools' results, so they can overfill the context before it has compacted.
An error would end its task. It is told the prompt's size instead, in a reply that does not end its
turn, whereupon it compacts and goes on.
"""

from collections.abc import AsyncIterator
from dataclasses import replace

from proxy.api.responses.encoder import ResponseEncoder
from proxy.app.gateway import Gateway
from proxy.core.errors import ContextOverflow
from proxy.core.events import Event, Finish, TextDelta, Usage
from proxy.core.items import Call, is_assistants
from proxy.core.request import Request, Round
from proxy.core.stream import Stream

_NOTE = "[The context is full, so the conversation has to be compacted before the work goes on.]"
_REPLY = 4096
"""A prompt that leaves fewer tokens counts as full, since a reply that is cut ends the task too."""


def in_mid_task(request: Request) -> bool:
    """Neither the note nor a compaction leaves a call last, so the note never comes twice in a row.
    Codex's own request for a summary has no tools, and needs the error to shorten itself."""
    if not (request.tools and request.edits is None and request.caller.is_codex):
        return False
    return isinstance(next(filter(is_assistants, reversed(request.items)), None), Call)


async def urge_compaction(gateway: Gateway, encoder: ResponseEncoder, request: Request) -> Stream:
    try:
        return await gateway.generate(replace(request, round=Round(reserve=_REPLY)))
    except ContextOverflow as error:
        model = gateway.facts(request.model)
        size = error.prompt_tokens or error.context_length or (model and model.context_length)
        if not size:
            raise

    async def events() -> AsyncIterator[list[Event]]:
        told = (Usage(prompt=size),)  # No worker read the prompt, so nothing is counted.
        yield [TextDelta(_NOTE), Finish("stop", Usage(), rounds=told, last_input=True)]

    encoder.leave_turn_open()
    stream = Stream(events())
    stream.warnings.append("the context is full, so the model was not asked")
    return stream
