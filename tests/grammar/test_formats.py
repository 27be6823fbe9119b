"""Every format's tag, in real xgrammar, against what the format writes and the scanner reads."""

import json
import random
from dataclasses import replace

import pytest

from proxy import ModelFacts
from proxy.config.formats import FormatsSettings
from proxy.config.middleware import MiddlewareSettings
from proxy.config.models import ModelSettings
from proxy.core.events import CallEnd, Span, TextDelta, ThoughtDelta
from proxy.core.items import Call, Turn
from proxy.core.request import Constraint, Prompt, Request, Tool, ToolChoice
from proxy.formats import Formats, Registry
from proxy.formats.pattern import fill
from proxy.middleware.constraints import Constrainer
from proxy.schema.validation import violation
from tests.formats.reading import take_recoveries
from tests.grammar.oracle import DIALECT, Oracle

DECLARED = {
    "own_json": {"block": ("<<call>>", "<</call>>"), "name_key": "tool"},
    "own_tags": {"syntax": "parameters", "head": "<do {name}>", "tail": "</do>"}
    | {"parameter": ("<arg {key}>", "</arg>\n")},
}
REGISTRY = Registry(FormatsSettings(tools=DECLARED))
KINDS = frozenset(["json_schema", "json_object", "regex", "choice", "grammar", "structural_tag"])
BERTH = {
    "type": "object",
    "properties": {"quay": {"enum": ["north", "south"]}, "metres": {"type": "integer"}},
    "required": ["quay"],
}
BOOK = Tool(
    "book",
    parameters={
        "type": "object",
        "properties": {
            "note": {"type": "string"},
            "nights": {"type": "integer", "minimum": 1, "maximum": 30},
            "side": {"enum": ["port", "starboard"]},
            "power": {"type": "boolean"},
            "berths": {"type": "array", "items": {"$ref": "#/$defs/Berth"}, "maxItems": 2},
            "crew": {"type": ["integer", "null"]},
        },
        "required": ["nights", "side"],
        "$defs": {"Berth": BERTH},
    },
    strict=True,
)
NOW = Tool("now")
LOOSE = Tool("search", parameters={"properties": {"q": {"type": "string"}}, "required": ["q"]})
TOOLS = (BOOK, NOW, LOOSE)
FULL = {"note": 'a "b"\nit\'s <é>', "nights": 2, "side": "port", "power": True}
FULL |= {"berths": [{"quay": "north", "metres": 9}, {"quay": "south"}], "crew": None}
LEAST = {"nights": 30, "side": "starboard"}
WRONG = [
    ("boot", LEAST),
    ("book", LEAST | {"nights": "two"}),
    ("book", LEAST | {"nights": 31}),
    ("book", LEAST | {"side": "aft"}),
    ("book", LEAST | {"berths": [{"metres": 9}]}),
    ("book", {"nights": 2}),
    ("now", {"zone": "UTC"}),
]
ANSWER = Constraint("json_schema", BERTH, "response_format")


def constraints(formats, *, kinds=KINDS, gate=None, level="auto", **model):
    toggles = MiddlewareSettings(constraints={"strict_level": level, "max_calls": 3})
    settings = ModelSettings(name="m", workers=("grpc://127.0.0.1:1",), **model)
    facts = ModelFacts(settings, formats, False, None, kinds, gate, DIALECT)
    return Constrainer(toggles, facts)


def request(opening="", tools=TOOLS, constraint=None, **choice):
    asked = Request("r", "m", tools=tools, tool_choice=ToolChoice(**choice), constraint=constraint)
    return replace(asked, prompt=Prompt((), opening=opening))


async def oracle(formats, *args, **options):
    return Oracle(await constraints(formats).grammar(request(*args, **options)))


def write(formats, *calls, thought="", text=""):
    listed = tuple(Call("a1B2c3D4e", name, json.dumps(arguments)) for name, arguments in calls)
    return formats.write(Turn(thought, text, listed))


def read(formats, output, opening="", tool_format=None):
    scanner = formats.scanner(opening, TOOLS, tool_format=tool_format)
    events = []
    for event in scanner.feed(output) + scanner.finish(cut=False):
        events += event.events if isinstance(event, Span) else [event]
    return Turn(
        "".join(event.text for event in events if isinstance(event, ThoughtDelta)),
        "".join(event.text for event in events if isinstance(event, TextDelta)),
        tuple(event.call for event in events if isinstance(event, CallEnd)),
    )


def assert_valid(calls, output):
    schemas = {"book": BOOK.parameters, "now": {"maxProperties": 0}, "search": LOOSE.parameters}
    assert calls, output
    for call in calls:
        assert violation(schemas[call.name], call.arguments) is None, output


@pytest.fixture(params=REGISTRY.tools, ids=lambda tool: tool.name)
def formats(request):
    """Each tool format, with the reasoning format that it comes with."""
    usual = (x for x in REGISTRY.reasonings if request.param.name in x.tools)
    return Formats(request.param, next(usual, REGISTRY.reasoning("qwen3")))


async def test_a_required_call_is_valid_and_in_the_models_own_syntax(formats):
    grammar = await oracle(formats, mode="required")
    calls = [("book", FULL), ("now", {}), ("search", {"q": "tide"})]
    assert grammar.accepts(write(formats, ("book", LEAST)))
    assert grammar.accepts(write(formats, *calls, thought="Hm."))
    assert not grammar.accepts(write(formats, *calls, ("now", {}))), "more than max_calls"
    assert not grammar.accepts(write(formats, text="No."))
    assert not grammar.accepts("")
    for call in [*WRONG, ("search", {})]:
        assert not grammar.accepts(write(formats, call)), call


async def test_output_drawn_from_the_grammar_reads_back_as_valid_calls(formats):
    opening = formats.reasoning.open + formats.reasoning.close
    grammar, rng = await oracle(formats, opening, mode="required"), random.Random(4)
    markup = formats.tool.syntax.templates[-1:]
    closers = [fill(template, key=key) for template in markup for key in ("note", "q")]
    for _ in range(6):
        output = grammar.draw(rng, closers=closers)
        take_recoveries()
        turn = read(formats, output, opening)
        assert not take_recoveries(), output
        assert_valid(turn.calls, output)
        assert not turn.text.strip(), output


async def test_a_named_choice_ends_after_one_call_to_that_tool(formats):
    grammar = await oracle(formats, mode="required", names=("now",), parallel=False)
    assert grammar.accepts(write(formats, ("now", {})))
    assert not grammar.accepts(write(formats, ("now", {}), ("now", {})))
    assert not grammar.accepts(write(formats, ("book", LEAST)))


async def test_under_auto_text_is_free_and_only_strict_tools_are_bound(formats):
    grammar = await oracle(formats)
    assert grammar.accepts(write(formats, text='Use functools, [1] or {"name": "Ann"}.'))
    assert grammar.accepts(write(formats, ("book", FULL), thought="Hm.", text="Booking. "))
    assert grammar.accepts(write(formats, ("search", {"other": [1, {"a": "b"}], "q": 1.5})))
    for call in WRONG[0 if formats.tool.marked else 1 :]:  # Unmarked, a wrong name is just text.
        assert not grammar.accepts(write(formats, call)), call


async def test_none_forbids_the_opener(formats):
    assert not (await oracle(formats, mode="none")).accepts(write(formats, ("now", {})))
    grammar = await constraints(formats).grammar(request(mode="none", tools=()))
    if not formats.tool.openers:
        assert grammar is None
        return
    assert Oracle(grammar).accepts(write(formats, thought="Hm.", text="No."))
    marked = next(x for x in (formats.tool, *formats.tool.variants) if x.marked)
    assert not Oracle(grammar).accepts(write(Formats(marked), ("now", {})))


async def test_with_a_response_format_the_reply_is_a_call_or_the_answer(formats):
    grammar = await oracle(formats, tools=(NOW,), constraint=ANSWER)
    assert grammar.accepts(write(formats, ("now", {}), thought="Hm."))
    assert grammar.accepts(write(formats, text='{"quay": "north"}', thought="Hm."))
    assert not grammar.accepts(write(formats, text='{"quay": "west"}'))
    assert not grammar.accepts(write(formats, text="North."))


@pytest.mark.parametrize("reasoning", REGISTRY.reasonings, ids=lambda reasoning: reasoning.name)
async def test_the_model_thinks_first_from_wherever_the_prompt_leaves_it(reasoning):
    formats = Formats(None, reasoning)
    answer = write(formats, text='{"quay": "north"}')
    undecided = write(formats, thought="Hm.", text='{"quay": "north"}')
    outputs = {"": undecided, reasoning.open: undecided.removeprefix(reasoning.open)}
    outputs[reasoning.open + reasoning.close] = answer
    for opening, output in outputs.items():
        grammar = await oracle(formats, opening, tools=(), constraint=ANSWER)
        assert grammar.accepts(output)
        assert grammar.accepts(answer) == (opening != reasoning.open)
        assert grammar.accepts(undecided) == (opening != reasoning.open + reasoning.close)
        drawn = grammar.draw(random.Random(2), output.removesuffix(answer))
        assert violation(BERTH, read(formats, drawn, opening).text) is None, drawn
    for gated in (
        constraints(formats, gate="after_reasoning"),
        constraints(formats, gate="first_token", grammar_start="after_reasoning"),
    ):
        grammar = Oracle(await gated.grammar(request(reasoning.open, (), ANSWER)))
        assert grammar.accepts(undecided.partition(reasoning.close)[2])
        assert not grammar.accepts(outputs[reasoning.open]), "the worker has seen the close"


RICH = {
    "day": ({"type": "string", "format": "date"}, "2026-01-31", "soon"),
    "code": ({"type": "string", "pattern": "^[A-Z]{2}$"}, "GB", "Britain"),
    "tag": ({"type": "string", "minLength": 2, "maxLength": 3}, "ab", "abcd"),
    "counts": (
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {"a": 1},
        {"a": "x"},
    ),
    "pair": ({"prefixItems": [{"type": "integer"}] * 2, "items": False}, [1, 2], [1, 2, 3]),
    "some": ({"type": "array", "items": {"type": "integer"}, "minItems": 2}, [1, 2, 3], [1]),
    "-n": ({"type": "number"}, 1.5, "x"),
}


@pytest.mark.parametrize("name", ["qwen_xml", "deepseek32", "kimi_k3", "gemma4", "minimax_m3"])
async def test_syntaxes_without_json_strings_keep_to_richer_schemas(name):
    formats = Formats(REGISTRY.tool(name))
    properties = {key: schema for key, (schema, _, _) in RICH.items()}
    schema = {"properties": properties, "additionalProperties": {"type": "boolean"}}
    grammar = await oracle(formats, tools=(Tool("f", parameters=schema, strict=True),))
    good = {key: value for key, (_, value, _) in RICH.items()}
    assert grammar.accepts(write(formats, ("f", good | {"days": True})))
    assert not grammar.accepts(write(formats, ("f", {"day": True})))
    assert not grammar.accepts(write(formats, ("f", {"days": "x"})))
    for key, (_, _, bad) in RICH.items():
        assert not grammar.accepts(write(formats, ("f", {key: bad}))), key


@pytest.mark.parametrize("name", ["qwen", "qwen_xml", "pythonic", "gemma4", "minimax_m3"])
async def test_a_recursive_tool_that_is_not_strict_is_never_refused(name):
    formats = Formats(REGISTRY.tool(name))
    schema = {"type": "object", "properties": {key: {"$ref": "#"} for key in "abcdefgh"}}
    grammar = await oracle(formats, tools=(Tool("f", parameters=schema),), mode="required")
    assert grammar.accepts(write(formats, ("f", {"a": {"b": {}}})))
