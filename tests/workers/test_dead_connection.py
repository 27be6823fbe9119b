"""A connection that a NAT has forgotten: nothing comes back on it, and it is never closed."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from proxy.testing import Reply, ScriptedWorker
from tests.workers.pool.rig import content, drain, rig, until

QUICK = {"health_timeout": 1}


@asynccontextmanager
async def nat(worker):
    flows, forgotten = [], set()

    async def carry(source, sink, flow):
        with suppress(ConnectionError):
            while data := await source.read(65536):
                await state.thawed.wait()
                if flow not in forgotten:
                    sink.write(data)
        sink.close()

    async def serve(source, sink):
        back, onward = await asyncio.open_connection("127.0.0.1", worker.port)
        flows.append(sink)
        await asyncio.gather(carry(source, onward, sink), carry(back, sink, sink))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"grpc://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        state = SimpleNamespace(url=url, forget=lambda: forgotten.update(flows), flows=flows)
        state.thawed = asyncio.Event()
        state.thawed.set()
        yield state
        for sink in flows:
            sink.close()


@pytest.mark.parametrize("reader", ["grpcio", "lean"])
async def test_a_round_on_a_dead_connection_moves_to_a_new_one(folder, one, reader):
    async with (
        nat(one) as path,
        rig(folder, path, pool=QUICK, connection={"reader": reader}) as stage,
        asyncio.timeout(60),
    ):
        assert content(await stage.run()) == "one"
        path.forget()
        assert content(await stage.run()) == "one"
        assert len(one.requests) == 2
        await until(lambda: all(flow.is_closing() for flow in path.flows[:-1]))


async def test_a_worker_that_was_only_frozen_keeps_its_round(folder):
    async with (
        ScriptedWorker(folder, Reply("thawed", pace=0.3)) as worker,
        nat(worker) as path,
        rig(folder, path, pool=QUICK) as stage,
        asyncio.timeout(60),
    ):
        stream = await stage.open()
        path.thawed.clear()
        await until(lambda: len(path.flows) > 1)
        path.thawed.set()
        assert content(await drain(stream)) == "thawed"
        assert len(worker.requests) == 1
