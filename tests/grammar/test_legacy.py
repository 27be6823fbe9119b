"""The tags for xgrammar before 0.2.1. The engine tests run these on 0.1.32 itself."""

import json
from dataclasses import replace

import pytest

from proxy.core.request import Constraint, Tool
from proxy.formats import Formats
from proxy.grammar.wanted import Wanted, callees
from proxy.schema.document import levels
from proxy.testing import running_proxy
from tests.grammar.oracle import Oracle
from tests.grammar.test_formats import (
    ANSWER,
    FULL,
    LEAST,
    REGISTRY,
    constraints,
    request,
    write,
)
from tests.harness import TIDE, clients
from tests.workers.engines.grpc_servers import Trtllm

QWEN = Formats(REGISTRY.tool("qwen"), REGISTRY.reasoning("qwen3"))
NEWER = {"optional", "star", "repeat"}


def kinds(grammar):
    nodes = (x for level in levels(json.loads(grammar.value)) for x in level if isinstance(x, dict))
    return {node.get("type") for node in nodes}


async def legacy(formats, *args, **options):
    return await constraints(formats, grammar_dialect="legacy").grammar(request(*args, **options))


@pytest.mark.parametrize("name", ["qwen", "deepseek_v4", "harmony", "gemma4", "minimax_m3"])
@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_a_legacy_tag_takes_the_same_replies(name, mode):
    usual = (x for x in REGISTRY.reasonings if name in x.tools)
    formats = Formats(REGISTRY.tool(name), next(usual, QWEN.reasoning))
    grammar = await legacy(formats, mode=mode)
    assert not kinds(grammar) & NEWER
    oracle = Oracle(grammar)
    assert oracle.accepts(write(formats, ("book", FULL), ("now", {}), thought="Hm."))
    assert oracle.accepts(write(formats, *[("now", {})] * 40)) == (mode == "auto")
    assert not oracle.accepts(write(formats, ("now", {}), ("book", LEAST | {"nights": 31})))


async def test_the_rest_of_a_reply_is_legacy_too():
    wanted = Wanted(callees(request(), "auto"), (), True, True, None, "closed", False)
    stage = constraints(QWEN, grammar_dialect="legacy")
    grammar = await stage.grammar_for(replace(wanted, in_run=True, then_free=True))
    assert not kinds(grammar) & NEWER
    assert Oracle(grammar).accepts(write(QWEN, ("now", {})) + "Done." + write(QWEN, ("now", {})))


async def test_whitespace_is_bounded():
    oracle = Oracle(await legacy(Formats(), tools=(), constraint=ANSWER))
    assert oracle.accepts('{"quay":' + " " * 20 + '"north"}')
    assert not oracle.accepts('{"quay":' + " " * 21 + '"north"}')


async def test_a_long_length_is_left_to_the_final_check_with_a_warning():
    for most, held in ((3, True), (200, False)):
        schema = {"properties": {"a": {"type": "string", "maxLength": most}}}
        grammar = await legacy(QWEN, tools=(Tool("f", parameters=schema, strict=True),))
        assert bool(grammar.warnings) != held
        assert Oracle(grammar).accepts(write(QWEN, ("f", {"a": "x" * most})))
        assert Oracle(grammar).accepts(write(QWEN, ("f", {"a": "x" * (most + 1)}))) != held


async def test_a_clients_own_grammar_and_tag_keep_their_meaning():
    own = Constraint("grammar", 'root ::= r0 # [^a]{99}\nr0 ::= "a"', "grammar")
    assert Oracle(await legacy(QWEN, constraint=own)).accepts("a")
    structure = {"begin": "<n>", "schema": {"type": "integer", "multipleOf": 7}, "end": "</n>"}
    tag = Constraint("structural_tag", {"structures": [structure], "triggers": ["<n>"]}, "tag")
    oracle = Oracle(await legacy(Formats(), tools=(), constraint=tag))
    assert oracle.accepts("So <n>-91</n>.")
    assert not oracle.accepts("So <n>92</n>.")


@pytest.mark.parametrize("dialect", ["auto", "current"])
async def test_tensorrt_llm_gets_legacy_tags_unless_told_otherwise(model, dialect):
    async with Trtllm(model, write(QWEN, ("tide", {"port": "Hull"}))) as worker:
        entry = {"name": "m", "workers": [worker.url], "tokenizer": str(model)}
        settings = {"models": [entry | {"grammar_dialect": dialect}]}
        settings["middleware"] = {"constraints": {"compile_seconds": 0}}
        async with running_proxy(settings) as url, clients(url, worker) as p:
            reply = await p.chat(tools=[TIDE], tool_choice="required")
    assert reply.choices[0].message.tool_calls[0].function.name == "tide"
    assert bool(kinds(worker.requests[-1].grammar) & NEWER) == (dialect == "current")
