"""The MCP loop: offer tools, run the model's calls to them, and resume, all in one stream."""
