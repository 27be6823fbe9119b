"""A real MCP server that returns images."""

import base64

import mcp_types as types
from mcp.server import MCPServer

from tests.images.pictures import BLUE, RED, png

server = MCPServer("camera", log_level="CRITICAL")


@server.tool()
def snap() -> types.CallToolResult:
    """Take two photographs."""
    red, blue = (base64.b64encode(png(colour, 4)).decode() for colour in (RED, BLUE))
    file = types.BlobResourceContents(uri="camera://b", mime_type="image/png", blob=blue)
    return types.CallToolResult(
        content=[
            types.ImageContent(data=red, mime_type="image/png"),
            types.TextContent(text="and"),
            types.EmbeddedResource(resource=file),
            types.AudioContent(data="AAAA", mime_type="audio/wav"),
        ]
    )


@server.tool()
def film(frames: int, size: int) -> types.CallToolResult:
    """Take frames of so many bytes each."""
    files = (png((n, 0, 0), 4).ljust(size, b"\0") for n in range(frames))
    data = (base64.b64encode(file).decode() for file in files)
    return types.CallToolResult(
        content=[types.ImageContent(data=each, mime_type="IMAGE/PNG") for each in data]
    )
