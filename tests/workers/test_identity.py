"""A worker that holds another vocabulary gets no request, whichever way that shows."""

import shutil

import openai
import pytest
from aiohttp import web

from proxy.testing import ScriptedWorker, running_proxy, write_model
from tests.harness import clients, command, eventually, server
from tests.workers.engines.grpc_servers import Trtllm
from tests.workers.engines.http_servers import VllmHttp


class Spelling(VllmHttp):
    """Its files are on another machine, so only `/detokenize` tells."""

    def routes(self):
        return [*super().routes(), web.post("/detokenize", self.detokenize)]

    async def detokenize(self, http):
        return web.json_response({"prompt": self.decode((await http.json())["tokens"])})

    async def models(self, _):
        card = {"id": self.name, "owned_by": "vllm", "root": "/elsewhere", "max_model_len": 4096}
        return web.json_response({"data": [card]})


KINDS = pytest.mark.parametrize("kind", [ScriptedWorker, VllmHttp, Spelling])


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """As many tokens as `model` has and the same end of turn, but other markers."""
    tokens = ("<tool_call>", "</tool_call>", "<think>", "</think>")
    return write_model(tmp_path_factory.mktemp("other"), tokens=tokens)


def settings(model, *workers, **pool):
    urls = [worker.url for worker in workers]
    return {"models": [{"name": "m", "workers": urls, "tokenizer": str(model), "pool": pool}]}


@KINDS
async def test_only_workers_with_the_models_vocabulary_get_requests(model, other, kind, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    async with (
        kind(other, respond=lambda _: "Wrong.") as wrong,
        kind(copy, respond=lambda _: "Right.") as right,
        running_proxy(settings(model, wrong, right)) as url,
        clients(url, right) as s,
    ):
        for turn in range(6):
            reply = await s.chat([{"role": "user", "content": str(turn)}])
            assert reply.choices[0].message.content == "Right."
    assert not wrong.requests


async def test_the_log_and_the_check_say_why_a_worker_is_out(model, other, tmp_path):
    async with ScriptedWorker(model, "~") as right, ScriptedWorker(other) as wrong:
        config = f'[[models]]\nname = "m"\nworkers = ["{right.url}", "{wrong.url}"]\n'
        async with server(tmp_path, config=config) as running:
            (line,) = [line for line in await running.stop() if "vocabulary differs" in str(line)]
        code, out, _ = await command("check", "--config", tmp_path / "proxy.toml")
    assert line["worker"] == wrong.url
    assert "'<tool_call>', not '<think>'" in line["reason"]
    assert code == 1
    assert f"FAIL  worker {wrong.url}: its vocabulary differs" in out
    assert f"ok    worker {right.url}" in out


@pytest.mark.parametrize("kind", [ScriptedWorker, Spelling])
async def test_a_worker_that_comes_back_as_another_model_stays_out(model, other, kind):
    async with (
        kind(model, respond=lambda _: "Right.") as worker,
        running_proxy(settings(model, worker, health_interval=0.05)) as url,
        clients(url, worker) as s,
    ):

        async def status():
            async with s.http.get("/ready") as reply:
                return reply.status

        async def out():
            return await status() == 503

        async def back():
            return await status() == 200

        await worker.stop()
        async with kind(other, respond=lambda _: "Wrong.", port=worker.port) as wrong:
            await eventually(out)
            with pytest.raises(openai.InternalServerError):
                await s.chat()
        assert not wrong.requests
        await worker.start()
        await eventually(back)
        assert (await s.chat()).choices[0].message.content == "Right."


@pytest.mark.parametrize("kind", [ScriptedWorker, VllmHttp, Spelling, Trtllm])
async def test_a_swap_between_two_health_checks_gets_no_request(model, other, kind):
    """TensorRT-LLM gives no evidence but the name of its model."""
    async with (
        kind(model, "Right.", name="org/right") as worker,
        running_proxy(settings(model, worker, health_interval=3600)) as url,
        clients(url, worker) as s,
    ):
        assert (await s.chat()).choices[0].message.content == "Right."
        await worker.stop()
        async with kind(other, "Wrong.", name="org/wrong", port=worker.port) as wrong:
            for _ in range(2):
                with pytest.raises(openai.InternalServerError):
                    await s.chat()
    assert not wrong.requests


async def test_a_worker_that_comes_back_with_other_flags_is_learned_anew(model):
    async with (
        Spelling(model, "One.") as worker,
        running_proxy(settings(model, worker, health_interval=3600)) as url,
        clients(url, worker) as s,
    ):
        await s.chat()
        await worker.stop()
        async with Spelling(model, "Two.", name="renamed", port=worker.port):
            assert (await s.chat()).choices[0].message.content == "Two."
