"""How connections end, and the size of what starts them, on both HTTP servers."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest
from prometheus_client import REGISTRY

from proxy.testing import Reply, ScriptedWorker
from tests.harness import ASK, chat_bytes, clients, eventually, model_table, server, stack
from tests.server.test_connection import HEALTH, connected, raw_post

pytestmark = pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])

WORDY = {"logprobs": True, "top_logprobs": 20}


@pytest.mark.parametrize("sent", [b"", HEALTH, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"])
async def test_a_connection_that_the_client_closed_is_closed(model, http, sent):
    async with stack(model, server={"http": http}) as proxy, connected(proxy) as (reader, writer):
        writer.write(sent)
        if sent:
            await reader.read(1)
        writer.write_eof()
        await asyncio.wait_for(reader.read(), 20)
        assert reader.at_eof()


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="it needs Linux")
@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_does_not_read_is_no_error_of_ours(model, http, stream, caplog):
    def count(status):
        labels = {"route": "/v1/responses", "status": status}
        return REGISTRY.get_sample_value("proxy_requests_total", labels) or 0

    async def dropped():
        return count("499") + count("200") > before

    before, failed = count("499") + count("200"), count("500")
    body = b'{"input": "Hi", "store": false, "stream": %b, "user": "%b"}'
    body %= b"true" if stream else b"false", b"x" * 6_000_000  # The reply repeats it.
    async with (
        stack(model, "Noon.", server={"http": http}, limits={"send_timeout": 0.2}) as proxy,
        connected(proxy) as (_, writer),
    ):
        writer.transport.pause_reading()
        writer.write(
            b"POST /v1/responses HTTP/1.1\r\nhost: localhost\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        await eventually(dropped)
        await asyncio.sleep(2)  # The kernel gives up a second later.
    assert count("500") == failed
    assert not caplog.records


async def test_a_hang_up_is_known_after_a_plugin_s_task_group_failed(
    model, http, tmp_path, monkeypatch, caplog
):
    """In Python 3.11 such a group leaves its task counted as being cancelled."""
    (tmp_path / "grouped.py").write_text(
        "import asyncio\n"
        "async def fail():\n"
        "    raise ValueError\n"
        "async def run(request, call_next):\n"
        "    try:\n"
        "        async with asyncio.TaskGroup() as group:\n"
        "            group.create_task(fail())\n"
        "    except* ValueError:\n"
        "        pass\n"
        "    return await call_next(request)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def gone():
        labels = {"route": "/v1/chat/completions", "status": "499"}
        return REGISTRY.get_sample_value("proxy_requests_total", labels) or 0

    async def counted():
        return gone() > before

    before, tables = gone(), {"server": {"http": http}, "plugins": [{"use": "grouped:run"}]}
    async with stack(model, Reply("High water", hold_at=4), **tables) as proxy:
        body = {"model": "m", "messages": ASK, "stream": True}
        async with proxy.http.post("/v1/chat/completions", json=body) as reply:
            await reply.content.readany()
        await eventually(counted)
    assert not caplog.records


async def test_requests_on_one_connection_share_no_context(model, http, tmp_path, monkeypatch):
    """And the connection is closed when it has been idle after them."""
    (tmp_path / "marking.py").write_text(
        "from contextvars import ContextVar\n"
        "MARK = ContextVar('mark', default='clean')\n"
        "async def run(request, call_next):\n"
        "    stream = await call_next(request)\n"
        "    stream.warnings.append(MARK.get())\n"
        "    MARK.set('used')\n"
        "    return stream\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tables = {"server": {"http": http}, "plugins": [{"use": "marking:run"}]}
    async with (
        stack(model, "One.", "Two.", limits={"idle_timeout": 2}, **tables) as proxy,
        connected(proxy) as (reader, writer),
    ):
        writer.write(chat_bytes({}) * 2)
        replies = await asyncio.wait_for(reader.read(), 60)
    assert replies.count(b"x-proxy-warning: clean") == 2


async def test_whole_headers_have_the_stated_limit(model, http):
    async with stack(model, server={"http": http}) as proxy:
        for size, statuses in (63_000, [b"200"]), (70_000, [b"431", b"400"]):
            async with connected(proxy) as (reader, writer):
                writer.write(HEALTH[:-2] + b"long: %b\r\n\r\n" % (b"x" * size))
                assert (await reader.readline()).split()[1] in statuses


async def test_warnings_fit_the_headers_that_nginx_takes(model, http, tmp_path, monkeypatch):
    (tmp_path / "wordy.py").write_text(
        "async def warn(request, call_next):\n"
        "    stream = await call_next(request)\n"
        "    stream.warnings.extend(f'{n}: ' + 'x' * 500 for n in range(20))\n"
        "    return stream\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tables = {"server": {"http": http}, "plugins": [{"use": "wordy:warn"}]}
    async with stack(model, "Noon.", "Noon.", **tables) as proxy:
        for stream in False, True:
            body = {"model": "m", "messages": ASK, "stream": stream}
            async with proxy.http.post("/v1/chat/completions", json=body) as reply:
                assert sum(len(name) + len(value) + 4 for name, value in reply.raw_headers) < 3000
                *shown, last = reply.headers.getall("x-proxy-warning")
                assert last.startswith(f"{20 - len(shown)} more")
                comments = (await reply.text()).count(": x-proxy-warning: ")
                assert comments == (20 - len(shown) if stream else 0)


async def test_a_stop_with_stuck_clients_logs_no_error(model, http, tmp_path):
    unread = Reply("x" * 6_000, per_chunk=100)
    async with ScriptedWorker(model, unread) as worker, AsyncExitStack() as held:
        config = f'[server]\nhttp = "{http}"\nshutdown_timeout = 0.1\n' + model_table(worker, model)
        served = await held.enter_async_context(server(tmp_path, config=config))
        proxy = await held.enter_async_context(clients(served.url, worker))
        await held.enter_async_context(connected(proxy))
        sender = await held.enter_async_context(raw_post(proxy, {}, withheld=1))
        await held.enter_async_context(raw_post(proxy, {"stream": True} | WORDY))
        await worker.received(1)
        lines = await served.stop()
        assert (await sender.readline()).startswith(b"HTTP/1.1 503")
    assert [line for line in lines if line["level"] == "error"] == []
