"""SGLang's Rust server, with flags that only its HTTP side reports."""

import pytest

from tests import harness
from tests.engines import sglang, suite
from tests.engines.engine import SMALL, TEMPLATE, Engine

OVER_GRPC = {"workers": [sglang.GRPC], "chat_template": str(TEMPLATE)}


@pytest.fixture(scope="module")
def engine():
    flags = "--chat-template", TEMPLATE, "--grammar-backend=llguidance"
    with sglang.serving(SMALL, *flags, native=True):
        yield Engine({"workers": [sglang.HTTP]}, sglang.running)


async def test_its_template_and_backend_are_followed_over_http(client):
    await suite.check_call(client)
    await suite.check_schema(client)


async def test_the_check_finds_out_what_grpc_does_not_report(engine):
    code, out, _ = await harness.command("check", "--worker", sglang.GRPC)
    assert code == 1 and "Set grammar_backend" in out and "set chat_template" in out, out


async def test_grpc_reports_cached_tokens(engine):
    async with Engine(
        OVER_GRPC | {"grammar_backend": "guidance"}, sglang.running
    ).client() as client:
        first = await suite.chat(client, suite.COUNT, max_tokens=1)
        second = await suite.chat(client, suite.COUNT, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


@pytest.mark.parametrize("url", [sglang.HTTP, sglang.GRPC])
async def test_the_check_refuses_a_name_that_is_not_served(engine, tmp_path, url):
    config = f'[[models]]\nname = "m"\nworkers = ["{url}"]\nserved_name = "demmo"\n'
    (tmp_path / "proxy.toml").write_text(config)
    code, out, _ = await harness.command("check", cwd=tmp_path)
    assert code == 1 and "not 'demmo'; check served_name" in out, out
