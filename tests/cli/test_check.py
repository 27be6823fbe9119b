"""`proxy check` fails where requests would."""

import pytest
from aiohttp import web

from proxy.cli.check import check
from proxy.config.load import validate
from proxy.testing import Reply, ScriptedWorker, write_model
from proxy.testing.script import Failure
from tests.harness import command
from tests.workers.engines.http_servers import HttpScript, SglangHttp, VllmHttp


@pytest.fixture
def checked(tmp_path, capsys):
    async def checked(*workers, tables=None, **keys):
        model = {"name": "m", "workers": [worker.url for worker in workers], **keys}
        code = await check(validate({"models": [model], **(tables or {})}, tmp_path))
        return code, capsys.readouterr().out

    return checked


async def test_each_worker_is_asked_for_one_token(model, checked):
    broken = Reply(refuse=500, message="no kernel image")
    async with (
        ScriptedWorker(model, "~") as good,
        ScriptedWorker(model, respond=lambda _: broken) as bad,
    ):
        code, out = await checked(bad, good)
    assert code == 1 and f"ok    worker {good.url}" in out
    assert f"FAIL  worker {bad.url}" in out and "a request gets 502" in out and "no kernel" in out
    assert [request.sampling.max_tokens for request in good.requests] == [1]


def no_grammars(request):
    return Reply(refuse=400, message="Failed to compile") if request.grammar else "Three"


@pytest.mark.parametrize(
    ("respond", "keys", "code", "words"),
    [
        (no_grammars, {}, 1, "Set grammar_backend"),
        (no_grammars, {"tables": {"middleware": {"constraints": {"enabled": False}}}}, 0, None),
        (lambda _: "Three", {}, 0, "did not keep to a grammar"),
        (lambda _: "Three", {"grammar_start": "after_reasoning"}, 0, None),
        (lambda _: Reply(refuse=429), {}, 0, "too busy"),
        (lambda _: "~", {"served_name": "smoll"}, 1, "not 'smoll'; check served_name"),
    ],
)
async def test_what_the_one_token_shows(model, checked, respond, keys, code, words):
    async with ScriptedWorker(model, respond=respond) as worker:
        status, out = await checked(worker, **keys)
    verdict = "FAIL " if code else "warn " if words else "ok   "
    assert status == code and f"{verdict} worker" in out and (words or "") in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"chat_template": "/elsewhere/t.jinja"}, "FAIL  model m: the worker's chat template"),
        ({"grammar_backend": "outlines"}, "is outlines, but grammars are written for guidance"),
    ],
)
async def test_flags_that_are_not_followed_fail(model, checked, flags, words):
    async with SglangHttp(model, "~") as first, SglangHttp(model, "~") as second:
        first.flags = {"grammar_backend": "llguidance"}
        second.flags = first.flags | flags
        code, out = await checked(
            *((second, first) if "chat_template" in flags else (first, second))
        )
    assert code == 1 and words in out


async def test_a_template_that_ignores_tools_is_a_warning(tmp_path, checked):
    model = write_model(tmp_path / "plain", template="{{ messages[0].content }}")
    async with ScriptedWorker(model, "~") as worker:
        code, out = await checked(worker)
    assert code == 0 and "warn  model m: a chat with tools gets 400" in out


class Upstream(HttpScript):
    def routes(self):
        return [web.post("/v1/chat/completions", self.chat)]

    async def chat(self, http):
        if (name := (await http.json())["model"]) != self.name:
            raise Failure(404, f"model {name!r} not found")
        return await self.stream(http, self.events())

    async def events(self):
        yield {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "length"}]}


@pytest.mark.parametrize(("name", "code"), [("smol", 0), ("smoll", 1)])
async def test_a_chat_upstream_must_know_the_name(model, checked, name, code):
    async with Upstream(model, name="smol") as worker:
        status, out = await checked(worker, served_name=name)
    assert status == code and ("smoll" in out) == bool(code)


@pytest.mark.parametrize(("name", "code"), [("smol", 0), ("gone", 1)])
async def test_one_of_several_listed_models_must_answer(model, checked, name, code):
    class Several(Upstream):
        async def models(self, _):
            return web.json_response({"data": [{"id": "embedder"}, {"id": "smol"}]})

    async with Several(model, name=name) as worker:
        status, out = await checked(worker, name="default")
    assert status == code and "serving embedder, smol" in out


async def test_a_workers_key_comes_from_a_flag_or_a_variable(model):
    class Locked(VllmHttp):
        """Like llama.cpp, it lists its models to anyone."""

        async def generate(self, http):
            if http.headers.get("authorization") != "Bearer s3cret":
                raise Failure(401, "invalid key")
            return await super().generate(http)

    async with Locked(model, "~") as worker:
        flags = "check", "--worker", worker.url, "--worker-key", "${KEY}"
        good, _, _ = await command(*flags, env={"KEY": "s3cret\n"})
        bad, out, errors = await command(*flags[:-1], "wr0ng")
    assert (good, bad) == (0, 1)
    assert "--worker-key" in out and "wr0ng" not in out + errors
