"""Aliases with a `*`."""

import openai
import pytest

from proxy.testing import ScriptedWorker, running_proxy, write_model
from tests.harness import ASK


async def test_a_pattern_answers_to_many_names(tmp_path):
    folder = write_model(tmp_path)
    async with (
        ScriptedWorker(folder, respond=lambda _: "big") as big,
        ScriptedWorker(folder, respond=lambda _: "small") as small,
    ):
        models = [
            {"name": name, "aliases": aliases, "workers": [worker.url], "tokenizer": str(folder)}
            for name, aliases, worker in (
                ("big", ["claude-*", "claude-haiku-1", "o?[1m]*"], big),
                ("small", ["claude-*haiku*"], small),
            )
        ]
        callers = [
            {"name": "ann", "api_keys": ["a"]},
            {"name": "bo", "api_keys": ["b"], "models": ["big"]},
        ]
        async with (
            running_proxy({"models": models, "callers": callers}) as url,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="a") as ann,
        ):
            bo = ann.with_options(api_key="b")

            async def served(client, name):
                reply = await client.chat.completions.create(model=name, messages=ASK)
                assert reply.model == (await client.models.retrieve(name)).id == name
                return reply.choices[0].message.content

            assert await served(ann, "claude-sonnet-5") == await served(bo, "claude-x") == "big"
            assert await served(ann, "claude-3-haiku-2") == "small"
            assert await served(ann, "claude-haiku-1") == await served(ann, "o?[1m]x") == "big"
            for client, name in (ann, "my-claude-5"), (ann, "o31"), (bo, "claude-haiku-2"):
                with pytest.raises(openai.NotFoundError):
                    await served(client, name)
                with pytest.raises(openai.NotFoundError):
                    await client.models.retrieve(name)
            listed = [model.id for model in (await ann.models.list()).data]
            assert listed == ["big", "claude-haiku-1", "small"]
