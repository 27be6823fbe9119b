"""A `Request` as the body that an upstream takes.

A field is sent only when the request asks for what it does, since hosted APIs refuse those that
they do not know.
"""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from proxy.core.items import Call, Result, Text, Turn, turns
from proxy.core.request import Constraint, Json, Request, Sampling, Tool
from proxy.model.template.probe import tool_call
from proxy.model.template.tools import as_sent
from proxy.workers.engines import fields


def chat_body(request: Request, model: str, is_engine: bool) -> Json:
    body = _shared(request, model) | {"messages": list(map(_message, turns(request.items)))}
    body |= _tools(request)
    if (alternatives := request.sampling.logprobs) is not None:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    if request.prefill:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    thinking, arguments = request.thinking, request.template_args
    if effort := "none" if thinking.enabled is False else thinking.effort:
        body["reasoning_effort"] = effort
    if is_engine and thinking.enabled is not None:
        # Templates differ in what they call the switch.
        arguments = dict.fromkeys(("enable_thinking", "thinking"), thinking.enabled) | arguments
    if arguments:
        body["chat_template_kwargs"] = arguments
    return body


def completion_body(request: Request, model: str) -> Json:
    body = _shared(request, model) | {"prompt": request.raw}
    if request.sampling.logprobs is not None:
        body["logprobs"] = request.sampling.logprobs
    return body


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _shared(request: Request, model: str) -> Json:
    return {
        **request.extra,
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
        **dict(_sampling(request.sampling)),
        **_constraint(request.constraint),
    }


def _sampling(sampling: Sampling) -> Iterator[tuple[str, object]]:
    for name in ("max_tokens", "min_tokens", *fields.COMMON, "seed"):
        if (value := getattr(sampling, name)) is not None:
            yield name, value
    for name in ("stop", "stop_token_ids", "logit_bias", "ignore_eos"):
        if value := getattr(sampling, name):
            yield name, value


def _constraint(constraint: Constraint | None) -> Json:
    if constraint is None:
        return {}
    kind, value = constraint.kind, constraint.value
    if kind == "json_object":
        return {"response_format": {"type": kind}}
    if kind == "json_schema":
        schema = {"name": constraint.name or "response", "schema": value}
        schema["strict"] = constraint.strict
        if constraint.description:
            schema["description"] = constraint.description
        return {"response_format": {"type": kind, "json_schema": schema}}
    if kind == "structural_tag" and not isinstance(value, str):
        value = _encode(value)
    return {"structured_outputs": {kind: value}}


def _tools(request: Request) -> Json:
    if not request.tools:
        return {}
    choice = request.tool_choice
    body: Json = {"tools": [_tool(tool) for tool in request.tools]}
    names = choice.names or ()
    if choice.mode == "required" and len(names) == 1 and not choice.parallel:
        body["tool_choice"] = {"type": "function", "function": {"name": names[0]}}
        return body
    if not request.round.narrow:  # An upstream has no other way to be held to several names.
        body["tools"] = [_tool(tool) for tool in request.tools if choice.allows(tool.name)]
    if choice.mode != "auto":
        body["tool_choice"] = choice.mode
    if not choice.parallel:
        body["parallel_tool_calls"] = False
    return body


def _tool(tool: Tool) -> Json:
    nothing = {"type": "object", "properties": {}}
    return as_sent(tool if tool.parameters else replace(tool, parameters=nothing))


def _message(entry: Text | Result | Turn) -> Json:
    if isinstance(entry, Result):
        return {"role": "tool", "tool_call_id": entry.call_id, "content": _content(entry)}
    if isinstance(entry, Text):
        # Every upstream knows the older name.
        role = "system" if entry.role == "developer" else entry.role
        name = {"name": entry.name} if entry.name else {}
        return {"role": role, "content": _content(entry), **name}
    message: Json = {"role": "assistant", "content": entry.text}
    if entry.thought:
        message["reasoning_content"] = entry.thought
    if entry.calls:
        message["tool_calls"] = [_call(call) for call in entry.calls]
    return message


def _call(call: Call) -> Json:
    arguments = call.arguments.strip() or "{}"
    # Engines parse the history's arguments, and refuse the whole conversation for one bad call.
    if not (arguments.startswith("{") and is_json(arguments)):
        arguments = _encode({"unparsed_arguments": arguments})
    return tool_call(call.id, call.name, arguments)


def _content(item: Text | Result) -> str | list[Json]:
    if not item.media:
        return item.text
    parts: list[Json] = []
    start = 0
    for media in (*item.media, None):
        end = len(item.text) if media is None else media.at
        # The newline that joined two texts goes, now that they are apart again.
        if text := item.text[start:end].removeprefix("\n" if start else ""):
            parts.append({"type": "text", "text": text})
        if media is not None:
            parts.append(media.part)
        start = end
    return parts


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
