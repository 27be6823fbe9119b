"""A server that lists several models."""

import asyncio
from contextlib import asynccontextmanager

import openai
import pytest

from proxy.testing import running_proxy
from tests.backends.test_chat import HI
from tests.backends.test_chat import upstream as upstream
from tests.harness import eventually

SMOL = {"id": "smol:latest", "owned_by": "library"}
BIG = {"id": "ann/big:8b", "owned_by": "ann"}


@pytest.fixture
def ollama(upstream):
    upstream.version, upstream.models = "0.24.0", [SMOL, BIG]
    return upstream


@asynccontextmanager
async def proxy(upstream, *others, wait=True, **options):
    model = {"name": "default", "workers": [upstream.url], "pool": {"health_interval": 0.05}}
    async with (
        running_proxy({"models": [model | options, *others]}, wait=wait) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
    ):

        async def reaches(name):
            await client.chat.completions.create(model=name, messages=HI)
            return upstream.bodies[-1]["model"]

        async def names():
            return [model.id async for model in client.models.list()]

        yield reaches, names


async def test_each_model_is_served_under_its_own_name(ollama):
    async with proxy(ollama) as (reaches, names):
        assert await names() == ["smol:latest", "ann/big:8b"]
        assert await reaches("smol") == await reaches("smol:latest") == "smol:latest"
        assert await reaches("ann/big:8b") == "ann/big:8b"
        ollama.replies.append((404, "model 'default' not found"))
        for name in "default", "ann/big":
            with pytest.raises(openai.NotFoundError, match=r"models are: .*ann/big:8b"):
                await reaches(name)


async def test_a_request_during_the_start_reaches_its_own_model(ollama):
    ollama.models = []
    async with proxy(ollama, wait=False) as (reaches, _):

        async def answer():
            asked = asyncio.create_task(reaches("ann/big:8b"))
            await asyncio.sleep(0.1)
            ollama.models = [SMOL, BIG]
            try:
                return await asked
            except openai.InternalServerError:  # A busy machine outlasts the request's patience.
                return None

        assert await eventually(answer) == "ann/big:8b"


async def test_models_come_and_go_and_the_default_stays(ollama):
    ollama.models = [SMOL]
    async with proxy(ollama) as (reaches, names):

        async def lists(name):
            return name in await names()

        assert await reaches("default") == await reaches("smol") == "smol:latest"
        ollama.models = [BIG, SMOL]
        await eventually(lambda: lists("ann/big:8b"))
        assert await reaches("ann/big:8b") == "ann/big:8b"
        assert await reaches("default") == "smol:latest"
        ollama.models = [SMOL, SMOL | {"id": "new:1b"}]
        await eventually(lambda: lists("new:1b"))
        with pytest.raises(openai.NotFoundError):
            await reaches("ann/big:8b")


async def test_a_table_of_its_own_wins(ollama):
    own = {"name": "smol:latest", "workers": [ollama.url], "served_name": "tuned"}
    async with proxy(ollama, own) as (reaches, names):
        assert await reaches("smol") == await reaches("smol:latest") == "tuned"
        assert await names() == ["smol:latest", "ann/big:8b"]


@pytest.mark.parametrize("chosen", [{"name": "smol"}, {"served_name": "smol"}])
async def test_an_operator_who_chose_a_model_serves_no_other(ollama, chosen):
    async with proxy(ollama, **chosen) as (reaches, _):
        assert await reaches(chosen.get("name", "default")) == "smol"
        with pytest.raises(openai.NotFoundError):
            await reaches("ann/big:8b")


async def test_any_upstream_may_list_several_and_have_its_own_default(upstream):
    upstream.models = [{"id": "a:latest", "owned_by": "them"}, {"id": "b", "owned_by": "them"}]
    async with proxy(upstream) as (reaches, names):
        assert await names() == ["a:latest", "b"]
        assert [await reaches(name) for name in ("b", "default")] == ["b", "default"]
        with pytest.raises(openai.NotFoundError):
            await reaches("a")


async def test_responses_needs_a_model_only_where_the_server_lists_several(ollama):
    async def respond():
        async with (
            running_proxy({"models": [{"name": "default", "workers": [ollama.url]}]}) as url,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
        ):
            return await client.responses.create(input="Hi", store=False)

    with pytest.raises(openai.BadRequestError, match="Name one of the models"):
        await respond()
    ollama.models = [SMOL]
    assert (await respond()).model == ollama.bodies[-1]["model"] == "smol:latest"
