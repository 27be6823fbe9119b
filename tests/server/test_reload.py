import asyncio
import gc
import json
import os
import re
import ssl
import weakref

import aiohttp
import openai
import pytest
import trustme

from proxy.server import reload
from proxy.testing import Reply, ScriptedWorker
from tests.backends.test_chat import upstream as upstream
from tests.harness import ASK, call, clients, free_port
from tests.server.reloading import following, mcp_server, models, text_of, until
from tests.telemetry.test_metrics import scrape, value


def noon(_):
    return "Noon."


def keys(*names):
    return f"[server]\napi_keys = {json.dumps(names)}\n"


async def said(proxy, **options):
    return (await proxy.chat(**options)).choices[0].message.content


async def test_a_stream_outlives_its_key_its_model_and_its_worker(model, tmp_path):
    held = Reply("High water", hold_at=4)
    async with (
        ScriptedWorker(model, held) as old,
        ScriptedWorker(model, respond=noon) as new,
        following(tmp_path, keys("key") + models(model, old)) as served,
        clients(served.url, old) as proxy,
    ):
        stream = await proxy.chat(stream=True)
        changed = models(model, new, more="sampling.temperature = 0.25")
        assert await served.reload(keys("next") + changed) is None
        with pytest.raises(openai.AuthenticationError):
            await proxy.chat()
        proxy.client.api_key = "next"
        assert await said(proxy) == "Noon."
        assert new.requests[0].sampling.temperature == 0.25
        held.release()
        assert await text_of(stream) == "High water"


async def test_workers_come_and_go_and_the_model_keeps_its_caches_and_its_limit(model, tmp_path):
    def listing(*workers, more=""):
        return models(model, *workers, more=f"pool = {{ max_active = 2, max_queued = 0 }}\n{more}")

    async def misses():
        return value(await scrape(proxy), "proxy_cache_lookups_total", result="miss")

    first, second = Reply("High water", hold_at=4), Reply("Low water", hold_at=4)
    ask = {"messages": [{"role": "user", "content": "When is high water? " * 100}]}
    ask["response_format"] = {"type": "json_object"}
    async with (
        ScriptedWorker(model, "{}", "{}", first) as one,
        ScriptedWorker(model, second, respond=lambda _: "{}") as two,
        following(
            tmp_path, (quick := "middleware.constraints.compile_seconds = 0\n") + listing(one)
        ) as served,
        clients(served.url, one) as proxy,
    ):
        cold = await misses()
        await proxy.chat(**ask)
        warm = await misses()
        await proxy.chat(**ask)
        again = await misses() - warm
        assert again < warm - cold
        streams = [await proxy.chat(stream=True)]

        assert await served.reload(quick + listing(one, two, more='aliases = ["also"]')) is None
        pool = served.service.current.gateway.models[0].pool
        assert [worker.error for worker in await pool.status()] == [None, None]
        streams.append(await proxy.chat(stream=True))
        with pytest.raises(openai.RateLimitError):
            await proxy.chat()
        assert [each.id async for each in proxy.client.models.list()] == ["m", "also"]

        assert await served.reload(quick + listing(two)) is None
        assert one.url not in await scrape(proxy)
        first.release(), second.release()
        assert [await text_of(each) for each in streams] == ["High water", "Low water"]
        before = await misses()
        await proxy.chat(**ask)
        assert await misses() - before == again
        assert (len(one.requests), len(two.requests)) == (3, 2)


async def test_a_reload_follows_a_worker_that_came_back_as_another_model(model, tmp_path):
    async with ScriptedWorker(model, respond=noon, name="old") as worker:
        config = f'[[models]]\nname = "default"\nworkers = ["{worker.url}"]\n'
        config += "pool.health_interval = 0.05"
        async with following(tmp_path, config) as served, clients(served.url, worker) as proxy:
            [known] = served.service.current.gateway.models[0].pool.workers
            assert await served.reload(config) is None
            assert [each.id async for each in proxy.client.models.list()] == ["old", "default"]
            await worker.stop()
            worker.name = "m"
            await worker.start()
            await until(lambda: known.error is None and known.info.model == "m")
            assert await served.reload(config) is None
            assert await said(proxy) == "Noon."


async def test_the_models_that_a_server_lists_stay_open(upstream, tmp_path):
    async def opened():
        await proxy.client.chat.completions.create(model="big", messages=ASK)
        assert upstream.bodies[-1]["model"] == "big"
        return served.service.current.gateway.catalog.opened["big"].backend

    upstream.models = [{"id": "small"}, {"id": "big"}]
    config = f'[[models]]\nname = "default"\nworkers = ["{upstream.url}"]\n'
    async with following(tmp_path, config) as served, clients(served.url, None) as proxy:
        first = await opened()
        assert await served.reload(keys("key") + config) is None
        assert await opened() is first
        assert await served.reload(keys("key") + config + "sampling.top_p = 0.5") is None
        assert await opened() is not first
        assert upstream.bodies[-1]["top_p"] == 0.5


async def test_a_file_that_waits_for_its_worker_is_tried_again(model, tmp_path, monkeypatch):
    monkeypatch.setattr(reload, "RETRY_SECONDS", (0.05, 0.05))
    async with (
        ScriptedWorker(model) as old,
        ScriptedWorker(model, "Noon.") as new,
        following(tmp_path, models(model, old), watch=0.01) as served,
        clients(served.url, old) as proxy,
    ):
        await new.stop()
        assert "would stop serving" in await served.reload(models(model, new))
        await new.start()
        await until(lambda: served.reloader.last.error is None)
        assert await said(proxy) == "Noon."


async def test_a_bad_file_changes_nothing(model, tmp_path):
    (tmp_path / "broken.py").write_text("raise SystemExit('no')")
    (tmp_path / "empty").write_text("")
    async with ScriptedWorker(model, respond=noon) as worker:
        good, other = models(model, worker), keys("other")
        dead = good.replace(worker.url, f"grpc://127.0.0.1:{free_port()}")
        faults = {
            "is not valid TOML": other + "[[models]\n",
            "server.api_key: unknown key": '[server]\napi_key = "other"\n' + good,
            "would remove every API key": good,
            "holds no key": other + 'api_key_files = ["empty"]\n' + good,
            "plugins[0]: cannot load": other + good + '[[plugins]]\nuse = "broken.py:it"',
            "the chat template": other + good + 'chat_template = "empty"',
            "model 'm' would stop serving: worker grpc://": other + dead,
            "the required MCP server gone": other
            + good
            + '[mcp.servers.gone]\ncommand = "./none"\nrequired = true',
        }
        async with (
            following(tmp_path, keys("key") + good) as served,
            clients(served.url, worker) as proxy,
        ):
            for words, text in faults.items():
                assert words in await served.reload(text)
                assert await said(proxy) == "Noon."
            page = await scrape(proxy)
            assert value(page, "proxy_config_applied") == 0
            assert value(page, "proxy_worker_healthy", worker=worker.url) == 1
            assert 'server="gone"' not in page
            assert await served.reload("server.allow_unauthenticated = true\n" + good) is None
            assert value(await scrape(proxy), "proxy_config_applied") == 1


async def test_a_swapped_volume_applies_the_files_that_differ(model, tmp_path):
    """Kubernetes writes a new folder, and points the link `..data` at it."""

    def mount(name, **files):
        (tmp_path / name).mkdir()
        for file, text in files.items():
            (tmp_path / name / file).write_text(text)
            if not (tmp_path / file).is_symlink():
                (tmp_path / file).symlink_to(f"..data/{file}")
        (tmp_path / "..new").symlink_to(name)
        os.replace(tmp_path / "..new", tmp_path / "..data")

    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    async with ScriptedWorker(model, respond=noon) as worker:
        config = 'server.api_key_files = ["keys"]\n'
        config += models(model, worker, more='chat_template = "chat"')
        files = {"proxy.toml": config, "keys": "key", "chat": template}
        mount("..1", **files)
        async with following(tmp_path, watch=0.01) as served, clients(served.url, worker) as proxy:
            backend = served.service.current.gateway.models[0].backend
            files["keys"] = proxy.client.api_key = "next"
            assert await served.after(lambda: mount("..2", **files)) is None
            assert await said(proxy) == "Noon."
            assert served.service.current.gateway.models[0].backend is backend

            assert "no file" in await served.after((tmp_path / "..2/chat").unlink)
            files["chat"] = "Ahoy. " + template
            assert await served.after(lambda: mount("..3", **files)) is None
            await proxy.chat()
            assert worker.requests[-1].text == "Ahoy. When is high water?"


async def test_an_mcp_server_runs_on_until_it_changes_and_its_last_request_ends(model, tmp_path):
    async def pid_of(tool):
        worker.queue(call(tool), "Done.")
        await proxy.chat()
        return re.findall(r"pid=(\d+);", worker.requests[-1].text)

    def alive(pid):
        try:
            return os.kill(int(pid), 0) is None
        except ProcessLookupError:
            return False

    async with ScriptedWorker(model) as worker:
        base = models(model, worker)
        async with (
            following(tmp_path, base + mcp_server("a", "required = true")) as served,
            clients(served.url, worker) as proxy,
        ):
            [a] = await pid_of("a")
            assert await served.reload(base + mcp_server("a") + mcp_server("b")) is None
            [b] = await pid_of("b")
            denied = mcp_server("a", 'deny = ["a"]')
            assert await served.reload(base + denied + mcp_server("b")) is None
            assert await pid_of("a") == []

            worker.queue(held := Reply("Well." + call("b"), hold_at=2))
            stream = await proxy.chat(stream=True)
            assert await served.reload(base + mcp_server("a")) is None
            assert await pid_of("a") == [a]
            worker.queue("Done.")
            held.release()
            assert (await text_of(stream)).endswith("Done.")
            assert f"pid={b};" in worker.requests[-1].text
            await until(lambda: not alive(b))
            assert 'up{server="b"' not in await scrape(proxy)
    assert not alive(a)


COUNTER = """
import itertools
from pathlib import Path
from pydantic import BaseModel

class Count:
    class Settings(BaseModel):
        word: str

    def __init__(self, settings, context):
        self.word, self.context, self.own = settings.word, context, itertools.count(1)
        self.kept = context.keep("count", lambda: itertools.count(1))

    async def __aenter__(self):
        self.note("+")

    async def __aexit__(self, *_):
        self.note("-")

    def note(self, sign):
        with Path(__file__).with_name("life").open("a") as file:
            file.write(sign + self.word)

    async def __call__(self, request, call_next):
        stream = await call_next(request)
        seen = self.context.config.limits.n, *self.context.models
        stream.warnings.append(f"v1 {self.word} {next(self.own)} {next(self.kept)} {seen}")
        return stream
"""


async def test_a_plugin_is_kept_until_its_table_or_its_file_changes(model, tmp_path):
    async def told():
        reply = await proxy.client.chat.completions.with_raw_response.create(
            model="m", messages=ASK
        )
        return reply.headers.get("x-proxy-warning")

    def config(word, n, more=""):
        plugin = f'[[plugins]]\nuse = "count.py:Count"\nsettings.word = "{word}"\n'
        return f"limits.n = {n}\n" + models(model, worker, more=more) + plugin

    (tmp_path / "count.py").write_text(COUNTER)
    async with (
        ScriptedWorker(model, respond=noon) as worker,
        following(tmp_path, config("a", 1)) as served,
        clients(served.url, worker) as proxy,
    ):
        assert await told() == "v1 a 1 1 (1, 'm')"
        assert await served.reload(config("a", 2, 'aliases = ["x"]')) is None
        assert await told() == "v1 a 2 2 (2, 'm', 'x')"
        assert await served.reload(config("b", 2)) is None
        assert await told() == "v1 b 1 3 (2, 'm')"
        (tmp_path / "count.py").write_text(COUNTER.replace("v1", "v2"))
        assert await served.after(served.reloader.ask) is None
        assert await told() == "v2 b 1 4 (2, 'm')"
        assert await served.reload(models(model, worker)) is None
        assert await told() is None
        await until(lambda: (tmp_path / "life").read_text() == "+a+b-a+b-b-b")


@pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])
async def test_a_new_certificate_serves_new_connections(model, tmp_path, http):
    def issue():
        authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(trust)
        trust.set_alpn_protocols(["h2", "http/1.1"] if len(issued) else ["http/1.1"])
        issued.append(authority.issue_cert("127.0.0.1"))
        issued[-1].private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
        return trust

    async def shake(trust):
        _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=trust)
        chosen = writer.get_extra_info("ssl_object").selected_alpn_protocol()
        writer.transport.abort()
        return chosen

    issued, held = [], Reply("High water", hold_at=4)
    old = issue()
    config = f'[server]\nhttp = "{http}"\ncert_file = "tls.pem"\nkey_file = "tls.pem"\n'
    async with (
        ScriptedWorker(model, held) as worker,
        following(tmp_path, config + models(model, worker)) as served,
        aiohttp.ClientSession(served.url) as client,
    ):
        port = int(served.url.rpartition(":")[2])
        body = {"model": "m", "messages": ASK, "stream": True}
        stream = await client.post("/v1/chat/completions", json=body, ssl=old)
        (tmp_path / "tls.pem").write_text("half a file")
        assert "a PEM certificate" in await served.after(served.reloader.ask)
        await shake(old)
        new = issue()
        assert await served.after(served.reloader.ask) is None
        assert await shake(new) == ("h2" if http == "hypercorn" else None)
        with pytest.raises(ssl.SSLCertVerificationError):
            await shake(old)
        held.release()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")


async def test_reloads_under_load_fail_no_request_and_leave_nothing_behind(model, tmp_path):
    async def ask():
        while len(gateways) < 12:
            assert await text_of(await proxy.chat(stream=True)) == "Noon."

    def left():
        gc.collect()
        now = served.service.current.gateway.models[0].model.tokenizer
        return [each for each in (*gateways, *tokenizers) if each() not in (None, now)]

    async with (
        ScriptedWorker(model, respond=lambda _: Reply("Noon.", pace=0.01)) as one,
        ScriptedWorker(model, respond=lambda _: Reply("Noon.", pace=0.01)) as two,
        following(tmp_path, models(model, one)) as served,
        clients(served.url, one) as proxy,
    ):
        gateways, tokenizers = [], []
        async with asyncio.TaskGroup() as load:
            for _ in range(3):
                load.create_task(ask())
            for turn in range(12):
                gateways.append(weakref.ref(served.service.current.gateway))
                tokenizers.append(weakref.ref(gateways[-1]().models[0].model.tokenizer))
                workers = [(one, two), (two,), (one,)][turn % 3]
                table = models(model, *workers, more=f"sampling.top_k = {1 + turn // 4}")
                assert await served.reload(keys("key", str(turn)) + table) is None
        await until(lambda: not left())
