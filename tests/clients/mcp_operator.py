"""What the MCP conformance suite runs as its client: `python -m tests.clients.mcp_operator URL`.

It does what an operator would. It writes a `proxy.toml`, runs `proxy login` if that is needed, and
has a scripted model call each tool through the proxy. If that fails, it logs in once more.
"""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import aiohttp
from yarl import URL

from proxy.testing import write_model
from tests.harness import call, spawn, stack
from tests.mcp.authority import visit

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
GIVEN = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
LOGINS = 2


async def oauth_table(url):
    if SCENARIO == "auth/basic-cimd":  # It is only a name, which nobody fetches.
        return {"client_metadata_url": "https://conformance-test.local/client-metadata.json"}
    if SCENARIO.endswith("metadata-backcompat"):
        return {"allow_issuer_mismatch": True}
    table = {key: GIVEN[key] for key in ("client_id", "client_secret") if key in GIVEN}
    if table:  # An operator is told the issuer with the credentials, but the suite does not tell.
        place = URL(url).with_path("/.well-known/oauth-protected-resource/mcp")
        async with aiohttp.ClientSession() as http, http.get(place) as reply:
            [table["issuer"]] = (await reply.json())["authorization_servers"]
    if "client-credentials" in SCENARIO:
        table["grant"] = "client_credentials"
    if "private_key_pem" in GIVEN:
        table["private_key"] = saved("key.pem", GIVEN["private_key_pem"])
    if "idp_id_token" in GIVEN:
        table |= {"grant": "jwt_bearer", "assertion_file": saved("id", GIVEN["idp_id_token"])}
        table["exchange"] = {key: GIVEN[f"idp_{key}"] for key in ("token_endpoint", "client_id")}
    return table


def saved(name, text):
    Path(name).write_text(text)
    return name


async def log_in(server):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in server["oauth"].items())
    model = '[[models]]\nname = "m"\nworkers = ["grpc://127.0.0.1:1"]\n'  # A login asks no worker.
    saved(
        "proxy.toml",
        f'{model}[mcp.servers.it]\nurl = "{server["url"]}"\n[mcp.servers.it.oauth]\n{keys}',
    )
    process = await spawn("login", "it", "--no-browser", stderr=None)
    async for line in process.stdout:
        print(line := line.decode(), end="")
        if address := re.fullmatch(r"\s+(http://localhost:\S+)\s+", line):
            await visit(address[1])
    return await process.wait() == 0


async def call_every_tool(server):
    def respond(request):
        if "<tool_response>" in request.text or not tools:
            return "Done."
        return "".join(call(name, **({"a": 2, "b": 3} if "add" in name else {})) for name in tools)

    tools, mcp = [], {"servers": {"it": server | {"required": True}}}
    async with stack(write_model(Path("model")), respond=respond, mcp=mcp) as proxy:
        named = [{"type": "mcp", "server_label": "it"}]
        listed = await proxy.client.responses.create(model="m", input="Hi", tools=named)
        tools += [tool.name for tool in listed.output[0].tools]
        calls = getattr((await proxy.chat()).choices[0].message, "mcp_calls", [])
    print(calls)
    return len(calls) == len(tools) and not any(each["is_error"] for each in calls)


async def main(url):
    server = {"url": url}
    if SCENARIO.startswith("auth/"):
        server["oauth"] = await oauth_table(url)
    if "oauth" not in server or "grant" in server["oauth"]:
        return await call_every_tool(server)
    for _ in range(LOGINS):
        if await log_in(server) and await call_every_tool(server):
            return True
    return False


if __name__ == "__main__":
    sys.exit(not asyncio.run(main(sys.argv[1])))
