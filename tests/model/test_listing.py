"""Whatever a tool's schema says reaches the prompt, whichever template lists it."""

import json
import random
import re
from enum import Enum
from itertools import count

import pytest
from pydantic import BaseModel, Field

from proxy.core.request import Request, Tool
from proxy.core.stream import replay
from tests.model.conversations import user
from tests.model.models import CHATML, SHARED, Served, needs_public, write_model

FACT = re.compile(r"Q\d+x|77\d+7")
# Templates take these names for keywords, or for methods of a dictionary.
AWKWARD = ("type", "description", "properties", "items", "required", "title", "default")


def random_tool(seed):
    """Each name, text and number in it is found nowhere else."""
    dice, numbers, defs = random.Random(seed), count(), {}

    def word():
        return f"Q{next(numbers)}x"

    def number():
        return int(f"77{next(numbers)}7")

    def reference(depth):
        name = f"Model{next(numbers)}"
        defs[name] = {}
        defs[name] = schema(depth)
        return {"$ref": f"#/$defs/{name}"}

    def record(depth):
        names = [word(), dice.choice([word(), *AWKWARD])]
        properties = {name: schema(depth) for name in names}
        return {"type": "object", "properties": properties, "required": names[:1]}

    def schema(depth):
        plain = [
            lambda: {"type": "string", "enum": [word(), word(), word()]},
            lambda: {"type": "integer", "enum": [number(), number()], "default": number()},
            lambda: {"type": ["string", "null"], "pattern": word(), "format": word()},
            lambda: {"type": "number", "minimum": number(), "examples": [number()]},
            lambda: {"const": word(), "title": f"The {word()}"},
        ]
        nested = [
            lambda: record(depth - 1),
            lambda: reference(depth - 1),
            lambda: {"type": "array", "items": schema(depth - 1), "maxItems": number()},
            lambda: {"type": "array", "prefixItems": [schema(depth - 1), schema(0)]},
            lambda: {"anyOf": [reference(depth - 1), {"type": "null"}]},
            lambda: {dice.choice(["anyOf", "oneOf", "allOf"]): [record(depth - 1), schema(0)]},
            lambda: {"type": "object", "additionalProperties": schema(depth - 1)},
            lambda: {"type": "array", "items": {"$ref": "#"}},
        ]
        made = dice.choice(nested + plain[:2] if depth else plain)()
        return made | {"description": word()} if dice.random() < 0.5 else made

    root = record(2) | dice.choice([{}, {"description": word()}, {"anyOf": [record(0)]}])
    return Tool("sail", dice.choice([word(), None]), root | ({"$defs": defs} if defs else {}))


async def check_nothing_is_lost(served, seeds=range(12)):
    for tool in map(random_tool, seeds):
        text = await served.text(user(), tools=(tool,))
        assert not {*FACT.findall(repr(tool))} - {*FACT.findall(text)}, (tool, text)


@needs_public
async def test_no_public_template_loses_part_of_a_tool(served):
    await check_nothing_is_lost(served)


@pytest.mark.parametrize("path", sorted(SHARED.glob("unread/*.jinja")), ids=lambda path: path.stem)
async def test_nor_does_one_of_the_rarer_ones(tmp_path, path):
    await check_nothing_is_lost(Served(write_model(tmp_path, path.read_text(), bos_token="<s>")))


@pytest.mark.parametrize(
    "shown",
    ["{{ f.description }}", "{{ f.description }} {{ f.parameters.properties | join(' ') }}"],
)
async def test_nor_does_one_that_prints_next_to_nothing(tmp_path, shown):
    listing = "{% for t in tools or [] %}{% set f = t.function %}{{ f.name }} " + shown
    await check_nothing_is_lost(Served(write_model(tmp_path, listing + "{% endfor %}" + CHATML)))


async def test_a_template_that_prints_only_names_gets_a_warning(tmp_path):
    async def worker(request):
        return replay([])

    names = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    served = Served(write_model(tmp_path, names + CHATML), tool_format="qwen")
    stream = await served.stage(Request("r", "m", (user(),), tools=(random_tool(0),)), worker)
    assert stream.warnings == [
        "the chat template drops the descriptions, and maybe parameters, of sail"
    ]


class Unit(Enum):
    KNOTS = "knots"
    KMH = "kmh"


class Port(BaseModel):
    harbour: str = Field(description="As on the chart")


class Voyage(BaseModel):
    home: Port
    unit: Unit
    days: int = Field(le=9)


@needs_public
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt-oss", ['unit: "knots" | "kmh"', "home: {\nharbour:", '{"maximum": 9}\ndays: number']),
        ("gemma-4", ['enum:[<|"|>knots', 'harbour:{description:<|"|>As on the chart<|"|>']),
    ],
)
async def test_references_come_out_in_the_templates_own_notation(public, name, parts):
    text = await public(name).text(user(), tools=(Tool("sail", "Go", Voyage.model_json_schema()),))
    assert all(part in text for part in parts) and "$ref" not in text, text


@needs_public
@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder"])
async def test_a_template_that_shows_references_keeps_them(public, name):
    schema = Voyage.model_json_schema()
    text = await public(name).text(user(), tools=(Tool("sail", "Go", schema),))
    assert json.dumps(schema["$defs"]) in text and "Schema:" not in text


@needs_public
async def test_references_that_multiply_are_not_all_inlined(public):
    def level(n):
        below = {"$ref": f"#/$defs/{n + 1}"}
        return {"type": "object", "properties": {f"p{at}": below for at in range(20)}}

    defs = {str(n): level(n) for n in range(1, 7)} | {"7": {"const": "Qdeepest"}}
    tool = Tool("sail", "Go", level(0) | {"$defs": defs})
    text = await public("gpt-oss").text(user(), tools=(tool,))
    assert "Qdeepest" in text and len(text) < 200_000
