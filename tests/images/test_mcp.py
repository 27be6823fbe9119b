"""Images in the results of MCP tools."""

import json
import re
import sys
from dataclasses import replace

import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.testing import ScriptedWorker, running_proxy
from tests.api.rig import assistant, shared_loop, user
from tests.api.test_attachments import post
from tests.backends import test_chat as chat
from tests.harness import ROOT, call
from tests.images.pictures import BLUE, RED, png, uri
from tests.images.seeing import PLACE, SeeingWorker, vision_model

CHAT = "chat/completions"
ALICE, BOB = ({"authorization": f"Bearer {name}"} for name in ("alice", "bob"))
SHOTS = [uri(png(colour, 4)) for colour in (RED, BLUE)]
LABEL = f"[image: image/png, {len(png(RED, 4))} bytes, not shown]"
CAMERA = {
    "command": sys.executable,
    "args": ["-c", "from tests.images.camera_server import server; server.run()"],
    "cwd": str(ROOT),
    "attach": "always",
    "required": True,
}
pytestmark = shared_loop


async def censor(run, call_next):
    result = await call_next(run)
    if "x-censor" not in run.caller.headers:
        return result
    return replace(result, text=re.sub(r"\[image.*", "[censored]", result.text, count=1))


class Studio:
    def __init__(self, url, seeing, blind, upstream):
        self.url, self.seeing, self.blind, self.upstream = url, seeing, blind, upstream

    async def ask(self, history, api=CHAT, headers=ALICE, **fields):
        status, warnings, reply = await post(self.url, api, history, headers, **fields)
        assert status == 200, reply
        return warnings, reply

    def assert_grew(self):
        *_, before, last = self.seeing.requests
        seen = before.ids + before.output
        assert last.ids[: len(seen)] == seen


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def studio(tmp_path_factory):
    folder = vision_model(tmp_path_factory.mktemp("vision"), context_length=30_000)
    upstream, app = chat.Upstream(), web.Application()
    app.router.add_get("/v1/models", upstream.list_models)
    app.router.add_post("/v1/chat/completions", upstream.answer)
    async with (
        SeeingWorker(folder) as seeing,
        ScriptedWorker(folder) as blind,
        TestServer(app, host="127.0.0.1") as server,
    ):
        models = [
            {"name": name, "workers": [worker.url], "tokenizer": str(folder)}
            for name, worker in [("m", seeing), ("blind", blind)]
        ]
        hosted = {"workers": [f"http://127.0.0.1:{server.port}/v1"], "protocol": "chat"}
        models += [
            hosted | {"name": "unsure"},
            hosted | {"name": "sure", "images": {"enabled": True}},
        ]
        settings = {
            "server": {"api_keys": ["alice", "bob"]},
            "limits": {"body_mb": 0.04},
            "models": models,
            "plugins": [{"use": f"{__name__}:censor", "before": "tool"}],
            "mcp": {"servers": {"camera": CAMERA}},
        }
        async with running_proxy(settings) as url:
            yield Studio(url, seeing, blind, upstream)


async def test_a_model_that_sees_gets_them_then_and_later(studio):
    seeing = studio.seeing
    seeing.queue(call("snap"), "Red and blue.", "Yes.")
    warnings, reply = await studio.ask([user("Snap.")])
    assert (warnings, seeing.images[-1]) == ("", SHOTS)
    assert f"bytes]{PLACE}and\n[resource camera://b: image/png" in seeing.prompt
    assert f"bytes]{PLACE}[audio: audio/wav, 3 bytes, not shown]" in seeing.prompt
    assert reply["usage"]["prompt_tokens"] == sum(len(x.ids) for x in seeing.requests[-2:])
    assert SHOTS[0][-40:] not in str(reply)
    studio.assert_grew()

    await studio.ask([user("Snap."), assistant("Red and blue."), user("Sure?")])
    assert seeing.images[-1] == SHOTS
    studio.assert_grew()


async def test_a_history_that_shows_the_call_gets_them_for_its_own_caller(studio):
    studio.seeing.queue(call("snap"), "Two.", "Yes.", "No.")
    _, reply = await studio.ask([user("How many?")], "responses", store=False)
    history = [user("How many?"), *reply["output"], user("Sure?")]
    assert '"mcp_call"' in json.dumps(history)
    await studio.ask(history, "responses")
    assert studio.seeing.images[-1] == SHOTS
    studio.assert_grew()

    warnings, _ = await studio.ask(history, "responses", BOB)
    assert studio.seeing.images[-1] == [] and LABEL in studio.seeing.prompt
    assert "not shown" in warnings


async def test_a_plugin_withholds_one_by_its_label(studio):
    studio.seeing.queue(call("snap"), "Blue.", call("film", frames=2, size=99), "Nothing.")
    await studio.ask([user("Censored.")], headers=ALICE | {"x-censor": "1"})
    assert studio.seeing.images[-1] == SHOTS[1:] and "[censored]\nand" in studio.seeing.prompt
    # There is no telling which of two with one label it meant.
    await studio.ask([user("Alike.")], headers=ALICE | {"x-censor": "1"})
    assert studio.seeing.images[-1] == []


async def test_a_request_holds_no_more_than_a_client_could_send(studio):
    films = [call("film", frames=1, size=size) for size in (*range(7000, 7006), 40_000)]
    studio.seeing.queue(*films, "Done.", call("film", frames=40, size=99), "Done.")
    await studio.ask([user("Watch.")])
    assert [*map(len, studio.seeing.images[-7:])] == [1, 2, 3, 4, 2, 3, 3]
    assert "40000 bytes, not shown]" in studio.seeing.prompt
    studio.assert_grew()
    await studio.ask([user("Faster.")])
    assert (len(studio.seeing.images[-1]), studio.seeing.prompt.count("not shown")) == (32, 8)


async def test_a_blind_model_gets_their_labels(studio):
    studio.blind.queue(call("snap"), "No idea.")
    warnings, _ = await studio.ask([user("Snap.")], model="blind")
    assert not warnings and f"{LABEL}\nand\n" in studio.blind.requests[-1].text


@pytest.mark.parametrize("model", ["unsure", "sure"])
async def test_a_chat_upstream_gets_them_if_it_is_said_to_see(studio, model):
    studio.upstream.replies = [[chat.call(0, "snap", "{}", "c"), *chat.ending("tool_calls")]]
    await studio.ask([user("Snap.")], model=model)
    sent = json.dumps(studio.upstream.bodies[-1]["messages"][-1])
    assert (SHOTS[0] in sent, LABEL in sent) == (model == "sure", model == "unsure")
