"""A `Request` as the body that an upstream takes.

A field is sent only when the request asks for what it does, since hosted APIs refuse those that
they do not know.
"""

from collections.abc import Iterator

import msgspec

from proxy.backends.chat.dialects import SWITCHES, Dialect
from proxy.core.items import Call, Result, Text, Turn, turns
from proxy.core.request import Constraint, Json, Request, Sampling, Tool
from proxy.grammar.build import refusal
from proxy.model.template.probe import tool_call
from proxy.model.template.tools import as_sent
from proxy.workers.engines import fields


def chat_body(request: Request, model: str, dialect: Dialect) -> Json:
    messages = [_message(entry, dialect) for entry in turns(request.items)]
    body = _shared(request, model, dialect) | {"messages": messages} | _tools(request, dialect)
    if (alternatives := request.sampling.logprobs) is not None:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    if request.prefill:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    thinking, arguments = request.thinking, request.template_args
    if effort := "none" if thinking.enabled is False else thinking.effort:
        body["reasoning_effort"] = effort
    if dialect.engine_fields and thinking.enabled is not None:
        arguments = dict.fromkeys(SWITCHES, thinking.enabled) | arguments
    if dialect.budget and thinking.budget is not None:
        body[dialect.budget] = thinking.budget
    if arguments:
        body["chat_template_kwargs"] = arguments
    return body


def completion_body(request: Request, model: str, dialect: Dialect) -> Json:
    body = _shared(request, model, dialect) | {"prompt": request.raw}
    body.pop("messages", None)  # A client's stray field must not make it a chat.
    if request.sampling.logprobs is not None:
        body["logprobs"] = request.sampling.logprobs
    return body


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _shared(request: Request, model: str, dialect: Dialect) -> Json:
    return {
        **request.extra,
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
        **dict(_sampling(request.sampling)),
        **_constraint(request, dialect),
    }


def _sampling(sampling: Sampling) -> Iterator[tuple[str, object]]:
    for name in ("max_tokens", "min_tokens", *fields.COMMON, "seed"):
        if (value := getattr(sampling, name)) is not None:
            yield name, value
    for name in ("stop", "stop_token_ids", "logit_bias", "ignore_eos"):
        if value := getattr(sampling, name):
            yield name, value


def _constraint(request: Request, dialect: Dialect) -> Json:
    constraint = request.constraint
    if request.grammar:  # It holds the calls, and the answer too if one is allowed.
        schema = msgspec.Raw(request.grammar.value)
        constraint = Constraint("json_schema", schema, "tools", strict=False)
    if constraint is None:
        return {}
    kind, value = constraint.kind, constraint.value
    if kind in dialect.constraints:
        return dialect.constraints[kind](value)
    if kind == "json_object":
        return {"response_format": {"type": kind}}
    if kind != "json_schema":
        known = ", ".join(dict.fromkeys(["json_schema", "json_object", *dialect.constraints]))
        message = f"{dialect.name} cannot enforce a {kind} constraint; it takes {known}"
        raise refusal(message, constraint.param)
    shape = {"name": constraint.name or "response", "schema": value, "strict": constraint.strict}
    if constraint.description:
        shape["description"] = constraint.description
    return {"response_format": {"type": kind, "json_schema": shape}}


def _tools(request: Request, dialect: Dialect) -> Json:
    choice = request.tool_choice
    tools = tuple(tool for tool in request.tools if tool.name not in choice.barred)
    only = choice.names[0] if choice.names and len(choice.names) == 1 else None
    named = only if choice.mode == "required" and not choice.parallel else None
    by_name = bool(named) and dialect.named_choice
    # An upstream has no other way to be held to some of the tools.
    if not (by_name or request.grammar or (request.round.narrow and not named)):
        tools = tuple(tool for tool in tools if choice.allows(tool.name))
    if not tools:
        return {}
    body: Json = {"tools": [_tool(tool, dialect) for tool in tools]}
    if request.grammar:
        return body
    if named and by_name:
        function = {"name": dialect.tool_name(named)}
        return body | {"tool_choice": {"type": "function", "function": function}}
    if choice.mode != "auto":
        body["tool_choice"] = choice.mode
    if not choice.parallel:
        body["parallel_tool_calls"] = False
    return body


def _tool(tool: Tool, dialect: Dialect) -> Json:
    sent = as_sent(tool)
    parameters = tool.parameters or {"type": "object", "properties": {}}
    sent["function"] |= {"name": dialect.tool_name(tool.name), "parameters": parameters}
    return sent


def _message(entry: Text | Result | Turn, dialect: Dialect) -> Json:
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
        message["tool_calls"] = [_call(call, dialect) for call in entry.calls]
    return message


def _call(call: Call, dialect: Dialect) -> Json:
    arguments = call.arguments.strip() or "{}"
    # Engines parse the history's arguments, and refuse the whole conversation for one bad call.
    if not (arguments.startswith("{") and is_json(arguments)):
        arguments = _encode({"unparsed_arguments": arguments})
    return tool_call(call.id, dialect.tool_name(call.name), arguments)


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
