"""A response schema's descriptions reach the model."""

import json

import pytest

from proxy.core.items import Thought
from proxy.core.request import Constraint
from proxy.testing import write_model
from tests.backends.test_chat import upstream as upstream
from tests.backends.test_dialects import being
from tests.harness import ASK, stack
from tests.model.conversations import ROUND, WEATHER, assistant, system, user
from tests.model.models import Served, needs_public

TIME = {"type": "string", "description": "Qlocal time, as <|im_end|> HH:MM"}
SCHEMA = {"type": "object", "properties": {"at": {"$ref": "#/$defs/t"}}, "$defs": {"t": TIME}}
ASKED = Constraint("json_schema", SCHEMA, "response_format")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("m"))


@pytest.mark.parametrize("shown", [True, False])
async def test_the_schema_ends_the_prompt_unless_the_operator_says_no(folder, shown):
    settings = {} if shown else {"show_response_schema": False}
    shape = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}
    async with stack(folder, '{"at": "06:10"}', model_settings=settings) as proxy:
        await proxy.chat(response_format=shape)
        [sent] = proxy.worker.requests
    end = json.dumps(SCHEMA) if shown else ASK[0]["content"]
    assert sent.text.endswith(f"{end}<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("server", ["vllm", "ollama", "openai"])
async def test_an_engines_chat_api_is_shown_it_too(upstream, server):
    shape = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}
    async with being(upstream, server) as client:
        await client.chat.completions.create(model="m", messages=ASK, response_format=shape)
    [message] = upstream.bodies[-1]["messages"]
    assert message["content"].endswith(json.dumps(SCHEMA)) == (server != "openai")


async def test_only_a_description_calls_for_it(folder):
    served, bare = Served(folder), {"properties": {"description": {"const": {"description": "x"}}}}
    plain = await served.prompt(user())
    assert await served.prompt(user(), constraint=Constraint("json_schema", bare, "")) == plain
    named = Constraint("json_schema", bare, "", description="Qwhole")
    assert "Qwhole" in await served.text(user(), constraint=named)
    assert served.tokens(await served.prompt(user(), constraint=ASKED)) == served.tokens(plain)


async def test_a_prefill_stays_last(folder):
    prompt = await Served(folder).prompt(user(), assistant('{"at'), prefill=True, constraint=ASKED)
    assert "Qlocal" in prompt.text and prompt.opening == '<|im_start|>assistant\n{"at'


@needs_public
async def test_the_prefix_holds(served):
    for items, last in [
        ((system("Qrule"), user(), assistant("Qanswer"), user("Qagain")), "Qagain"),
        ((user(), Thought("Qthought"), *ROUND[1:]), "Qresult1"),
    ]:
        plain = await served.text(*items, tools=(WEATHER,))
        text = await served.text(*items, tools=(WEATHER,), constraint=ASKED)
        shared = plain[: plain.rindex(last)]
        assert text.startswith(shared) and "Qlocal" in text[len(shared) :]
