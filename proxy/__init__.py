"""A sidecar that gives any open model reasoning, tool calls, structured output and MCP tools."""
