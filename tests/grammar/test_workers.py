"""What changes with the worker: its kinds of grammar, chat upstreams, and trial compilation."""

import asyncio
import json
from dataclasses import replace

import pytest

from proxy import ModelFacts
from proxy.config.middleware import MiddlewareSettings
from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError, InvalidRequest, WorkerFailed
from proxy.core.events import Finish, TextDelta, Usage
from proxy.core.items import Text
from proxy.core.request import Constraint, Thinking
from proxy.core.stream import Stream
from proxy.formats import Formats
from proxy.grammar.precompile import Precompiler
from proxy.middleware.constraints import Constrainer
from tests.grammar.oracle import Oracle
from tests.grammar.test_formats import (
    ANSWER,
    FULL,
    REGISTRY,
    assert_valid,
    constraints,
    read,
    request,
    write,
)

QWEN = Formats(REGISTRY.tool("qwen"), REGISTRY.reasoning("qwen3"))
UNTAGGED = frozenset(["json_schema", "json_object", "choice", "grammar"])
AS_JSON = json.dumps([{"name": "book", "arguments": FULL}, {"name": "now", "arguments": {}}])


async def test_a_model_without_a_call_format_thinks_and_then_calls_in_json():
    formats = Formats(None, QWEN.reasoning)
    grammar = await constraints(formats).grammar(request("<think>", mode="required"))
    output = f"Hm.</think>\n{AS_JSON}"
    assert Oracle(grammar).accepts(output)
    assert not Oracle(grammar).accepts(output.replace('"nights": 2', '"nights": 0'))
    assert_valid(read(formats, output, "<think>", grammar.tool_format).calls, output)


@pytest.mark.parametrize("name", ["qwen_xml", "harmony"])
async def test_a_worker_without_tags_gets_a_schema_for_forced_calls(name):
    formats = Formats(REGISTRY.tool(name))
    stage = constraints(formats, kinds=UNTAGGED)
    grammar = await stage.grammar(request(mode="required"))
    assert grammar.kind == "json_schema"
    assert Oracle(grammar).accepts(AS_JSON)
    assert_valid(read(formats, AS_JSON, tool_format=grammar.tool_format).calls, AS_JSON)
    assert not Oracle(await stage.grammar(request(mode="required", parallel=False))).accepts(
        AS_JSON
    )
    assert await stage.grammar(request(mode="none")) is None
    with pytest.raises(InvalidRequest, match="cannot enforce a regex"):
        await stage.grammar(request(constraint=Constraint("regex", "a", "regex")))
    with pytest.raises(InvalidRequest, match="cannot enforce"):
        await constraints(formats, kinds=frozenset()).grammar(request(mode="required"))


@pytest.mark.parametrize(
    "options",
    [{"grammar_backend": "guidance"}, {"grammar_backend": "outlines"}, {"kinds": UNTAGGED}],
)
def test_a_strict_level_that_cannot_be_served_fails_at_startup(options):
    with pytest.raises(ConfigError, match="strict_level = 'function' needs structural tags"):
        constraints(QWEN, level="function", **options)


async def test_a_call_may_follow_a_prefill_but_not_finish_one():
    def prefilled(text, **choice):
        return replace(request(text, **choice), items=(Text("assistant", text),), prefill=True)

    stage = constraints(QWEN)
    grammar = Oracle(await stage.grammar(prefilled("I will look.", mode="required")))
    assert grammar.accepts("\n" + write(QWEN, ("now", {})))
    assert not grammar.accepts(write(QWEN, ("now", {}), thought="Too late."))
    grammar = Oracle(await stage.grammar(prefilled("<think>So", tools=(), constraint=ANSWER)))
    assert grammar.accepts(' north.</think>{"quay": "north"}')
    with pytest.raises(InvalidRequest, match="cannot follow this prefill"):
        await stage.grammar(prefilled("<tool_call>", mode="required"))


async def test_a_chat_upstream_gets_no_grammar_but_its_output_is_checked():
    model = ModelSettings(name="m", workers=("http://127.0.0.1:1",))
    stage = Constrainer(MiddlewareSettings(), ModelFacts(model, Formats(), chat=True))

    async def run(output, constraint=ANSWER):
        async def events():
            yield [TextDelta(output), Finish("stop", Usage())]

        async def upstream(request):
            assert (request.grammar, request.constraint) == (None, constraint)
            return Stream(events())

        asked = replace(request(constraint=constraint), prompt=None)
        asked = replace(asked, thinking=Thinking(separate=False))
        return [batch async for batch in await stage(asked, upstream)]

    assert await run('<think>Hm.</think>{"quay": "north"}')
    assert await run("[1]", replace(ANSWER, value={"uniqueItems": True}))
    with pytest.raises(WorkerFailed, match="quay"):
        await run("{}")
    with pytest.raises(InvalidRequest, match="leads back to itself"):
        await run("{}", replace(ANSWER, value={"$ref": "#"}))


async def test_a_tag_that_hangs_the_compiler_costs_only_its_own_request():
    def tag(**piece):
        return json.dumps({"type": "structural_tag", "format": piece})

    keys = {f"p{at}": {"type": "integer"} for at in range(3000)}
    slow = {"properties": keys, "minProperties": 1000, "maxProperties": 2000}
    compiler = Precompiler(seconds=0.3)
    try:
        verdicts = await asyncio.gather(
            compiler.fault(tag(type="json_schema", json_schema=slow)),
            compiler.fault(tag(type="regex", pattern="(a")),
            compiler.fault(tag(type="regex", pattern="a")),
        )
    finally:
        await compiler.aclose()
    assert "more than 0.3 seconds" in verdicts[0]
    assert "parenthesis" in verdicts[1]
    assert verdicts[2] == ""
