"""`proxy check`: reach everything that the configuration names, and say how to mend what fails."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from proxy.app.gateway import Gateway
from proxy.app.plugins import Plugins
from proxy.app.served import ServedModel
from proxy.cli.explain import describe_formats
from proxy.cli.trial import rendering, trial
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError, ProxyError
from proxy.mcp import Hub
from proxy.server.guard import Guard
from proxy.server.tls import load_certificate
from proxy.store import Store

_Finding = tuple[str, str, str | None]
"""What was checked, what was found, and for a failure, what to do. A warning has `_WARN` there."""
_WARN = ""

_LOAD_SECONDS = 120


async def check(settings: Settings) -> int:
    load_certificate(settings.server)
    Guard(settings.server, settings.callers)
    gateway = Gateway(_for_trial(settings))
    print("ok    configuration")
    models = (_model(gateway, served) for served in gateway.models)
    checks = [*models, _store(gateway.store), _plugins(gateway.plugins)]
    failures = 0
    async with gateway.closing() as stack:
        if settings.middleware.mcp.enabled:
            hub = await stack.enter_async_context(aclosing(Hub(settings.mcp)))
            checks.append(_servers(hub))
        for findings in checks:
            async for subject, found, advice in findings:
                verdict = "FAIL " if advice else "warn " if advice == _WARN else "ok   "
                print(verdict, f"{subject}: {found}", flush=True)
                if advice:
                    print(f"      {advice}")
                    failures += 1
    return 1 if failures else 0


def _for_trial(settings: Settings) -> Settings:
    """The check's own grammar needs no trial compilation, which would start a process."""
    constraints = settings.middleware.constraints.model_copy(update={"compile_seconds": 0})
    middleware = settings.middleware.model_copy(update={"constraints": constraints})
    return settings.model_copy(update={"middleware": middleware})


async def _model(gateway: Gateway, served: ServedModel) -> AsyncIterator[_Finding]:
    served.pool.start()
    await served.pool.status()
    found = await _load(served)  # It comes first, since workers are judged by its vocabulary.
    for worker in await served.pool.status():
        subject = f"worker {worker.name}"
        if info := worker.info:
            context = f", context {info.context_length}" if info.context_length else ""
            serving = info.model or ", ".join(dict.fromkeys(served.pool.offered.values()))
            state = f"{info.protocol}, serving {serving}{context}"
            if doubt := await trial(gateway, served, worker.name, info):
                yield subject, f"{state}, but {doubt.what}", doubt.advice
            else:
                yield subject, state, None
        elif worker.mismatched:
            yield subject, str(worker.error), "List it under its own model, or mend tokenizer."
        else:
            advice = "Start it, or mend its URL (grpc:// or http://) or the setting that is named."
            yield subject, str(worker.error), advice
    if found:
        yield found
    if gap := served.template_gap or await rendering(served):
        yield f"model {served.settings.name}", gap.what, gap.advice


async def _load(served: ServedModel) -> _Finding | None:
    subject = f"model {served.settings.name}"
    try:
        async with asyncio.timeout(_LOAD_SECONDS):
            await served.prepare()
            if served.pool.ready:
                await served.connect()
    except TimeoutError:
        return subject, "its tokenizer did not arrive", "Set tokenizer to a local folder."
    except ConfigError as error:
        return subject, str(error), "Mend its [[models]] table."
    if not served.formats:
        return (subject, "the upstream renders and parses", None) if served.ready else None
    found = describe_formats(served.formats)
    if model := served.model:
        found += f"\n        tool_format: {model.tool_reason}"
        found += f"\n        reasoning_format: {model.reasoning_reason}"
    return subject, found, None


async def _store(store: Store) -> AsyncIterator[_Finding]:
    try:
        if await store.is_older():  # A write would shut out the release that may be running on it.
            yield "store", "has an earlier format, and will be migrated when first used", None
            return
        await store.put("check", "response", "check", b"")
        await store.take("check", "response", "check")
    except ProxyError as error:
        yield "store", error.message, "Set store.path to a writable file, or mend store.url."
    else:
        yield "store", "writable", None


async def _plugins(plugins: Plugins) -> AsyncIterator[_Finding]:
    for key, lifetime in plugins.lasting.items():
        try:
            await lifetime.start()
        except ConfigError as error:
            yield key, str(error).removeprefix(f"{key}: "), "Mend it, or what it connects to."
        else:
            yield key, "starts", None


async def _servers(hub: Hub) -> AsyncIterator[_Finding]:
    advice = "Try its command or URL by hand; a command gets only the variables in its env table."
    try:
        await hub.start()
    except ConfigError as error:
        yield "MCP", str(error), advice
        return
    for server in await hub.status():
        found = server.error or ", ".join(tool.name for tool in server.tools) or "no tools"
        yield f"MCP server {server.server}", found, advice if server.error else None
        for rule in hub.idle_rules(server.server):
            yield f"MCP server {server.server}", rule, _WARN
