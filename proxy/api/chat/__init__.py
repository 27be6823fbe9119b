"""`/v1/chat/completions`."""

from proxy.api.body import convert
from proxy.api.chat.activity import ActivityWriter
from proxy.api.chat.decoder import ChatBody, decode
from proxy.api.chat.tools import Tools
from proxy.api.chat.writer import ChatWriter
from proxy.api.chunks import ChunkEncoder, Writer
from proxy.api.ids import with_ids
from proxy.api.openai import error_body
from proxy.api.operation import Exchange, Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.core.aside import aside


def operations(gateway: Gateway) -> list[Operation]:
    def create(incoming: Incoming) -> Exchange:
        body = convert(incoming.body, ChatBody)
        warnings: list[str] = []
        tools = Tools(body.tools, warnings)
        request = decode(body, incoming, tools, warnings)
        field = gateway.settings.middleware.reasoning.field if body.include_reasoning else None
        form = body.mcp_activity or gateway.settings.middleware.mcp.activity
        if form == "card" and request.constraint:  # The content must keep its shape.
            form = "status"

        custom, streamed = tools.custom, body.stream  # The writer must not keep the whole body.

        def writer(_: int) -> Writer:
            own = ChatWriter(field, custom)
            shown = own if form == "none" else ActivityWriter(own, form, streamed)
            return with_ids(request, shown)

        encoder = ChunkEncoder(
            request, writer, body.include_usage, notices=form != "none", uniform=not custom
        )
        fields = {"max_tokens": "max_completion_tokens"} if body.max_completion_tokens else {}
        return Exchange([request], encoder, streamed, warnings, fields, copies=int(not streamed))

    names = {
        "items": "messages",
        "constraint": "response_format",
        "template_args": "chat_template_kwargs",
        "thinking": "reasoning_effort",
        "prefill": "continue_final_message",
        "mcp": "tools",
    }
    return [
        Operation("POST", "/v1/chat/completions", lambda x: aside(create, x), error_body, names)
    ]
