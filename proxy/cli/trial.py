"""The requests of `proxy check`, through a model's chain. No plugin or MCP server takes part."""

import asyncio
from dataclasses import replace

from proxy.app.chain import Loaded
from proxy.app.gateway import Gateway
from proxy.app.launch import Gap, backend_gap
from proxy.app.served import ServedModel
from proxy.context import ModelFacts
from proxy.core.errors import InvalidRequest, Overloaded, ProxyError, WorkerTimeout
from proxy.core.events import TextDelta
from proxy.core.items import Text
from proxy.core.request import Caller, Constraint, Request, Sampling, Tool
from proxy.core.stream import Next
from proxy.workers.adapter import WorkerInfo

_SECONDS = 120
_MODELS = 3
_UNLIKELY = "~"
_HELLO = (Text("user", "Hello"),)
_TOOL = Tool("look", "Look around.", {"type": "object", "properties": {}})
_ADVICE = "Mend served_name or the key (connection.api_key, --worker-key), or see the worker's log."


async def trial(gateway: Gateway, served: ServedModel, name: str, info: WorkerInfo) -> Gap | None:
    """What one real token shows of the worker of this name. A mere doubt comes without advice."""
    if not served.undecided:
        return await _trial(gateway, served, name, info)
    # One of its models is enough, since trying one loads it. Not all of them can generate text.
    gap = None
    for listed in list(dict.fromkeys(served.pool.offered.values()))[:_MODELS]:
        model = gateway.find(listed, Caller())
        try:
            await model.settle()
        except ProxyError as error:
            gap = Gap(f"{listed} cannot be served. {model.error or error.message}", _ADVICE)
        else:
            await model.pool.status()
            gap = await _trial(gateway, model, name, info)
        if not (gap and gap.advice):
            break
    return gap


async def _trial(gateway: Gateway, served: ServedModel, name: str, info: WorkerInfo) -> Gap | None:
    if (backend := served.backend) is None:
        return None
    constraints, facts = gateway.plugins.loaded.builtins.get("constraints"), backend.facts
    chain = Loaded({"constraints": constraints} if constraints else {}, {}).chain(backend, backend)
    request = Request("check", served.settings.name, sampling=Sampling(max_tokens=1))
    served.pool.only = name
    try:
        if facts.chat:
            await _chat(chain, replace(request, items=_HELLO))
            return None
        request = replace(request, raw="One, two,")
        gap = backend_gap(facts.settings, info.launch) if constraints else None
        if constraints and not gap:
            return await _under_grammar(chain, request, facts)
        await _text(chain, request)
        return gap
    except Overloaded as error:
        return Gap(f"it was too busy to be tried. {error.message}", "")
    except ProxyError as error:
        return Gap(f"a request gets {error.status}. {error.message}", _ADVICE)
    finally:
        served.pool.only = None


async def rendering(served: ServedModel) -> Gap | None:
    """Why the model would refuse a chat, or one with tools, before any worker saw it."""
    if (backend := served.backend) is None or backend.facts.chat:
        return None
    chain = Loaded({}, {}).chain(backend, backend)
    for what, tools in ("a chat", ()), ("a chat with tools", (_TOOL,)):
        try:
            request = Request("check", served.settings.name, _HELLO, tools=tools, purpose="count")
            await _text(chain, request)
        except ProxyError as error:
            hint = "If the engine has a template of its own, set chat_template to the same file."
            return Gap(f"{what} gets {error.status}: {error.message.rstrip('.')}. {hint}", "")
    return None


async def _chat(chain: Next, request: Request) -> None:
    try:
        await _text(chain, request)
    except InvalidRequest as error:
        # Some reasoning models refuse so short a reply, but only once the key and the name passed.
        if not any(name in error.message for name in ("max_tokens", "max_completion_tokens")):
            raise


async def _under_grammar(chain: Next, request: Request, facts: ModelFacts) -> Gap | None:
    """Few engines say which grammars they take, or when they begin to apply one."""
    choice = Constraint("choice", [_UNLIKELY], "choice")
    try:
        text = await _text(chain, replace(request, constraint=choice))
    except Overloaded:
        raise
    except ProxyError as error:
        await _text(chain, request)
        what = f"a request under a grammar gets {error.status}. {error.message}"
        return Gap(what, "Set grammar_backend to the one that the worker runs.")
    gated = "after_reasoning" in (facts.grammar_start, facts.settings.grammar_start)
    if gated or text.strip() in _UNLIKELY:
        return None
    return Gap(
        "it did not keep to a grammar. Start it with a grammar backend, or if it runs a reasoning "
        'parser, set grammar_start = "after_reasoning".',
        "",
    )


async def _text(chain: Next, request: Request) -> str:
    try:
        async with asyncio.timeout(_SECONDS), await chain(request) as stream:
            events = [event async for batch in stream for event in batch]
    except TimeoutError:
        raise WorkerTimeout(f"The worker wrote no token in {_SECONDS} s.") from None
    return "".join(event.text for event in events if isinstance(event, TextDelta))
