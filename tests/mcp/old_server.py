"""A stdio server of the 2024-11-05 revision, which starts at once and can be told to misbehave.

It runs one thing at a time, and lists its tools two to a page, in another order each time.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time

flags = set(sys.argv[1:])
tools = ["add", "die", "env", "flood", "grow", "hang", "pid", "spawn"]
ODD = [
    {"name": "schemaless"},
    {"name": "blank", "inputSchema": {}},
    {"name": "wordy", "inputSchema": {"type": "object"}, "description": ["a", "b"]},
    {"name": "batch", "inputSchema": {"type": "object"}, "execution": {"taskSupport": "required"}},
    {"name": "rows", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}},
    {"inputSchema": {"type": "object"}},
]


def listing(cursor):
    """`blank-second` gives the second page an empty cursor. `blank-last` ends with one, which it
    then takes for none, or if `picky` refuses."""
    if cursor == "" and "picky" in flags:
        return None
    if not (start := 2 if cursor == "" and "blank-second" in flags else int(cursor or 0)):
        random.shuffle(tools)
    page = [{"name": name, "inputSchema": {"type": "object"}} for name in tools[start:][:2]]
    page += ODD if "odd" in flags and not start else []
    if "blank-second" in flags and not start:
        return {"tools": page, "nextCursor": ""}
    if start + 2 < len(tools) or "endless" in flags:
        return {"tools": page, "nextCursor": str(start + 2)}
    return {"tools": page} | ({"nextCursor": ""} if "blank-last" in flags else {})


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def run(name, arguments):
    if name == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    while name == "flood":
        sys.stdout.write("x" * 2**20)
    if name == "hang":
        time.sleep(600)
    if name == "grow":
        tools.append(arguments["name"])
        flags.add(arguments.get("flag"))
        send(method="notifications/tools/list_changed")
    if name == "add":
        flags.add(arguments.get("flag"))
    if name == "spawn":
        return subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"]).pid
    if name == "env":
        return json.dumps({"cwd": os.getcwd(), **os.environ})
    return os.getpid() if name == "pid" else sum(arguments.get("numbers", []))


def answer(method, params):
    if "stale" in flags or (method == "tools/list" and "busy" in flags):
        return flags.discard("busy")
    if method == "initialize":
        info = {"name": "old", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return listing(params.get("cursor"))
    if method == "tools/call":
        text = str(run(params["name"], params["arguments"]))
        return {"content": [{"type": "text", "text": text}]}
    if "fragile" in flags:
        sys.exit("unknown method")
    return None


if "stubborn" in flags:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "broken" in flags or not os.path.exists(os.environ.get("NEEDS", ".")):
    sys.exit(f"the key {os.environ.get('KEY')} is wrong")
if "noisy" in flags:
    print("Starting up...", flush=True)
for line in sys.stdin:
    if "id" in (request := json.loads(line)) and "mute" not in flags:
        if result := answer(request["method"], request.get("params", {})):
            send(id=request["id"], result=result)
        else:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})
if "stubborn" in flags:
    time.sleep(600)
