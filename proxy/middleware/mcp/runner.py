"""Runs one call: through the `tool` plugins, and then on its server.

A plugin cannot get round the checks that the call has passed, and one that fails lets nothing
through: neither the call, nor a result that it should have edited.
"""

import asyncio
import time
from collections.abc import Awaitable

import msgspec

from proxy import Context, Forbidden, ProxyError, Request, ToolResult, ToolRun
from proxy.mcp import Hub, Offered, Outcome
from proxy.schema.validation import violation

_GRACE_SECONDS = 5
"""Past the deadline, so that a slow server is reported by its own timeout."""


async def run_call(
    hub: Hub,
    context: Context,
    request: Request,
    offer: Offered,
    asked: ToolRun,
    approved: bool,
    deadline: float,
) -> Outcome:
    """The arguments fit the tool's schema. Every failure is an outcome."""
    checked = _canonical(asked)
    ran: Outcome | None = None

    async def execute(run: ToolRun) -> ToolResult:
        nonlocal ran
        if (run.server, run.name, run.caller) != (asked.server, asked.name, asked.caller):
            raise Forbidden("A plugin may change only the arguments of a call")
        if approved and ran:
            raise Forbidden("An approved call runs only once")
        try:
            now = _canonical(run)
        except (TypeError, ValueError, RecursionError) as error:  # These quote no whole value.
            why = f"A plugin changed the arguments, and they are not JSON: {error}"
            raise Forbidden(why) from None
        if now != checked:
            if approved:
                raise Forbidden("A plugin changed the arguments that the user approved")
            # The violation is left out: it may quote a secret that the plugin added.
            if fault(offer, now):
                raise Forbidden("A plugin changed the arguments, and they break the schema")
        ran = Outcome("The call was cancelled.", "cancelled")
        ran = await hub.call(offer, run.arguments, deadline - time.monotonic())
        return ToolResult(ran.text, ran.error is not None)

    def plugins(run: ToolRun) -> Awaitable[ToolResult]:
        return context.run_tool(run, execute)

    guard = request.mcp.guard
    try:
        async with asyncio.timeout(deadline - time.monotonic() + _GRACE_SECONDS):
            result = await (guard(asked, plugins) if guard else plugins(asked))
        if not isinstance(result.text, str):
            raise TypeError("the text of a ToolResult must be a string")
    except ProxyError as error:
        why, word = error.message, "refused"
    except Exception:
        context.log.exception("tool plugin failed", server=asked.server, tool=asked.name)
        why, word = "A plugin of the proxy failed", "plugin_failed"
    else:
        word = (ran and ran.error) or "tool_error"
        return Outcome(result.text, word if result.is_error else None, ran.pictures if ran else ())
    fate = "was made, but its result is withheld" if ran else "was not run"
    return Outcome(f"{why.rstrip('.')}. The call {fate}.", word)


def fault(offer: Offered, arguments: str) -> str | None:
    # The first check holds even where the tool's schema cannot be read.
    return violation(None, arguments) or violation(offer.tool.parameters, arguments)


def _canonical(run: ToolRun) -> str:
    """As text, since Python takes `1`, `1.0` and `True` for equal."""
    return msgspec.json.encode(run.arguments, order="sorted").decode()
