"""`/tokenize` and `/detokenize`, from the proxy's own tokenizer.

vLLM, SGLang and llama.cpp share these paths and name their fields apart, so all three are served.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from msgspec import Raw, Struct

from proxy.api.body import check, convert, invalid, unused
from proxy.api.chat.decoder import ChatBody, decode
from proxy.api.chat.tools import Tools
from proxy.api.operation import Answer, Incoming, encode
from proxy.app.attachments import Attachments
from proxy.app.served import ServedModel
from proxy.backends.tokens.backend import TokenBackend
from proxy.config.routes import DETOKENIZE, TOKENIZE
from proxy.config.server import Limits
from proxy.core.aside import aside
from proxy.core.request import Caller, Json, Request
from proxy.model.tokenizer import Tokenizer

FIELDS = {"items": "messages", "raw": "prompt", "template_args": "chat_template_kwargs"}


class _Text(Struct):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    # llama.cpp's names. It adds no first token unless asked.
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False


class _Ids(Struct):
    tokens: list[int]
    model: str = ""
    skip_special_tokens: bool = False


async def _tokenize(served: ServedModel, incoming: Incoming, limits: Limits) -> Answer:
    backend = served.backend
    assert served.model and isinstance(backend, TokenBackend)
    body, extra = convert(incoming.body, _Text), await aside(unused, incoming.body, _Text)
    if sum(field in incoming.body for field in ("prompt", "content", "messages")) != 1:
        raise invalid("prompt", "Give one of prompt, content and messages.")
    warnings: list[str] = []
    if (text := body.content if body.prompt is None else body.prompt) is not None:
        usual = body.prompt is not None or body.add_special
        framed = usual if body.add_special_tokens is None else body.add_special_tokens
        ids = await backend.stage.tokenize(text, framed)
    else:
        if body.add_special_tokens:
            raise invalid("add_special_tokens", "With messages, the chat template decides that.")
        request = await aside(
            _chat, replace(incoming, body=extra | {"model": body.model}), warnings
        )
        check([request], limits)
        attached = await aside(Attachments(backend).fitted, request)
        request, warnings = attached.request(), warnings + attached.warnings()
        ids, extra = list((await backend.stage.render(request)).ids), request.extra
    answer: Json = {"count": len(ids), "max_model_len": backend.facts.context_length, "tokens": ids}
    if body.return_token_strs or body.with_pieces:
        answer |= await asyncio.to_thread(_spelled, served.model.tokenizer, ids, body)
    return Answer(answer, warnings=warnings + _ignored(extra))


def _chat(incoming: Incoming, warnings: list[str]) -> Request:
    body = convert(incoming.body, ChatBody)
    request = decode(body, incoming, Tools(body.tools, warnings), warnings)
    if request.mcp.sources:
        raise invalid("tools", "MCP servers are not asked for their tools on this route.")
    # As a stranger's: a known reply would come back with thoughts that the client was not shown.
    return replace(request, caller=Caller(incoming.id))


def _spelled(tokenizer: Tokenizer, ids: Sequence[int], body: _Text) -> Json:
    """Each distinct token is written as JSON once, since a long text has a million."""
    texts, entries = {}, {}
    for id in set(ids):
        piece = tokenizer.token_bytes(id)
        texts[id] = text = piece.decode(errors="replace")
        entries[id] = Raw(encode({"id": id, "piece": text if text.encode() == piece else [*piece]}))
    spelled: Json = {"token_strs": [texts[id] for id in ids]} if body.return_token_strs else {}
    if body.with_pieces:
        spelled["tokens"] = [entries[id] for id in ids]
    return spelled


async def _detokenize(served: ServedModel, incoming: Incoming, _: Limits) -> Answer:
    assert served.model
    body, tokenizer = convert(incoming.body, _Ids), served.model.tokenizer
    ids = body.tokens
    if ids and not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
        raise invalid("tokens", f"Token ids must be from 0 to {tokenizer.vocab_size - 1}.")
    hidden = tokenizer.special_ids if body.skip_special_tokens else {}
    text = await asyncio.to_thread(tokenizer.decode, (id for id in ids if id not in hidden))
    answer = dict.fromkeys(("prompt", "text", "content"), text)
    return Answer(answer, warnings=_ignored(await aside(unused, incoming.body, _Ids)))


def _ignored(extra: Json) -> list[str]:
    return [f"unknown fields were ignored: {', '.join(extra)}"] if extra else []


ROUTES = {TOKENIZE: _tokenize, DETOKENIZE: _detokenize}
