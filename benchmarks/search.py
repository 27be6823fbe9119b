"""How often tool search finds the right tool, and what 1,000 deferred tools cost.

    python -m benchmarks.search FOLDER [recall | cost]

FOLDER is `berkeley-function-call-leaderboard/bfcl_eval/data` in a checkout of ShishirPatil/gorilla,
whose authors wrote the questions and their answers. Needs Linux.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
from huggingface_hub import snapshot_download

from benchmarks.overhead.servers import TOKENIZER, free_port
from proxy import Tool
from proxy.search.ranking import by_query
from proxy.search.text import RESULTS
from proxy.testing import Received, Reply, ScriptedWorker
from proxy.testing.model import TEMPLATE

Json = dict[str, Any]
SETS = (
    *("simple_python", "simple_java", "simple_javascript"),
    *("multiple", "parallel", "parallel_multiple"),
    *("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
)
REQUESTS = 200
SERVER = """
import json, sys
tools = json.load(open(sys.argv[1]))
info = {"serverInfo": {"name": "many", "version": "1"}}
results = {
    "initialize": {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}} | info,
    "tools/list": {"tools": tools},
    "tools/call": {"content": [{"type": "text", "text": "Done."}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
        print(json.dumps(reply), flush=True)
"""


def cases(folder: Path, name: str) -> Iterator[tuple[str, list[Json], set[str]]]:
    """The user's words, the tools that came with them, and the names of those to call."""
    files = folder / f"BFCL_v4_{name}.json", folder / "possible_answer" / f"BFCL_v4_{name}.json"
    questions, answers = ([*map(json.loads, x.read_bytes().splitlines())] for x in files)
    for question, answer in zip(questions, answers, strict=True):
        words = " ".join(x["content"] for x in question["question"][0] if x["role"] == "user")
        yield words, question["function"], {key for call in answer["ground_truth"] for key in call}


def pooled(folder: Path) -> list[Tool]:
    """Of several tools with one name, the first."""
    tools: dict[str, Tool] = {}
    for name in SETS:
        for _, offered, _ in cases(folder, name):
            for x in offered:
                tools.setdefault(x["name"], Tool(x["name"], x["description"], x["parameters"]))
    return [*tools.values()]


def recall(folder: Path) -> None:
    entries = [("", tool) for tool in pooled(folder)]
    print(f"Recall at {RESULTS} among {len(entries)} tools, with the user's words as the query")
    scores: dict[str, list[float]] = {}
    for name in SETS:
        for words, _, wanted in cases(folder, name):
            found = {tool.name for tool in by_query(entries, words, RESULTS)}
            scores.setdefault(name, []).append(len(wanted & found) / len(wanted))
    built = [score for name in SETS if "live" not in name for score in scores[name]]
    live = [score for name in SETS if "live" in name for score in scores[name]]
    scores |= {"all but live": built, "all live": live, "all": built + live}
    for name, each in scores.items():
        print(f"{name:24}{len(each):6}{statistics.mean(each):8.1%}")


def bodies(tools: list[Tool], question: str) -> dict[str, tuple[str, Json]]:
    messages = [{"role": "user", "content": question}]
    about = [{"name": x.name, "description": x.description, "defer_loading": True} for x in tools]
    pairs = [*zip(about, (tool.parameters for tool in tools), strict=True)]
    functions = [x | {"type": "function", "parameters": schema} for x, schema in pairs]
    responses = {"input": messages, "tools": [{"type": "tool_search"}, *functions], "store": False}
    search = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}
    own = [search, *(x | {"input_schema": schema} for x, schema in pairs)]
    server = {"type": "mcp", "server_label": "many"}
    return {
        "MCP server, Chat": ("chat/completions", {"messages": messages, "tools": [server]}),
        "client's, Responses": ("responses", responses),
        "client's, Messages": ("messages", {"messages": messages, "tools": own, "max_tokens": 999}),
    }


def model(query: str) -> Any:
    """It searches, calls the first tool that it found, and answers."""

    def respond(request: Received) -> Reply:
        text = "It is done."
        if "Done." not in request.text:
            name = "tool_search_tool_bm25" if "_bm25" in request.text else "tool_search"
            arguments: Json = {"query": query}
            if found := request.text.partition('Tool available: {"name": "')[2]:
                name, arguments = found.partition('"')[0], {"base": 10, "height": 5}
            text = (
                f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
            )
        return Reply(text, per_chunk=1000)

    return respond


async def cost(folder: Path, scratch: Path, count: int) -> None:
    # The data calls an object a dict, which MCP does not allow at the top.
    tools = [
        Tool(x.name, x.description, (x.parameters or {}) | {"type": "object"})
        for x in pooled(folder)[:count]
    ]
    listing = [
        {"name": x.name, "description": x.description, "inputSchema": x.parameters} for x in tools
    ]
    (scratch / "tools.json").write_text(json.dumps(listing))
    (scratch / "template.jinja").write_text(TEMPLATE)
    tokenizer = snapshot_download(TOKENIZER, allow_patterns=["tokenizer*", "*config.json"])
    question, port = next(cases(folder, SETS[0]))[0], free_port()
    async with ScriptedWorker(tokenizer, respond=model(question)) as worker:
        (scratch / "proxy.toml").write_text(
            f'logging.level = "warning"\nstore.path = "store.db"\n'
            f'[[models]]\nname = "m"\nworkers = ["{worker.url}"]\ntokenizer = "{tokenizer}"\n'
            f'chat_template = "template.jinja"\n'
            f'[mcp.servers.many]\ncommand = "{sys.executable}"\n'
            f"args = {json.dumps(['-c', SERVER, 'tools.json'])}\n"
            f'legacy = true\nrequired = true\nattach = "on_request"\ndefer = true\n'
        )
        command = "-m", "proxy", "--config", scratch / "proxy.toml", "--port", str(port)
        proxy = await asyncio.create_subprocess_exec(sys.executable, *command)
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
                await ready(http)
                print(f"{count:18} tools body KB  rounds  last prompt  all prompts  CPU ms")
                for label, (route, body) in bodies(tools, question).items():
                    data = json.dumps(body | {"model": "m"}).encode()
                    times = [await timed(http, proxy.pid, route, data) for _ in range(REQUESTS)]
                    rounds = worker.requests[-(len(worker.requests) // REQUESTS) :]
                    worker.requests.clear()
                    assert "Tool available" in rounds[-1].text
                    sizes = [len(each.ids) for each in rounds]
                    print(
                        f"{label:24}{len(data) / 1000:8.0f}{len(sizes):8}{sizes[-1]:13}"
                        f"{sum(sizes):13}{statistics.median(times):8.1f} (first {times[0]:.0f})"
                    )
        finally:
            proxy.terminate()
            await proxy.wait()


async def ready(http: aiohttp.ClientSession) -> None:
    async with asyncio.timeout(120):
        while True:
            try:
                async with http.get("/ready", raise_for_status=True):
                    return
            except aiohttp.ClientError:
                await asyncio.sleep(0.2)


async def timed(http: aiohttp.ClientSession, pid: int, route: str, data: bytes) -> float:
    """The milliseconds of CPU time that one request costs the process."""
    clock = ~pid << 3 | 2
    started = time.clock_gettime(clock)
    headers = {"content-type": "application/json"}
    async with http.post(f"/v1/{route}", data=data, headers=headers) as reply:
        assert reply.ok, await reply.text()
        await reply.read()
    return (time.clock_gettime(clock) - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="?", choices=["recall", "cost"])
    options = parser.parse_args()
    if options.only != "cost":
        recall(options.folder)
    if options.only != "recall":
        for count in 10, 1000:
            with tempfile.TemporaryDirectory() as scratch:
                asyncio.run(cost(options.folder, Path(scratch), count))


if __name__ == "__main__":
    main()
