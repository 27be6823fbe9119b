"""Failovers and clusters, on real servers."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest

from proxy.core.errors import Unavailable
from tests.harness import eventually, free_port, stack

SLOTS = 16384


@asynccontextmanager
async def address(server):
    """One address for the servers in a list. A new connection goes to the last of them."""
    servers = [server]

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", servers[-1].port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as listener:
        port = listener.sockets[0].getsockname()[1]
        yield server.url.replace(f":{server.port}/", f":{port}/"), servers


@pytest.mark.parametrize("first", ["write", "read"])
async def test_a_failover_fails_no_request(opened, redis_servers, first):
    old, new = redis_servers(), redis_servers()
    keys = [str(number) for number in range(40)]

    def write(store):
        return asyncio.gather(*(store.put("ann", "response", key, b"new") for key in keys))

    async with address(old) as (url, servers):
        store = opened(url=url)
        await asyncio.gather(*(store.get("ann", "response", key) for key in keys))
        old.client.replicaof("127.0.0.1", new.port)  # Without the password, it never catches up.
        with pytest.raises(Unavailable, match="leads to a replica"):
            await store.put("ann", "response", "a", b"x")
        servers.append(new)
        await write(store if first == "write" else opened(url=new.url))
        found = await asyncio.gather(*(store.get("ann", "response", key) for key in keys))
        await store.aclose()
    assert found == [b"new"] * len(keys)


def cluster_mode():
    return "--cluster-enabled", "yes", "--cluster-port", str(free_port())


async def formed(*nodes):
    def up():
        return all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes)

    await eventually(lambda: asyncio.to_thread(up))


async def test_a_server_that_becomes_a_cluster_keeps_its_responses(model, redis_server):
    async with stack(model, respond=lambda _: "Noon.", store={"url": redis_server.url}) as proxy:
        responses = proxy.client.responses
        before = await responses.create(model="m", input="When is high water?")
        redis_server.kill()
        await asyncio.to_thread(redis_server.start, *cluster_mode())
        # It has claimed the slots that hold keys.
        owned = redis_server.client.execute_command("CLUSTER", "SLOTS")
        free = set(range(SLOTS)).difference(*(range(low, high + 1) for low, high, _ in owned))
        redis_server.client.cluster("addslots", *free)
        await formed(redis_server)

        after = await responses.create(model="m", input="And low?", previous_response_id=before.id)
        assert "high water" in proxy.worker.requests[-1].text
        assert (await responses.retrieve(after.id)).output_text == "Noon."
        await responses.delete(before.id)
    [record] = redis_server.client.keys("*response*")
    assert record.startswith(b"{llm-edge-proxy}:response:")


async def test_any_node_of_a_cluster_leads_to_the_records(opened, redis_servers):
    nodes = [redis_servers(*cluster_mode()) for _ in range(2)]
    for index, node in enumerate(nodes):
        node.client.cluster("addslots", *range(index * SLOTS // 2, (index + 1) * SLOTS // 2))
    [bus] = nodes[1].client.config_get("cluster-port").values()
    nodes[0].client.cluster("meet", "127.0.0.1", nodes[1].port, bus)
    await formed(*nodes)

    stores = [opened(url=node.url, max_mb=0.1) for node in nodes]
    keys = [str(number) for number in range(150)]
    await asyncio.gather(*(stores[int(key) % 2].put("ann", "approval", key, b"x") for key in keys))
    taken = await asyncio.gather(*(s.take("ann", "approval", key) for key in keys for s in stores))
    assert taken.count(b"x") == len(keys)

    for key in "abc":
        await stores[0].put("ann", "response", key, bytes(40_000))
    for store in stores:
        assert [*map(bool, await store.get_many("ann", "response", [*"abc"]))] == [0, 1, 1]

    for node in nodes:
        node.kill()
    for store in stores * 2:
        with pytest.raises(Unavailable, match="cannot be reached"):
            await store.get("ann", "response", "c")
