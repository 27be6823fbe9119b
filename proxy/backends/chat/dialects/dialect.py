"""What may differ between chat upstreams. Most defaults are OpenAI's API."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from proxy.backends.chat import names, wire
from proxy.core.errors import InvalidRequest
from proxy.core.request import GrammarKind, Json
from proxy.telemetry.tracing import trace_headers
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import Events, HttpTransport

SWITCHES = ("enable_thinking", "thinking")
"""What templates call the argument that turns thinking on and off."""
Send: TypeAlias = Callable[[HttpTransport, Json, list[str]], Awaitable[Events]]
"""Posts a body in OpenAI's form, and adds to the warnings what it had to give up."""


async def post(transport: HttpTransport, body: Json, _: list[str]) -> Events:
    if "messages" in body:
        return await transport.stream("/v1/chat/completions", body, trace_headers())
    try:
        return await transport.stream("/v1/completions", body, trace_headers())
    except NoSuchRoute:
        raise InvalidRequest(
            "This model's upstream does not serve /v1/completions; use /v1/chat/completions.",
            param="raw",
        ) from None


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    """As messages call it."""
    constraints: Mapping[GrammarKind, Callable[[Any], Json]] = field(default_factory=dict)
    """The fields for each kind that it enforces. Every upstream takes the two JSON kinds as
    `response_format`. Any other kind is refused, since it would be ignored in silence."""
    forces_calls: bool = True
    """False if it may answer a forced call with prose. Calls then go under a JSON schema."""
    named_choice: bool = True
    """It takes an object as `tool_choice`."""
    any_name: bool = False
    """A tool's name may be longer, and hold more kinds of character, than OpenAI allows."""
    engine_fields: bool = False
    """It takes the thinking switch in `chat_template_kwargs`, and `skip_special_tokens`."""
    shows_schema: bool = False
    """It shows its model the answer's schema, as hosted APIs do. An engine only enforces it."""
    budget: str | None = None
    """The field for the most tokens that a thought may take."""
    ignored: tuple[str, ...] = ()
    """Fields that it would drop in silence."""
    send: Send = post
    read: Callable[[bytes], wire.Update] = wire.decode

    def tool_name(self, name: str) -> str:
        return name if self.any_name else names.allowed(name)
