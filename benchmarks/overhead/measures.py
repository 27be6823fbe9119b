"""Each measure puts one kind of work on a server, checks the answers, and returns a figure."""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack
from itertools import pairwise

import grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from benchmarks.overhead import work
from benchmarks.overhead.servers import Bench, Server

AGENT = 110_000
"""Characters of history that make 29,000 tokens, with 20 tools."""


async def timed(
    server: Server, script: work.Script, bodies: list[bytes], at_once: int
) -> tuple[float, float]:
    """The server's CPU seconds, and the seconds that passed."""
    waiting, replies = iter(bodies), []

    async def client() -> None:
        replies.extend([await server.ask(body) for body in waiting])

    before, began = server.cpu(), time.perf_counter()
    await asyncio.gather(*(client() for _ in range(at_once)))
    used, passed = server.cpu() - before, time.perf_counter() - began
    for reply in replies:
        server.verify(script, reply)
    return used, passed


async def cpu_each(server: Server, script: work.Script, bodies: list[bytes], at_once: int) -> float:
    """CPU seconds for each request."""
    return (await timed(server, script, bodies, at_once))[0] / len(bodies)


async def short(server: Server, count: int = 384, stream: bool = True) -> float:
    bodies = [work.request(work.SHORT, stream=stream) for _ in range(count)]
    return await cpu_each(server, work.SHORT, bodies, 64) * 1e3


async def turn(server: Server, size: int = AGENT, tools: int = 20, fresh: bool = False) -> float:
    bodies = [
        work.request(work.SHORT, work.history(size, fresh=fresh), tools=work.tools(tools))
        for _ in range(21)
    ]
    await server.ask(bodies.pop())
    return await cpu_each(server, work.SHORT, bodies, 1) * 1e3


async def token(
    server: Server, bench: Bench, script: work.Script = work.PACED, streams: int = 64
) -> float:
    bodies = [work.request(script) for _ in range(streams)]
    tokens = bench.lengths[str(script.seed)][server.name in ("chat", "litellm")]
    return await cpu_each(server, script, bodies, streams) / tokens * 1e6


async def mcp_round(server: Server) -> float:
    """What a tool call and a second round add to a request that is offered the same tools."""
    bodies = [work.request(work.CLOCK, tools=[]) for _ in range(256)]
    return await cpu_each(server, work.SHORT, bodies, 64) * 1e3 - await short(server, 256)


async def first_token(server: Server, bench: Bench) -> float:
    """Median milliseconds to the first token, less those of asking the worker directly."""
    through, direct = [], []
    async with grpc.aio.insecure_channel(bench.worker) as channel:
        generate = channel.unary_stream("/vllm.grpc.engine.VllmEngine/Generate")
        request = pb.GenerateRequest(stream=True, sampling_params={"seed": work.SHORT.seed})
        for _ in range(25):
            body, began = work.request(work.SHORT), time.perf_counter()
            async with server.post(body) as reply:
                await reply.content.readuntil(b"High")
                through.append(time.perf_counter() - began)
                await reply.read()
            began, times = time.perf_counter(), []
            async for _ in generate(request.SerializeToString()):
                times.append(time.perf_counter() - began)
            direct.append(times[0])
    return (statistics.median(through) - statistics.median(direct)) * 1e3


async def gap_growth(server: Server) -> float:
    """How far the p99 gap in 16 streams grows while two new 100,000-token prompts come a second."""

    async def gaps() -> list[float]:
        times, data = [], b""
        async with server.post(work.request(work.STEADY)) as reply:
            async for piece in reply.content.iter_any():
                times.append(time.perf_counter())
                data += piece
        server.verify(work.STEADY, data)
        return [later - earlier for earlier, later in pairwise(times[2:-2])]

    async def intrude(delay: float, body: bytes) -> None:
        await asyncio.sleep(delay)
        server.verify(work.SHORT, await server.ask(body))

    async def p99(prompts: int) -> float:
        bodies = [
            work.request(work.SHORT, work.history(454_000, fresh=True)) for _ in range(prompts)
        ]
        intruders = asyncio.gather(*(intrude(0.5 * (n + 1), body) for n, body in enumerate(bodies)))
        streams = await asyncio.gather(*(gaps() for _ in range(16)))
        await intruders
        return statistics.quantiles([gap for stream in streams for gap in stream], n=100)[-1]

    quiet = await p99(0)
    return (await p99(13) - quiet) * 1e3


async def open_stream(server: Server, streams: int = 2000) -> float:
    """KB for each stream that has had its first token and waits for the next."""

    async def hold() -> None:
        reply = await stack.enter_async_context(server.post(work.request(work.HELD)))
        await reply.content.readuntil(b"High")

    before = server.memory()
    async with AsyncExitStack() as stack:
        for _ in range(streams // 50):
            await asyncio.gather(*(hold() for _ in range(50)))
        return (server.memory() - before) * 2**20 / 1000 / streams


async def soak(server: Server) -> list[float]:
    """MiB after each 10,000 of 50,000 requests."""
    sizes = []
    for _ in range(5):
        await short(server, 10_000)
        sizes.append(server.memory())
    return sizes
