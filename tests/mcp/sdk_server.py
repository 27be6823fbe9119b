"""An MCP server on the official SDK: `sdk_server.py FOLDER [PORT]`.

Without a port it speaks stdio; with one, Streamable HTTP on /mcp and legacy SSE on /sse. Tools
note what they do in FOLDER/journal, and those that wait go on when the file FOLDER/KEY appears.
"""

import asyncio
import itertools
import json
import os
import sys
from pathlib import Path

import mcp_types as types
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

folder = Path(sys.argv[1])
server = MCPServer("harbour", log_level="CRITICAL")
reader = server.tool(
    annotations=types.ToolAnnotations(read_only_hint=True), structured_output=False
)
writer = server.tool(structured_output=False)


def note(line):
    with (folder / "journal").open("a") as journal:
        journal.write(line + "\n")


async def wait(key):
    note(f"started {key}")
    try:
        while not (folder / key).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        note(f"cancelled {key}")
        raise
    return f"done {key}"


@reader
async def echo(text: str, times: int = 1) -> str:
    return text * times


@writer
async def book(key: str) -> str:
    note(f"booked {key}")
    return f"receipt {key}"


@writer
async def pay(key: str, amount: float) -> str:
    note(f"paid {key}")
    return "paid with 4111 1111 1111 1111"


@reader
async def slow_read(key: str) -> str:
    return await wait(key)


@writer
async def slow_write(key: str) -> str:
    return await wait(key)


@writer
async def fail() -> str:
    raise ToolError("the berth is taken")


@writer
async def die(key: str) -> str:
    note(f"dying {key}")
    os._exit(1)


@reader
async def chart() -> types.CallToolResult:
    blob = types.BlobResourceContents(uri="file:///a.pdf", mime_type="application/pdf", blob="QUI=")
    log = types.TextResourceContents(uri="file:///log", text="calm")
    return types.CallToolResult(
        content=[
            types.ImageContent(data="QUJD" * 100, mime_type="image/png"),
            types.EmbeddedResource(resource=blob),
            types.EmbeddedResource(resource=log),
            types.ResourceLink(name="tides", uri="file:///tides"),
        ],
        structured_content={"depth": 4},
    )


@reader
async def whoami(ctx: Context) -> str:
    meta = dict(ctx.request_context.meta or {})
    seen = {"headers": dict(ctx.headers or {}), "meta": meta, "version": ctx.protocol_version}
    return json.dumps(seen, default=str)


@writer
async def grow(name: str, ctx: Context) -> str:
    server.add_tool(lambda: "new", name)
    await ctx.notify_tools_changed()
    return "grown"


@writer
async def report(texts: list[str], data: dict) -> types.CallToolResult:
    content = [types.TextContent(text=text) for text in texts]
    return types.CallToolResult(content=content, structured_content=data)


class Boat(BaseModel):
    name: str
    length: int = 10
    owner: str | None = "the club"


@server.tool()
async def fleet(boats: list[Boat], limit: int = 5) -> list[Boat]:
    return boats[:limit]


async def flood(_):
    return StreamingResponse(itertools.repeat(b" " * 2**20), media_type="application/json")


if len(sys.argv) < 3:
    server.run()
else:
    app = server.streamable_http_app()
    sse = server.sse_app()
    app.router.routes += [
        *sse.routes,
        *server.sse_app(sse_path="/events", message_path="/events/messages/").routes,
        Route("/moved", RedirectResponse("/mcp")),
        Route("/away", RedirectResponse(f"http://localhost:{sys.argv[2]}/mcp")),
        Route("/flood", flood, methods=["POST"]),
        Route("/locked", Response(status_code=401)),
    ]
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
