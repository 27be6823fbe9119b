"""Running `raw_server.py`, and the messages to ask of it."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

TRANSPORTS = ["stdio", "json", "gzip", "events", "sse"]
_ARGS = ["-S", str(Path(__file__).with_name("raw_server.py"))]


@contextmanager
def raw_server(transport, **keys):
    """Yields the server's table."""
    keys |= {"legacy": True, "required": True}
    if transport == "stdio":
        yield {"command": sys.executable, "args": _ARGS} | keys
        return
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *_ARGS, "0"], **pipes) as process:
        try:
            yield {"url": f"http://127.0.0.1:{int(process.stdout.readline())}/{transport}"} | keys
        finally:
            process.kill()


def reply(*parts):
    """The id comes last, as the TypeScript SDK writes it."""
    return ['{"result":', *parts, ',"jsonrpc":"2.0","id":ID}']


def text(*parts):
    return reply('{"content":[{"type":"text","text":"', *parts, '"}]}')


def structured(*parts):
    return reply('{"content":[],"structuredContent":{"id":0,"data":', *parts, "}}")


def rows(count):
    return structured("[", ['{"id":1234567,"name":"abc"},', count - 1], "{}]")


def blocks(count):
    block = '{"type":"text","text":"a"}'
    return reply('{"content":[', [block + ",", count - 1], block, "]}")


def nested(depth):
    return ["[", depth], ["]", depth]


def notice(*parts):
    return ['{"jsonrpc":"2.0","method":"notifications/message","params":{"data":', *parts, "}}"]


def entry(name, *parts):
    return [f',{{"name":"{name}","inputSchema":{{"type":"object","default":', *parts, "}}"]
