"""SGLang's Rust server, with flags that only its HTTP side reports."""

import asyncio

import openai
import pytest

from tests import harness
from tests.engines import sglang, suite
from tests.engines.engine import SMALL, TEMPLATE, Engine

GRPC = Engine(
    {"workers": [sglang.GRPC], "chat_template": str(TEMPLATE), "grammar_backend": "guidance"},
    sglang.running,
)
LONG = {"max_tokens": 1900, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def process():
    flags = "--chat-template", TEMPLATE, "--grammar-backend=llguidance"
    limits = "--max-running-requests=1", "--max-queued-requests=1"
    with sglang.serving(SMALL, *flags, *limits, native=True) as process:
        yield process


@pytest.fixture
def engine(process):
    return Engine({"workers": [sglang.HTTP]}, sglang.running)


async def test_its_template_and_backend_are_followed_over_http(client):
    # The model's own template would make the prompt longer.
    assert (await suite.chat(client, suite.COUNT, max_tokens=1)).usage.prompt_tokens == 42
    await suite.check_call(client)
    await suite.check_schema(client)


async def test_the_check_finds_out_what_grpc_does_not_report(engine):
    code, out, _ = await harness.command("check", "--worker", sglang.GRPC)
    assert code == 1 and "Set grammar_backend" in out, out


async def test_a_salt_keeps_caches_apart(client):
    await suite.check_salt(client)
    async with GRPC.client() as over_grpc:
        await suite.check_salt(over_grpc)


async def test_grpc_reports_cached_tokens(engine):
    async with GRPC.client() as client:
        first = await suite.chat(client, suite.COUNT, max_tokens=1)
        second = await suite.chat(client, suite.COUNT, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


@pytest.mark.parametrize("url", [sglang.HTTP, sglang.GRPC])
async def test_the_check_refuses_a_name_that_is_not_served(engine, tmp_path, url):
    config = f'[[models]]\nname = "m"\nworkers = ["{url}"]\nserved_name = "demmo"\n'
    (tmp_path / "proxy.toml").write_text(config)
    code, out, _ = await harness.command("check", cwd=tmp_path)
    assert code == 1 and "not 'demmo'; check served_name" in out, out


@pytest.mark.parametrize("over_grpc", [False, True])
async def test_a_full_queue_is_a_429(engine, over_grpc):
    async with (GRPC if over_grpc else engine).client() as client:
        async with await suite.chat(client, suite.COUNT, **LONG):
            others = [asyncio.create_task(suite.chat(client, "Hi", max_tokens=1)) for _ in range(2)]
            with pytest.raises(openai.RateLimitError):
                await next(asyncio.as_completed(others))
        await asyncio.gather(*others, return_exceptions=True)
    await engine.until_running(0)


async def test_a_draining_server_leaves_the_pool(process):
    """It comes last, since it ends the engine."""
    async with GRPC.client() as client, await suite.chat(client, suite.COUNT, **LONG):
        process.terminate()

        async def out():
            try:
                await client.get(str(client.base_url.join("/ready")), cast_to=object)
            except openai.InternalServerError:
                return True

        await harness.eventually(out)
        assert await asyncio.to_thread(sglang.running) == 1
