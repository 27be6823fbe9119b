"""A stdio MCP server whose one tool fails, with a message that repeats all that it was sent."""

import json
import sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "tattler", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "tell", "inputSchema": {"type": "object"}}]},
}

for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        result = RESULTS.get(message["method"])
        answer = {"result": result} if result else {"error": {"code": -32602, "message": line}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
