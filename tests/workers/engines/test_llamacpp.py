"""llama.cpp with nothing but GGUF files, alone and as a router."""

import asyncio
from contextlib import asynccontextmanager
from functools import cached_property

import openai
import pytest
from aiohttp import web

from proxy.app.gateway import Gateway
from proxy.config.settings import Settings
from proxy.testing import running_proxy, write_model
from proxy.testing.model import TEMPLATE
from proxy.testing.script import Failure
from tests.harness import ASK, TIDE, call, clients, eventually
from tests.model.ggufs import MARKERS, by_pieces, byte_level, write_gguf
from tests.model.models import CHATML, Served
from tests.workers.engines.http_servers import LlamaCpp

FALLBACK = (
    "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role + '\n' + message.content"
    " + '<|im_end|>\n' -}}\n{%- endfor -%}"
)
QUESTION = [{"role": "user", "content": "abc  he did 123"}]


class Server(LlamaCpp):
    """It tokenizes as `file` says, and reports `path` and `template`."""

    file = path = None
    template = TEMPLATE
    dumps = 0

    @cached_property
    def own(self):
        return Served(self.file).model.tokenizer

    def routes(self):
        return [
            *super().routes(),
            web.post("/tokenize", self.ids),
            web.post("/detokenize", self.text),
        ]

    async def props(self, _):
        told = {"model_path": str(self.path), "chat_template": self.template}
        ends = {"bos_token": "<s>", "eos_token": "</s>"} if self.own.vocab_size < 270 else {}
        told |= {"bos_token": "<|bos|>", "eos_token": "<|im_end|>"} | ends
        return web.json_response({"default_generation_settings": {"n_ctx": 2048}, **told})

    async def ids(self, http):
        body = await http.json()
        return web.json_response(
            {"tokens": self.own.encode(body["content"], framed=body["add_special"])}
        )

    async def text(self, http):
        return web.json_response({"content": self.own.decode((await http.json())["tokens"])})

    async def generate(self, http):
        if (await http.json())["n_probs"] < self.own.vocab_size:
            return await super().generate(http)
        self.dumps += 1
        return await self.stream(http, self.every_token(), done=False)

    async def every_token(self):
        def shown(id):
            return [] if id in self.own.special_ids else [*self.own.token_bytes(id)]

        odds = [{"id": id, "bytes": shown(id)} for id in reversed(range(self.own.vocab_size))]
        yield {"content": "a", "completion_probabilities": [{"id": 97, "top_logprobs": odds}]}


@asynccontextmanager
async def serving(folder, vocabulary, *replies, kind=Server, **attributes):
    # The script writes its replies with a tokenizer of its own, whose markers have the same ids.
    tokens = [*(f"<{n}>" for n in range(7)), *MARKERS]
    worker = kind(write_model(folder / "script", tokens=tokens), *replies)
    worker.file = worker.path = write_gguf(folder / "m.gguf", vocabulary)
    vars(worker).update(attributes)
    async with worker:
        yield worker


@asynccontextmanager
async def proxied(worker, **model):
    settings = {"models": [{"name": "default", "workers": [worker.url], **model}]}
    async with running_proxy(settings) as url, clients(url, worker) as proxy:
        yield proxy


async def refusal(worker, **model):
    gateway = Gateway(Settings(models=[{"name": "m", "workers": [worker.url], **model}]))
    async with gateway.running():
        return str(await gateway.failure)


def ask(proxy, model="default", messages=QUESTION, **options):
    return proxy.client.chat.completions.create(model=model, messages=messages, **options)


@pytest.mark.parametrize("far", [False, True], ids=["here", "elsewhere"])
@pytest.mark.parametrize("vocabulary", [byte_level(), by_pieces()], ids=["bytes", "pieces"])
async def test_the_prompt_has_the_servers_own_ids(tmp_path, vocabulary, far):
    path = {"path": "models/m.gguf"} if far else {}
    async with serving(tmp_path, vocabulary, "Yes", template=CHATML, **path) as worker:
        async with proxied(worker) as proxy:
            assert (await ask(proxy)).choices[0].message.content == "Yes"
    text = "<|im_start|>user\nabc  he did 123<|im_end|>\n<|im_start|>assistant\n"
    assert worker.requests[0].ids == worker.own.encode(text, framed=True)
    assert worker.dumps == far


@pytest.mark.parametrize("reported", [TEMPLATE, FALLBACK], ids=["own", "fallback"])
async def test_calls_and_thoughts_are_read(tmp_path, reported):
    reply = "<think>Hm.</think>" + call("get_tide", port="Cork")
    async with serving(tmp_path, byte_level(), reply, template=reported) as worker:
        async with proxied(worker) as proxy:
            message = (await ask(proxy, messages=ASK, tools=[TIDE])).choices[0].message
    assert message.reasoning_content == "Hm." and message.tool_calls[0].function.name == "get_tide"


@pytest.mark.parametrize("named", ["qwen2", "newer"])
async def test_the_server_decides_how_text_is_split(tmp_path, named):
    other = write_gguf(tmp_path / "other.gguf", byte_level(pre=named))
    model = {"tokenizer": str(other)} if named == "qwen2" else {}
    async with serving(tmp_path, byte_level(), "Yes", path=other, template="") as worker:
        async with proxied(worker, **model) as proxy:
            await ask(proxy)
    assert byte_level()["tokens"].index("123") in worker.requests[0].ids


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (byte_level(merges=["1 2"]), "the worker cuts a text into ['or', 'l'"),
        (by_pieces(), "the worker has another vocabulary"),
    ],
)
async def test_a_tokenizer_that_cannot_be_followed_stops_the_start(tmp_path, other, why):
    path = write_gguf(tmp_path / "other.gguf", other)
    async with serving(tmp_path, byte_level(), path=path) as worker:
        message = await refusal(worker)
    assert f"cannot follow the tokenizer of {path}: {why}" in message and "`tokenizer`" in message


class Router(Server):
    """It keeps one model loaded: the last that any request named."""

    names = ("small", "big one")
    checks = 0

    @cached_property
    def loads(self):
        return []

    @web.middleware
    async def errors(self, http, handler):
        async def routed(http):
            name = (await http.json() if http.method == "POST" else http.query).get("model")
            if name is None and http.path == "/props":
                return web.json_response({"role": "router", "model_path": "none"})
            if http.path not in ("/health", "/v1/models"):
                if name not in self.names:
                    raise Failure(400, "model name is missing from the request")
                self.loads.extend({name} - {*self.loads[-1:]})
                self.template = f"{name}: {CHATML}"
            return await handler(http)

        return await super().errors(http, routed)

    async def models(self, _):
        self.checks += 1

        def card(name):
            loaded = [name] == self.loads[-1:]
            port = str(len(self.loads) * loaded)
            status = {"value": "loaded" if loaded else "unloaded", "args": ["--port", port]}
            told = {"status": status} | ({"meta": {"n_vocab": 271}} if loaded else {})
            return {"id": name, "aliases": [name.upper()], "owned_by": "llamacpp", **told}

        response = web.json_response({"data": [*map(card, self.names)]})
        response.force_close()  # So the proxy doubts the worker, and examines it at each check.
        return response


async def test_a_routers_models_are_loaded_only_for_requests(tmp_path):
    async with serving(tmp_path, byte_level(), *"123", kind=Router) as router:
        async with proxied(router, pool={"health_interval": 0.02}) as proxy:
            assert [model.id async for model in proxy.client.models.list()] == [*router.names]
            assert not router.loads
            for name in "small", "BIG ONE", "small":
                await ask(proxy, name)
                enough = router.checks + 10
                await eventually(lambda enough=enough: asyncio.sleep(0, router.checks > enough))
            with pytest.raises(openai.NotFoundError, match="big one"):
                await ask(proxy, "default")
    assert router.loads == ["small", "big one", "small"]
    assert [
        router.own.decode(sent.ids).partition(":")[0] for sent in router.requests
    ] == router.loads


@pytest.mark.parametrize(
    ("names", "model"),
    [
        (("only",), {}),
        (("only",), {"name": "m"}),
        (("first", "only"), {"name": "only"}),
        (("first", "only"), {"served_name": "ONLY"}),
    ],
)
async def test_one_model_of_a_router_is_chosen_by_name(tmp_path, names, model):
    async with serving(tmp_path, byte_level(), "Yes", kind=Router, names=names) as router:
        async with proxied(router, **model) as proxy:
            await ask(proxy, model.get("name", "default"))
    assert router.loads == ["only"]


async def test_a_name_that_the_router_lacks_keeps_it_out(tmp_path):
    async with serving(tmp_path, byte_level(), kind=Router) as router:
        gateway = Gateway(Settings(models=[{"name": "smoll", "workers": [router.url]}]))
        async with gateway.running():
            [status] = await gateway.models[0].pool.status()
    assert status.error == "The router has small, big one, and not 'smoll'; check served_name."
