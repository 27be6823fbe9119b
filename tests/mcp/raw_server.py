"""A server that writes whatever it is asked to: `raw_server.py [PORT]`.

Without a port it speaks stdio. With one it answers in a JSON body on /json, in a compressed one on
/gzip and in an event stream on /events, and speaks legacy SSE on /sse.

The tool `write` takes `messages`. Each is a list of parts, and a part is a text or a text with a
count of repeats. `ID` stands for the request's id, and `LATIN` for a byte that is not UTF-8.
`relist` takes the parts of more entries for the listing, and `freeze` makes it stop reading.
"""

import gzip
import json
import queue
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOLS = [{"name": x, "inputSchema": {"type": "object"}} for x in ("write", "relist", "freeze")]
INFO = {"name": "raw", "version": "1"}
listed = []
stream = queue.Queue()


def spell(parts, request):
    parts = ([part, 1] if isinstance(part, str) else part for part in parts)
    texts = (text.replace("ID", json.dumps(request["id"])) * count for text, count in parts)
    return "".join(texts).encode().replace(b"LATIN", b"\xe9")


def answer(request):
    if "id" not in request or "method" not in request:
        return []
    params, before = request.get("params", {}), []
    result = [json.dumps({"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": INFO})]
    if request["method"] == "tools/list":
        result = ['{"tools":', json.dumps(TOOLS)[:-1], *listed, "]}"]
    elif params.get("name") == "write":
        return [spell(parts, request) for parts in params["arguments"]["messages"]]
    elif params.get("name") == "relist":
        listed[:] = params["arguments"]["parts"]
        before = [b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}']
        result = ['{"content":[]}']
    elif params.get("name") == "freeze":
        time.sleep(600)
    return [*before, spell(['{"jsonrpc":"2.0","id":ID,"result":', *result, "}"], request)]


def event(message):
    return b"event: message\r\ndata: %b\r\n\r\n" % message


class Handler(BaseHTTPRequestHandler):
    def begin(self, status, kind, **headers):
        self.send_response(status)
        for name, value in {"content-type": kind, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        global stream
        stream = mine = queue.Queue()
        self.begin(200, "text/event-stream")
        self.wfile.write(b"event: endpoint\ndata: /inbox\n\n")
        while True:
            self.wfile.write(event(mine.get()))

    def do_POST(self):
        messages = answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        if self.path == "/inbox" or not messages:
            self.begin(202, "text/plain")
            for message in messages:
                stream.put(message)
        elif self.path == "/events":
            self.begin(200, "text/event-stream")
            self.wfile.writelines(map(event, messages))
        elif self.path == "/gzip":
            self.begin(200, "application/json", content_encoding="gzip")
            self.wfile.write(gzip.compress(messages[-1], 1))
        else:
            self.begin(200, "application/json")
            self.wfile.write(messages[-1])


if len(sys.argv) > 1:
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
for line in sys.stdin:
    for message in answer(json.loads(line)):
        sys.stdout.buffer.write(message + b"\n")
    sys.stdout.flush()
