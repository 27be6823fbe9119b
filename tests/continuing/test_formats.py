"""Each way to continue, in every format."""

import asyncio
import json
from itertools import product

import pytest_asyncio

from proxy.core.items import Call, Turn
from proxy.testing import Reply, running_proxy
from tests.api.rig import shared_loop
from tests.continuing.test_repair import calls
from tests.continuing.writer import UNCOMPILED, at_every_cut, written
from tests.formats.reading import REGISTRY, paired
from tests.formats.test_served import TEMPLATE, model_of
from tests.grammar.oracle import Oracle
from tests.harness import TIDE, clients, tool
from tests.workers.engines.http_servers import VllmHttp

pytestmark = shared_loop
PAIRS = {tool.name: paired(tool) for tool in REGISTRY.tools}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def proxy(tmp_path_factory):
    """One model for each tool format, under its name. A prompt is the question and `Reply:`."""
    model = model_of(tmp_path_factory.mktemp("model"), special=True)
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("[0]", "[-1]"))
    # There are thousands of leases, and one over HTTP is the cheapest.
    async with VllmHttp(model) as worker:
        patient = dict.fromkeys(("health_interval", "health_timeout", "resume_timeout"), 600)
        pool = {"resumes": 1000, "connect_timeout": 600} | patient
        shared = {
            "workers": [worker.url],
            "protocol": "vllm",
            "tokenizer": str(model),
            "pool": pool,
        }
        models = [
            {"name": name, "tool_format": name, "reasoning_format": pair.reasoning.name} | shared
            for name, pair in PAIRS.items()
        ]
        middleware = UNCOMPILED | {"tool_calls": {"repair": True}}
        async with running_proxy({"models": models, "middleware": middleware}) as url:
            async with clients(url, worker) as proxy:
                yield proxy


async def test_no_cut_shows_in_any_format(proxy):
    turn = Turn("é.", "So.", (Call("a1B2c3D4e", "go", '{"to": "🌊"}'),))

    async def check(name):
        # With logprobs no call is held for repair, so its deltas cross the cuts too.
        body = {"model": name, "tools": [tool("go", to={"type": "string"})], "logprobs": True}
        said = await at_every_cut(proxy, PAIRS[name].write(turn), "Reply:", **body)
        assert (said["reasoning_content"], said["finish"]) == ("é.", "tool_calls"), name
        assert json.loads(said["calls"][0].removeprefix("go")) == {"to": "🌊"}, name

    await asyncio.gather(*map(check, PAIRS))


async def test_every_format_closes_its_own_way(proxy):
    for name, pair in PAIRS.items():
        output = pair.write(Turn("x" * 200, "Noon."))
        proxy.worker.queue(
            Reply(output, per_chunk=50), output.partition("x" + pair.reasoning.close)[2]
        )
        reply = await proxy.chat(extra_body={"model": name, "thinking_token_budget": 40})
        assert reply.choices[0].message.reasoning_content.count("x") < 45, name
        assert reply.choices[0].message.reasoning_content.endswith("I will answer now."), name
        assert reply.choices[0].message.content == "Noon.", name


async def test_every_format_keeps_the_good_calls_and_can_write_the_rest(proxy):
    ports = ["Cork", "Cóbh", "Sligo"]
    good = [Call("a1B2c3D4e", "get_tide", json.dumps({"port": port})) for port in ports]
    broken = Call("a1B2c3D4e", "get_tide", '{"harbour": "x"}')
    for (name, pair), place in product(PAIRS.items(), (0, 1)):
        bad = [*good[:place], broken, *good[place + 1 :]]
        count = 1 if name == "harmony" else 3  # There, the end of a call ends the turn.
        if place >= count:
            continue
        right, wrong = (pair.write(Turn("Hm.", "So.", tuple(x[:count]))) for x in (good, bad))

        def respond(received, right=right, wrong=wrong):
            done = written(received, "Reply:")
            return Reply(right.removeprefix(done) if done else wrong, per_chunk=37)

        proxy.worker.respond = respond
        reply = await proxy.chat(tools=[TIDE], extra_body={"model": name})
        assert calls(reply) == [("get_tide", {"port": port}) for port in ports[:count]], name
        assert reply.choices[0].message.content == "So.", name
        again = proxy.worker.requests[-1]
        done, grammar = written(again, "Reply:"), Oracle(again.grammar)
        assert right.startswith(done), name
        assert done.count("Cork") == place, name
        rest = right.removeprefix(done)
        assert grammar.accepts(rest) or grammar.accepts(rest.removesuffix("<|call|>")), name
        assert not grammar.accepts(wrong.removeprefix(done)), name
