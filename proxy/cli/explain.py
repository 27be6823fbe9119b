"""`proxy explain`: a request through the real chain, with the worker replaced by a recorder.

MCP servers are started, since their tools are part of the prompt, but no tool is run.
"""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from proxy.api import body
from proxy.api.operation import Exchange, Incoming
from proxy.app.gateway import Gateway
from proxy.config.settings import Settings
from proxy.config.text import read_text
from proxy.core.errors import ConfigError, ProxyError
from proxy.core.events import Event, Finish, TextDelta, Usage
from proxy.core.request import Caller, Json, Request
from proxy.core.stream import Stream, replay
from proxy.core.written import Written
from proxy.formats import Formats
from proxy.model import Model
from proxy.schema.validation import violation
from proxy.server.routes import operations


async def explain(settings: Settings, path: Path, api: str | None, output: Path | None) -> None:
    gateway = Gateway(settings)
    async with gateway.closing() as stack:
        try:
            request = await _decode(gateway, path, api)
            raw = None if output is None else read_text(output)
            await gateway.plugins.start(stack)
            await _explain(gateway, request, raw)
        except ProxyError as error:
            raise ConfigError(f"the request would get {error.status}: {error.message}") from None


async def _decode(gateway: Gateway, path: Path, api: str | None) -> Request:
    limits = gateway.settings.limits
    fields = body.parse(read_text(path).encode(), limits)
    api = api or _api_of(fields)
    route = "/v1/chat/completions" if api == "chat" else f"/v1/{api}"
    operation = next(op for op in operations(gateway) if op.path == route)
    exchange = await operation.handle(Incoming("explain", Caller(), fields, {}, {}))
    assert isinstance(exchange, Exchange)
    body.check(exchange.requests, limits)
    for warning in exchange.warnings:
        _section("warning", warning)
    return replace(exchange.requests[0], purpose="explain")


def _api_of(fields: Json) -> str:
    if "messages" not in fields:
        return "completions" if "prompt" in fields and "input" not in fields else "responses"
    # Inside a string the quotes are escaped, so these are keys and types that Chat does not have.
    marks = '"input_schema":', '"type": "tool_use"', '"type": "tool_result"'
    text = json.dumps(fields)
    own = fields.keys() & {"system", "stop_sequences", "mcp_servers"}
    return "messages" if own or any(mark in text for mark in marks) else "chat"


async def _explain(gateway: Gateway, request: Request, output: str | None) -> None:
    seen: list[tuple[Request, Model]] = []

    async def route(request: Request) -> Stream:
        served = gateway.find(request.model, request.caller)
        await served.prepare()
        if (model := served.model) is None:
            raise ConfigError(
                f"model {served.settings.name!r}: explain asks no worker, so it needs tokenizer "
                'set, and a protocol other than "chat"'
            )

        async def record(request: Request) -> Stream:
            seen.append((request, model))
            return replay(_scanned(request, model, output or ""), [Finish("stop", Usage())])

        return await served.without_workers(record)(replace(request, model=served.settings.name))

    async with await gateway.plugins.loaded.routing(route)(request) as stream:
        for warning in stream.warnings:
            _section("warning", warning)
        if not seen:
            _section("prompt", "none: a plugin answered the request itself")
            return
        sent, model = seen[-1]
        assert sent.prompt
        _section("formats", describe_formats(model.formats))
        _section(f"prompt: {len(sent.prompt.ids)} tokens", sent.prompt.text)
        shown = sent.grammar.value if sent.grammar else "none"
        with suppress(ValueError):
            shown = json.dumps(json.loads(shown), indent=2, ensure_ascii=False)
        _section(f"grammar: {sent.grammar.kind}" if sent.grammar else "grammar", shown)
        if output is not None:
            await _read(stream, sent)


def _scanned(request: Request, model: Model, output: str) -> list[Event]:
    for token in model.eos_ids:  # A worker's raw output may show the token that ended it.
        end = model.tokenizer.token_bytes(token).decode(errors="replace")
        if end and output.rstrip().endswith(end):
            output = output.rstrip().removesuffix(end)
    if request.raw is not None:
        return [TextDelta(output)]
    scanner = model.formats.scanner_for(request)
    return [*scanner.feed(output), *scanner.finish(False)]


async def _read(stream: Stream, sent: Request) -> None:
    written = Written()
    try:
        lasts = [events[-1] async for events in stream.pipe(written)]
    except ProxyError as error:
        ending = "error", f"{error.status}: {error.message}"
    else:
        assert isinstance(lasts[-1], Finish)
        ending = "finish", lasts[-1].reason
    turn = written.turn()
    for title, text in ("reasoning", turn.thought), ("content", turn.text):
        if text:
            _section(title, text)
    schemas = {tool.name: tool.parameters for tool in sent.tools}
    for call in turn.calls:
        name, arguments = call.name, call.arguments
        fault = violation(schemas[name], arguments) if name in schemas else "undeclared tool"
        _section(f"call: {name}" + (f" (invalid: {fault})" if fault else ""), arguments)
    _section(*ending)


def describe_formats(formats: Formats) -> str:
    tool, reasoning = (part.name if part else "none" for part in (formats.tool, formats.reasoning))
    return f"tool_format {tool}, reasoning_format {reasoning}"


def _section(title: str, text: str) -> None:
    print(f"--- {title} ---\n{text}\n")
