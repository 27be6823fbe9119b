"""`/v1/chat/completions`."""

from proxy.api.body import convert
from proxy.api.chat.decoder import ChatBody, decode
from proxy.api.chat.tools import Tools
from proxy.api.chat.writer import ChatWriter
from proxy.api.chunks import ChunkEncoder
from proxy.api.ids import with_ids
from proxy.api.openai import error_body
from proxy.api.operation import Exchange, Incoming, Operation
from proxy.app.gateway import Gateway


def operations(gateway: Gateway) -> list[Operation]:
    async def create(incoming: Incoming) -> Exchange:
        body = convert(incoming.body, ChatBody)
        warnings: list[str] = []
        tools = Tools(body.tools, warnings)
        request = decode(body, incoming, tools, warnings)
        field = gateway.settings.middleware.reasoning.field if body.include_reasoning else None
        encoder = ChunkEncoder(
            request,
            lambda _: with_ids(request, ChatWriter(field, tools.custom)),
            body.include_usage,
        )
        fields = {"max_tokens": "max_completion_tokens"} if body.max_completion_tokens else {}
        return Exchange([request], encoder, body.stream, warnings, fields)

    names = {
        "items": "messages",
        "constraint": "response_format",
        "template_args": "chat_template_kwargs",
        "thinking": "reasoning_effort",
        "prefill": "continue_final_message",
        "mcp": "tools",
    }
    return [Operation("POST", "/v1/chat/completions", create, error_body, names)]
