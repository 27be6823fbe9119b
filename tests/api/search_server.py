"""A real MCP server with a web of three pages."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("web", log_level="CRITICAL")
PAGES = [
    {"title": "Pelicans", "url": "https://birds.example/pelican", "snippet": "A pouch for fish."},
    {"title": "Feeding", "url": "https://www.zoo.example/keep/feed", "snippet": "Two kilos a day."},
    {"title": "Rumours", "url": "https://notbirds.example/", "snippet": "They eat pigeons."},
]


@server.tool()
def find(q: str, count: int = 3) -> list[dict[str, str]]:
    """Search the web."""
    if q == "outage":
        raise ToolError("the index is down")
    return PAGES[:count]


@server.tool()
def read(url: str) -> str:
    """Read a page."""
    return next(f"Page: {page['snippet']}" for page in PAGES if page["url"] == url)


@server.tool()
def read_all(urls: list[str]) -> str:
    """Read several pages."""
    return "\n".join(map(read, urls))


if __name__ == "__main__":
    server.run()
