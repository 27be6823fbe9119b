"""`/v1/messages`, Anthropic's API."""

from dataclasses import replace

from proxy.api.body import check, convert, invalid
from proxy.api.messages.decoder import MessagesBody, decode
from proxy.api.messages.encoder import MessageEncoder, error_body
from proxy.api.messages.threads import refuse_continuation
from proxy.api.operation import Exchange, Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.core.aside import aside
from proxy.core.request import Json


def operations(gateway: Gateway) -> list[Operation]:
    hosted = gateway.settings.hosted_tools

    def create(incoming: Incoming) -> Exchange:
        refuse_continuation(incoming.body)
        body = convert(incoming.body, MessagesBody)
        if body.max_tokens is None:
            raise invalid("max_tokens", "This field is required.")
        request, warnings, web = decode(body, incoming, hosted)
        hide_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        encoder = MessageEncoder(request, hide_thoughts, web)
        return Exchange([request], encoder, body.stream, warnings)

    async def count(incoming: Incoming) -> Json:
        refuse_continuation(incoming.body)
        body = await aside(convert, incoming.body, MessagesBody)
        request, _, _ = await aside(decode, body, incoming, hosted)
        check([request], gateway.settings.limits)
        counts: Json = {"input_tokens": await gateway.count_tokens(request)}
        if request.edits and body.context_management.edits:
            whole = await gateway.count_tokens(replace(request, edits=None))
            counts["context_management"] = {"original_input_tokens": whole}
        return counts

    return [
        Operation("POST", "/v1/messages", lambda x: aside(create, x), error_body),
        Operation("POST", "/v1/messages/count_tokens", count, error_body),
    ]
