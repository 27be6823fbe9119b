"""A stdio MCP server whose one tool, named by the argument, tells which process ran it."""

import json
import os
import sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "pid", "version": "1"},
    },
    "tools/list": {"tools": [{"name": sys.argv[1], "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": f"pid={os.getpid()};"}]},
}

for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": RESULTS[message["method"]]}
        print(json.dumps(answer), flush=True)
