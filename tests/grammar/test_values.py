"""Values as rules: their size, their depth, and the ranges of numbers."""

import random
import re
from decimal import Decimal

import pytest

from proxy.core.request import Tool
from proxy.formats import Formats
from proxy.grammar.numbers import numbers
from tests.grammar.oracle import Oracle
from tests.grammar.test_formats import REGISTRY, constraints, request, write

LITERAL = pytest.mark.parametrize("name", ["gemma4", "pythonic"])


async def grammar_for(formats, schema):
    tools = (Tool("f", parameters=schema, strict=True),)
    return await constraints(formats).grammar(request(tools=tools, mode="required"))


def nested(depth):
    inner = {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}
    return {"type": "object", "properties": {f"z{depth}": inner, f"a{depth}": {"type": "integer"}}}


def shared(depth):
    def level(at):
        return {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "zyxw"}}

    defs = {str(at): level(at) for at in range(1, depth)} | {str(depth): {"type": "string"}}
    return level(0) | {"$defs": defs}


@LITERAL
@pytest.mark.parametrize("schema", [nested, shared])
async def test_each_level_of_a_schema_adds_as_much_to_its_grammar(name, schema):
    formats = Formats(REGISTRY.tool(name))
    sizes = [len((await grammar_for(formats, schema(depth))).value) for depth in (1, 2, 4, 16)]
    step = sizes[1] - sizes[0]
    assert step < 4000
    assert sizes[2] - sizes[0] < 1.25 * 3 * step
    assert sizes[3] - sizes[0] < 1.25 * 15 * step


@LITERAL
async def test_a_recursive_value_keeps_the_models_own_notation_at_any_depth(name):
    formats = Formats(REGISTRY.tool(name))
    schema = {"properties": {"next": {"$ref": "#"}, "word": {"type": "string"}}}
    oracle, good, bad = Oracle(await grammar_for(formats, schema)), {"word": "a"}, {"word": 1}
    for _ in range(12):
        good, bad = {"next": good}, {"next": bad}
    assert oracle.accepts(write(formats, ("f", good)))
    assert not oracle.accepts(write(formats, ("f", bad)))


def test_a_range_takes_the_numbers_in_it_and_no_others():
    rng = random.Random(1)
    holds = {
        "minimum": Decimal.__ge__,
        "exclusiveMinimum": Decimal.__gt__,
        "maximum": Decimal.__le__,
        "exclusiveMaximum": Decimal.__lt__,
    }
    for _ in range(400):
        places = rng.choice([0, 1, 3])
        ends = sorted(
            Decimal(rng.randint(-12, 12) ** rng.randint(1, 6)).scaleb(-places) for _ in "ab"
        )
        keys = rng.choice(list(holds)[:2]), rng.choice(list(holds)[2:])
        bounds = dict(rng.sample(list(zip(keys, ends, strict=True)), rng.randint(1, 2)))
        node = {key: float(end) if places else int(end) for key, end in bounds.items()}
        pattern = re.compile(numbers(node | {"type": "number" if places else "integer"}))
        steps = [0, 1, 9, 100, 12345, *[Decimal("0.5"), Decimal("0.00001")] * bool(places)]
        for x in (end + sign * step for end in [*ends, 0] for step in steps for sign in (1, -1)):
            inside = all(holds[key](Decimal(x), end) for key, end in bounds.items())
            assert bool(pattern.fullmatch(f"{Decimal(x) + 0:f}")) == inside, (node, x)
