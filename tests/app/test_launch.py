"""The proxy follows the files and flags that an engine reports, or says that it cannot."""

import json
from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from proxy.testing import ScriptedWorker, running_proxy, write_model
from proxy.testing.model import TEMPLATE
from tests.harness import TIDE, call, clients
from tests.workers.engines.grpc_servers import SglangGrpc
from tests.workers.engines.http_servers import SglangHttp, VllmHttp

PLAIN = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}{{ mood }}"
CALL = call("get_tide", port="Cork")
JSON = {"type": "json_object"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model whose own template has no tools."""
    return write_model(tmp_path_factory.mktemp("plain"), template=PLAIN)


@pytest.fixture
def template(tmp_path):
    (tmp_path / "tools.jinja").write_text("{{ mood }}/{{ depth }}" + TEMPLATE)
    return str(tmp_path / "tools.jinja")


@asynccontextmanager
async def serving(worker, flags=None, **keys):
    worker.flags = flags or {}
    async with worker:
        model = {"name": "m", "workers": [worker.url], **keys}
        settings = {"models": [model], "middleware": {"constraints": {"compile_seconds": 0}}}
        async with running_proxy(settings) as url, clients(url, worker) as s:
            yield s


async def called(s):
    reply = await s.chat(tools=[TIDE])
    return [each.function.name for each in reply.choices[0].message.tool_calls or []]


@pytest.mark.parametrize(("server", "own"), [(SglangHttp, 0), (SglangHttp, 1), (SglangGrpc, 0)])
async def test_the_engines_template_and_arguments_are_used(plain, template, server, own):
    arguments = {"mood": "calm", "depth": 3}
    flags = {"chat_template": template, "default_chat_template_kwargs": arguments}
    keys = {"chat_template_kwargs": {"mood": "rough"}} | ({"tokenizer": str(plain)} if own else {})
    async with serving(server(plain, CALL), flags, **keys) as s:
        assert await called(s) == ["get_tide"]
    assert s.worker.requests[0].text.startswith("rough/3<|im_start|>")


async def test_vllm_may_send_its_templates_text(plain):
    class Telling(VllmHttp):
        def routes(self):
            return [*super().routes(), web.get("/tokenizer_info", self.info)]

        async def info(self, _):
            return web.json_response({"chat_template": TEMPLATE})

    async with serving(Telling(plain, CALL)) as s:
        assert await called(s) == ["get_tide"]


async def test_a_configured_template_comes_first(plain, template):
    own = str(plain / "chat_template.jinja")
    async with serving(
        SglangHttp(plain, "Hi"), {"chat_template": template}, chat_template=own
    ) as s:
        await s.chat()
    assert s.worker.requests[0].text == "<|im_start|>When is high water?<|im_end|>"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("chatml", None, "chatml, is not a .jinja file"),
        ("elsewhere.jinja", None, "elsewhere.jinja, is not a .jinja file"),
        ("notes.txt", "private", "notes.txt, is not a .jinja file"),
        ("broken.jinja", "{% if %}", "are not used"),
    ],
)
async def test_a_template_that_cannot_be_followed_is_named(plain, tmp_path, name, text, cause):
    if text:
        (tmp_path / name).write_text(text)
    with capture_logs() as logs:
        async with serving(SglangHttp(plain, "Hi"), {"chat_template": str(tmp_path / name)}) as s:
            await s.chat()
    (line,) = [line for line in logs if line["event"] == "worker not followed"]
    assert cause in line["cause"] and "chat_template" in line["fix"]
    assert s.worker.requests[0].text == "<|im_start|>When is high water?<|im_end|>"


async def test_the_log_names_what_is_assumed_of_an_engine_that_tells_nothing(model):
    with capture_logs() as logs:
        async with serving(VllmHttp(model), grammar_backend="guidance"):
            pass
    (line,) = [line for line in logs if line["event"] == "worker's flags unknown"]
    assert line["defaults_used_for"] == ["chat_template", "chat_template_kwargs"]


@pytest.mark.parametrize(
    ("backend", "keys", "kind"),
    [
        ("xgrammar", {}, "structural_tag"),
        ("llguidance", {}, "json_schema"),
        ("outlines", {}, "json_schema"),
        ("newer", {}, "json_schema"),
        ("llguidance", {"grammar_backend": "xgrammar"}, "structural_tag"),
    ],
)
async def test_grammars_are_written_for_the_engines_backend(model, backend, keys, kind):
    async with serving(SglangHttp(model, "{}"), {"grammar_backend": backend}, **keys) as s:
        await s.chat(response_format=JSON)
    grammar = s.worker.requests[0].grammar
    assert grammar.kind == kind
    assert ("x-guidance" in grammar.value) == (backend == "llguidance" and not keys)


async def test_an_engine_without_a_backend_gets_no_constrained_request(model):
    async with serving(SglangHttp(model), {"grammar_backend": "none"}) as s:
        with pytest.raises(openai.BadRequestError, match="cannot enforce"):
            await s.chat(response_format=JSON)
    assert not s.worker.requests


async def test_a_template_for_tools_that_the_worker_does_not_send_is_read_here(tmp_path):
    model = write_model(tmp_path, template=PLAIN)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
    async with serving(ScriptedWorker(model, CALL)) as s:
        assert await called(s) == ["get_tide"]


@pytest.mark.parametrize(("folder", "name"), [("Qwen2.5-7B", "main"), ("main", "Qwen/Qwen2.5-7B")])
async def test_the_workers_names_are_evidence_of_its_format(tmp_path, folder, name):
    model = write_model(tmp_path / folder, template="{{ tools | tojson }}" + PLAIN)
    async with serving(ScriptedWorker(model, CALL, name=name)) as s:
        reply = await s.chat(tools=[TIDE])
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"port": "Cork"}
