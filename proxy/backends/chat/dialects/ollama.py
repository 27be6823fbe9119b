"""Ollama, through its own API.

Its OpenAI routes make a long conversation fit by dropping the oldest messages, and nothing in the
reply shows it. Only its own routes can be told to refuse instead.
"""

from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from proxy.backends.chat import wire
from proxy.backends.chat.dialects.dialect import SWITCHES, Dialect
from proxy.core.errors import ContextOverflow, InvalidRequest, WorkerFailed
from proxy.core.request import Json
from proxy.telemetry.tracing import trace_headers
from proxy.workers.transport.http import Events, HttpTransport, Lines

CANNOT_THINK = "does not support thinking"
_NO_THOUGHT = {"think": False}
_SAME = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty")
_OPTIONS = {name: name for name in (*_SAME, "seed", "stop")} | {
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}


async def _send(transport: HttpTransport, body: Json, warnings: list[str]) -> Events:
    arguments = body.get("chat_template_kwargs", {})
    warnings += [
        f"Ollama ignores the template argument {x}" for x in arguments if x not in SWITCHES
    ]
    # A model that can think does so unless it is told not to.
    if any(arguments.get(switch) is False for switch in SWITCHES):
        body = body | {"reasoning_effort": "none"}
    body = _native(body)
    if "format" in body and "messages" in body and body.get("think") is not False:
        return await _with_thought(transport, body) or await _post(transport, body | _NO_THOUGHT)
    return await _post(transport, body)


async def _with_thought(transport: HttpTransport, body: Json) -> Events | None:
    """None unless the reply begins with a thought. For a model that can think, Ollama applies a
    schema where the thought ends, and so never if the model skips it."""
    try:
        events = await _post(transport, {"think": True} | body)
    except InvalidRequest as error:
        if "think" in body or CANNOT_THINK not in error.message:
            raise
        return None
    with ExitStack() as unwanted:
        unwanted.callback(events.cancel)
        with suppress(ValueError):  # The decoder says what is wrong with such a line.
            while (data := await events.peek()) and not (line := _decode(data)).error:
                if line.message.thinking:
                    break
                if line.message.content or line.message.tool_calls or line.done:
                    return None
                await events.read()
        unwanted.pop_all()
    return events


async def _post(transport: HttpTransport, body: Json) -> Events:
    path = "/api/chat" if "messages" in body else "/api/generate"
    try:
        return await transport.stream(path, body, trace_headers(), Lines)
    except ContextOverflow as error:
        error.message += ". Ollama's operator can raise it with OLLAMA_CONTEXT_LENGTH or num_ctx."
        raise
    except WorkerFailed as error:
        if "invalid JSON schema" in error.message:  # It calls this a fault of its own.
            raise InvalidRequest("Ollama cannot compile the schema.", param="constraint") from None
        raise


def _native(given: Json) -> Json:
    """Fields that Ollama does not know stay, since it passes over them."""
    body = dict(given)
    if not isinstance(options := body.get("options") or {}, dict):
        raise InvalidRequest("options must be an object.", param="options")
    ours = {theirs: body.pop(name) for name, theirs in _OPTIONS.items() if name in body}
    # With `shift`, a reply that fills the context would push the prompt out.
    body |= {"options": options | ours, "truncate": False, "shift": False}
    if shape := body.pop("response_format", None):
        body["format"] = shape["json_schema"]["schema"] if "json_schema" in shape else "json"
    if effort := body.pop("reasoning_effort", None):
        body["think"] = effort != "none" and effort
    if "messages" in body:
        names: dict[str, str] = {}
        return body | {"messages": [_message(message, names) for message in body["messages"]]}
    if not isinstance(body["prompt"], str):
        raise InvalidRequest("Ollama takes a prompt as text, not as token ids.", param="raw")
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return body | {"raw": True}


def _message(given: Json, names: dict[str, str]) -> Json:
    """`names` gathers the tool of each call so far, since a result must name it."""
    message = {"role": given["role"], "content": given["content"]}
    if isinstance(parts := given["content"], list):
        message["content"] = "\n".join(part["text"] for part in parts if part["type"] == "text")
        message["images"] = [_attachment(part) for part in parts if part["type"] != "text"]
    if thought := given.get("reasoning_content"):
        message["thinking"] = thought
    for call in given.get("tool_calls", ()):
        function = call["function"] | {"arguments": msgspec.Raw(call["function"]["arguments"])}
        message.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
        names[call["id"]] = function["name"]
    if call_id := given.get("tool_call_id"):
        message |= {"tool_call_id": call_id, "tool_name": names.get(call_id, "")}
    return message


def _attachment(part: Json) -> str:
    match part:
        case {"input_audio": {"data": str(data)}}:
            return data
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
            return url.partition(",")[2]
    raise InvalidRequest(
        "Ollama takes only images as data: URLs, and audio as base64.", param="items"
    )


class _Message(msgspec.Struct):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[wire.CallPart] | None = None


class _Line(msgspec.Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    response: str | None = None
    logprobs: list[wire.Token] | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_decode = msgspec.json.Decoder(_Line).decode


def _read(data: bytes) -> wire.Update:
    line = _decode(data)
    said = line.message
    choice = wire.UpdateChoice(
        wire.Delta(
            said.content or line.response, reasoning=said.thinking, tool_calls=said.tool_calls
        ),
        logprobs=wire.Odds(line.logprobs) if line.logprobs else None,
        finish_reason=(line.done_reason or "abort") if line.done else None,
    )
    usage = wire.Counts(line.prompt_eval_count, line.eval_count) if line.done else None
    return wire.Update([choice], usage, line.error)


OLLAMA = Dialect(
    "Ollama",
    forces_calls=False,
    any_name=True,
    ignored=("min_tokens", "stop_token_ids", "logit_bias", "ignore_eos"),
    send=_send,
    read=_read,
)
