"""Real proxies that share one OAuth login. They cost too much CPU for the default tests."""

import asyncio
from contextlib import AsyncExitStack

from proxy.testing import ScriptedWorker
from tests.harness import call, clients, model_table, server
from tests.mcp.test_oauth import authority, command, vault  # noqa: F401


async def test_three_processes_never_use_a_refresh_token_twice(
    authority,  # noqa: F811
    command,  # noqa: F811
    model,
    tmp_path,
):
    def respond(request):
        return "Read." if "<tool_response>" in request.text else call("read")

    await command()
    async with ScriptedWorker(model, respond=respond) as worker, AsyncExitStack() as stack:
        config = f"""
            {model_table(worker, model)}
            [mcp.servers.vault]
            url = "{authority.url}"
            oauth.folder = "logins"
            required = true
        """
        proxies = []
        for _ in range(3):
            served = await stack.enter_async_context(server(tmp_path, config=config))
            proxies.append(await stack.enter_async_context(clients(served.url, worker)))

        async def ask_all():
            for reply in await asyncio.gather(*(proxy.chat() for proxy in proxies * 3)):
                assert [each["output"] for each in reply.choices[0].message.mcp_calls] == ["done"]

        authority.lifetime = 4
        authority.access.clear()  # The first refresh follows a rejection, and the others the clock.
        while authority.grants.count("refresh_token") < 5:
            await ask_all()
    assert len(authority.refresh) == 1
