"""What a long conversation costs the store: its size, and the round trips of its last turn.

    python -m benchmarks.chains [--turns 200]

Each turn is a question and an answer of 1,500 bytes each. It needs redis-server.
"""

import argparse
import asyncio
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.testing import Reply, write_model
from tests.harness import stack
from tests.redis_server import RedisServer

TEXT = "The tide turns at noon today. " * 50


async def converse(model, store, way, turns, redis):
    def trips():
        return redis.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)

    async with stack(model, respond=lambda _: Reply(TEXT, per_chunk=2000), store=store) as proxy:
        client, past = proxy.client, None
        if way == "conversation":
            past = (await client.conversations.create()).id
        for _ in range(turns):
            before, start = trips(), time.perf_counter()
            response = await client.responses.create(model="m", input=TEXT, **{way: past})
            past = past if way == "conversation" else response.id
        last = f"the last turn took {(time.perf_counter() - start) * 1e3:.0f} ms"
    if "url" in store:
        size = int(redis.client.hget("llm-edge-proxy:meta", "size"))
        return f"Redis counts {size / 1e6:.2f} MB; {last} and {trips() - before} round trips"
    with closing(sqlite3.connect(store["path"])) as db:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        [(size,)] = db.execute(query)
    return f"SQLite's file has {size / 1e6:.2f} MB; {last}"


async def run(turns, folder):
    model = write_model(folder / "model", context_length=4000 * turns + 4000)
    redis = RedisServer("redis-server", folder)
    redis.start()
    try:
        for way in "previous_response_id", "conversation":
            for store in {"path": str(folder / f"{way}.db")}, {"url": redis.url}:
                redis.client.flushall()
                print(f"{way}: {await converse(model, store, way, turns, redis)}", flush=True)
    finally:
        redis.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    with TemporaryDirectory() as folder:
        asyncio.run(run(parser.parse_args().turns, Path(folder)))
