"""A WebSocket has the keys and the bounds of HTTP, on both HTTP servers."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from prometheus_client import REGISTRY
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from proxy.testing import Reply, ScriptedWorker
from tests.harness import certified, stack
from tests.server.reloading import following, models, until
from tests.server.test_budget import KB, chat, post, waiting

pytestmark = pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])

LAST = "error", "response.completed", "response.failed"


@pytest.fixture(autouse=True)
def no_error_is_logged(caplog):
    yield
    assert [each for each in caplog.get_records("call") if each.levelname == "ERROR"] == []


@asynccontextmanager
async def opened(proxy, key="key", path="/v1/responses", headers=(), **options):
    url = proxy.url.replace("http", "ws") + path
    headers = {"authorization": f"Bearer {key}"} | dict(headers)
    async with connect(url, additional_headers=headers, proxy=None, **options) as socket:
        try:
            yield socket
        finally:
            socket.transport.abort()


def create(size=0, **fields):
    usual = {"type": "response.create", "input": "Hi", "store": False, "user": "x" * size}
    return json.dumps(usual | fields)


async def ending(socket):
    while (event := json.loads(await socket.recv()))["type"] not in LAST:
        pass
    return event.get("response", event)


async def turn(socket, size=0, **fields):
    await socket.send(create(size, **fields))
    return await ending(socket)


async def closing(socket):
    with pytest.raises(ConnectionClosed) as closed:
        await socket.recv()
    return closed.value.rcvd.code


def counted(status):
    labels = {"route": "/v1/responses", "status": str(status)}
    return REGISTRY.get_sample_value("proxy_requests_total", labels) or 0


async def all_closed():
    await until(lambda: REGISTRY.get_sample_value("proxy_open_websockets") == 0)


async def test_the_handshake_is_guarded(model, http):
    async with stack(model, server={"http": http, "api_keys": ["key"]}) as proxy:
        for options, status, named in [
            ({"key": "wrong"}, 401, b"invalid_api_key"),
            ({"origin": "https://example.com"}, 403, b"cors_origins"),
            ({"headers": {"sec-websocket-version": "7"}}, 400, b""),
            ({"path": "/v1/chat/completions"}, 405, b"Use POST"),
        ]:
            with pytest.raises(InvalidStatus) as refused:
                async with opened(proxy, **options):
                    pass
            assert refused.value.response.status_code == status
            assert named in refused.value.response.body


async def test_over_tls(model, http, tmp_path):
    files, trust = certified(tmp_path)
    server = {"http": http, **files}
    async with stack(model, "Noon.", server=server) as proxy, opened(proxy, ssl=trust) as socket:
        assert (await turn(socket, 500 * KB))["status"] == "completed"
        await socket.close()
        assert socket.close_code == 1000
        await all_closed()


async def test_each_turn_is_a_request_of_its_caller(model, http):
    callers = [{"name": "ann", "api_keys": ["key"], "requests_per_minute": 2}]
    async with stack(model, "One.", "Two.", server={"http": http}, callers=callers) as proxy:
        before = counted(200), counted(429)
        async with opened(proxy) as socket:
            *served, refused = [await turn(socket, stream_id="a") for _ in range(3)]
        assert [each["status"] for each in served] == ["completed"] * 2
        assert (refused["status"], refused["stream_id"]) == (429, "a")
        assert int(refused["error"]["headers"]["retry-after"]) > 0
        await all_closed()
        assert (counted(200), counted(429)) == (before[0] + 2, before[1] + 1)


async def test_a_client_that_leaves_frees_its_worker(model, http):
    async with stack(model, server={"http": http}) as proxy:
        for polite in True, False:
            before = counted(499)
            proxy.worker.queue(held := Reply("Noon.", hold_at=1))
            async with opened(proxy) as socket:
                await socket.send(create())
                await held.held.wait()
                await (await socket.ping())
                if polite:
                    await socket.close()
            await until(lambda: proxy.worker.requests[-1].cancelled)
            await all_closed()
            assert counted(499) == before + 1


async def test_large_slow_and_broken_messages(model, http):
    limits = {"body_mb": 0.5, "receive_timeout": 1}
    async with stack(model, "Noon.", server={"http": http}, limits=limits) as proxy:
        async with opened(proxy) as socket:
            assert "limits.body_mb" in (await turn(socket, 600 * KB))["error"]["message"]
            await socket.send([bytes([byte]) for byte in create().encode()])
            assert (await ending(socket))["status"] == "completed"
            socket.transport.write(b"\x81\xff" + (2**60).to_bytes(8) + b"\0\0\0\0{")
            assert (await ending(socket))["status"] == 408
            assert await closing(socket) == 1008
        unmasked, not_utf8, reserved = b"\x81\x01x", b"\x81\x81\0\0\0\0\xff", b"\x83\x80\0\0\0\0"
        for frame, code in (unmasked, 1002), (not_utf8, 1007), (reserved, 1002):
            async with opened(proxy) as socket:
                socket.transport.write(frame)
                assert await closing(socket) == code
        await all_closed()


async def test_a_large_message_arrives_in_time_although_the_loop_is_busy(model, http):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    async with stack(model, server={"http": http}) as proxy, opened(proxy) as socket:
        counting = asyncio.create_task(count_turns())
        await socket.send("x" * 16_000 * KB)  # It returns when all but the buffers' part is read.
        counting.cancel()
        assert (await ending(socket))["status"] == 400
        assert turns < 1000


async def test_large_events_come_whole_and_in_order(model, http):
    async with stack(model, server={"http": http}) as proxy, opened(proxy, max_size=None) as socket:
        await socket.send(create(generate=False, instructions="🌊" * 600 * KB))
        events = [json.loads(await socket.recv()) for _ in range(3)]
        assert [each["sequence_number"] for each in events] == [0, 1, 2]
        assert {each["response"]["instructions"] for each in events} == {"🌊" * 600 * KB}


async def test_messages_wait_for_the_budget_of_bodies(model, http):
    held = Reply("Noon.", hold_at=1)
    tables = {"server": {"http": http}, "limits": {"in_flight_mb": 1}}
    async with stack(model, held, "Dusk.", **tables) as proxy, opened(proxy) as socket:
        first = asyncio.create_task(post(proxy, chat(400 * KB)))
        await held.held.wait()
        second = asyncio.create_task(turn(socket, 400 * KB))
        await waiting(1)
        held.release()
        assert ((await first)[0], (await second)["status"]) == (200, "completed")


async def test_a_client_that_floods_and_never_reads_is_held_back_and_dropped(model, http):
    tables = {"server": {"http": http}, "limits": {"send_timeout": 0.2}}
    async with stack(model, **tables) as proxy, opened(proxy) as socket:
        before = counted(200)
        socket.transport.pause_reading()
        message = create(generate=False, instructions="x" * 500 * KB)  # Three events repeat it.
        with pytest.raises(ConnectionClosed):
            async with asyncio.timeout(60):
                while True:
                    await socket.send(message)
                    await asyncio.sleep(0.005)
        await all_closed()
        assert counted(200) - before < 20


async def test_an_idle_connection_is_closed_and_an_old_one_is_told(model, http, monkeypatch):
    async with stack(model, server={"http": http}, limits={"idle_timeout": 1}) as proxy:
        async with opened(proxy) as socket:
            assert await closing(socket) == 1000
            assert "limits.idle_timeout" in socket.close_reason
        monkeypatch.setattr("proxy.server.websocket.LIFETIME", 0.1)
        async with opened(proxy) as socket:
            assert (await ending(socket))["error"]["code"] == "websocket_connection_limit_reached"
            assert await closing(socket) == 1000


async def test_each_turn_has_the_newest_configuration(model, http, tmp_path):
    def config(key, name):
        return f'[server]\nhttp = "{http}"\napi_keys = ["{key}"]\n' + models(
            model, worker, name=name
        )

    async with (
        ScriptedWorker(model, "One.", "Two.") as worker,
        following(tmp_path, config("key", "old")) as proxy,
        opened(proxy) as socket,
    ):
        first = await turn(socket)
        assert await proxy.reload(config("key", "new")) is None
        await until(lambda: proxy.service.current.gateway.models[0].ready)
        second = await turn(socket, previous_response_id=first["id"])
        assert (first["model"], second["model"]) == ("old", "new")
        assert "One." in worker.requests[-1].text
        assert await proxy.reload(config("other", "new")) is None
        assert (await turn(socket))["status"] == 401
        assert await closing(socket) == 1008


async def test_a_stop_lets_a_turn_finish_and_closes_every_connection(model, http, tmp_path):
    async def client():
        async with opened(proxy) as busy, opened(proxy) as idle, opened(proxy) as late:
            await busy.send(create())
            await until(lambda: proxy.service.current.responder.closed)
            assert (await turn(late))["error"]["code"] == "shutting_down"
            held.release()
            assert (await ending(busy))["status"] == "completed"
            return [await closing(each) for each in (busy, idle, late)]

    async with ScriptedWorker(model, held := Reply("Noon.", hold_at=1)) as worker:
        config = f'[server]\nhttp = "{http}"\nshutdown_timeout = 30\n' + models(model, worker)
        async with following(tmp_path, config) as proxy:
            codes = asyncio.create_task(client())
            await held.held.wait()
        assert await codes == [1012] * 3
