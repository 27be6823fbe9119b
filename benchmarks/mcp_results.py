"""What an MCP server's largest messages cost: `python -m benchmarks.mcp_results [TRANSPORT...]`.

The stall is the most CPU time that the process spent between two turns of its event loop. The peak
is the process's own, and so includes the cases before.
"""

import asyncio
import gc
import resource
import sys
import time
from functools import partial

import structlog

from tests.mcp import raw
from tests.mcp.servers import run, running_hub

_FIELD = '"p{}":{{"type":"string","description":"What it is for."}}'
_SCHEMA = '{"type":"object","properties":{' + ",".join(map(_FIELD.format, range(70))) + "}}"
RESULTS = {
    "1,000,000 rows": [raw.rows(10**6)],
    "160,000 rows": [raw.rows(160_000)],
    "490,000 lists": [raw.structured("[", ["[],", 245_000], "0]")],
    "200,000 blocks": [raw.blocks(200_000)],
    "5,000 blocks": [raw.blocks(5_000)],
    "300 levels": [raw.structured(*raw.nested(300))],
    "400,000 levels": [raw.structured(*raw.nested(400_000))],
    "16 MB with an emoji": [raw.text(["0123456789", 1_600_000], "😀")],
    "50 MB of lines": [raw.text(['a, \\"b\\"\\n', 5_000_000])],
    "the same, structured": [raw.structured('"', ['a, \\"b\\"\\n', 5_000_000], '"')],
    "100 MB": [raw.text(["0123456789", 10**7])],
    "a notice of 1,000,000 rows": [raw.notice("[", ["[1,2],", 10**6], "0]"), raw.text("ok")],
    "2,000 notices": [raw.notice("0")] * 2_000 + [raw.text("ok")],
}
LISTINGS = {
    "1,990 tools of 70 fields": [
        f',{{"name":"t{index}","inputSchema":{_SCHEMA}}}' for index in range(1990)
    ],
    "a tool of 400,000 values": raw.entry("wide", "[", ["0,", 400_000], "0]"),
}


async def measure(name, work):
    stall, task = 0.0, asyncio.ensure_future(work())
    while not task.done():
        before = time.process_time()
        await asyncio.sleep(0.001)
        stall = max(stall, time.process_time() - before)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"  {name:28} stall {stall * 1000:4.0f} ms  peak {peak:4} MB  {task.result()}")


async def write(hub, messages, at_once=1):
    calls = (run(hub, "write", messages=messages) for _ in range(at_once))

    async def word(call):
        return (await call).error or "ok"

    return " ".join(sorted(set(await asyncio.gather(*map(word, calls)))))


async def relist(hub, parts):
    [before] = await hub.status()
    await run(hub, "relist", parts=parts)
    error = '{"jsonrpc":"2.0","id":ID,"error":{"code":1,"message":""}}'
    await run(hub, "write", messages=[[error]])  # A body has no room for a notification.
    while len((now := (await hub.status())[0]).tools) == len(before.tools):  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    return now.error or f"{len(now.tools)} tools"


async def main():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    for transport in sys.argv[1:] or raw.TRANSPORTS:
        print(transport)
        with raw.raw_server(transport) as table:
            async with running_hub(raw=table) as hub:
                gc.freeze()  # As the server does, once it has started.
                gc.set_threshold(20_000)
                for name, messages in RESULTS.items():
                    await measure(name, partial(write, hub, messages))
                large = [raw.text(["0123456789", 5 * 10**6])]
                await measure("12 of 50 MB at once", partial(write, hub, large, 12))
                for name, parts in LISTINGS.items():
                    await measure(name, partial(relist, hub, parts))


if __name__ == "__main__":
    asyncio.run(main())
