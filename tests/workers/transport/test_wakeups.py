"""grpcio has one queue of events for a whole process, so this runs in a process of its own."""

import subprocess
import sys

SCRIPT = """
import asyncio, time, grpc, uvloop
from proxy.workers.transport.wakeups import Loop

async def main():
    async def count(request, _):
        for n in range(20):
            yield b"%d" % n

    server, turns = grpc.aio.server(), 0
    methods = {"count": grpc.unary_stream_rpc_method_handler(count)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("s", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        async def read():
            return [int(x) async for x in channel.unary_stream("/s/count")(b"")]

        reading = asyncio.gather(*(read() for _ in range(100)))
        while not reading.done():
            turns += 1
            await asyncio.sleep(0)
            time.sleep(0.002)  # As other requests' work would.
        assert reading.result() == [[*range(20)]] * 100
    await server.stop(None)
    print(turns)

uvloop.run(main(), loop_factory=Loop)
"""


def test_a_busy_loop_takes_many_events_in_each_turn():
    turns = int(subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=120))
    assert turns < 3000  # Sending and reading 2,000 messages makes over 4,000 events.
