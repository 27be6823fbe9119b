"""Shows the model a response schema's descriptions, which a grammar cannot convey.

The schema goes last, so that a request with it shares its prefix with a request without.
"""

from dataclasses import replace
from itertools import takewhile

from proxy.core.items import Item, Result, Text, Thought, is_assistants
from proxy.core.request import Json, Request
from proxy.formats.syntax.base import dump
from proxy.model.template.schemas import map_subschemas
from proxy.schema.document import MAX_BYTES, MAX_DEPTH, deeper_than

_LEAD = "Give your final answer as JSON that fits this schema, and follow its descriptions:"


def with_schema(request: Request, joined: bool = False) -> Request:
    """`joined` is for a template that may refuse a user's message after a result."""
    asked = request.constraint
    if not (asked and asked.kind == "json_schema" and isinstance(asked.value, dict)):
        return request
    if not request.items or deeper_than(asked.value, MAX_DEPTH):
        return request  # It is refused further on, with the reason.
    if not (asked.description or _is_described(asked.value)):
        return request
    if len(schema := dump(asked.value)) > MAX_BYTES:
        return request  # So is this.
    note = "\n".join(filter(None, (_LEAD, asked.description, schema)))
    items = request.items
    begun = len([*takewhile(is_assistants, reversed(items))]) if request.prefill else 0
    end = len(items) - begun
    return replace(request, items=(*_ending_in(items[:end], note, joined), *items[end:]))


def _ending_in(items: tuple[Item, ...], note: str, joined: bool) -> tuple[Item, ...]:
    last = items[-1] if items else None
    since_asked = takewhile(lambda item: not _is_users(item), reversed(items))
    # After a new message of the user's, templates would drop the thoughts that led to a result.
    joined = joined or any(isinstance(item, Thought) for item in since_asked)
    if isinstance(last, Text | Result) and (joined if type(last) is Result else _is_users(last)):
        return (*items[:-1], replace(last, text=f"{last.text}\n\n{note}"))
    return (*items, Text("user", note))


def _is_users(item: Item) -> bool:
    return isinstance(item, Text) and item.role == "user"


def _is_described(schema: Json) -> bool:
    below: list[bool] = []

    def visit(child: Json, _: str) -> Json:
        below.append(_is_described(child))
        return child

    map_subschemas(schema, visit)
    return bool(schema.get("description")) or any(below)
