"""Fitting a schema loses no valid value, in any notation, and says what it lets through."""

import json
import random
from itertools import permutations, product

import jsonschema_rs
import pytest

from proxy.core.errors import InvalidRequest
from proxy.formats import Formats
from proxy.grammar.build import Builder
from proxy.grammar.wanted import Callee, Wanted
from tests.grammar.oracle import DIALECT, Oracle
from tests.grammar.test_formats import REGISTRY, write
from tests.schema import random_schemas

SCHEMAS = 100


def orders(value):
    """The value with its keys in every order."""
    if isinstance(value, list):
        yield from map(list, product(*map(orders, value)))
    elif isinstance(value, dict):
        for keys in permutations(value):
            for members in product(*(orders(value[key]) for key in keys)):
                yield dict(zip(keys, members, strict=True))
    else:
        yield value


def call(formats, value):
    """In a Python call, a string that has rules takes double quotes."""
    written = write(formats, ("f", {"v": value}))
    return written.replace(f"v={value!r}", f"v={json.dumps(value, ensure_ascii=False)}")


@pytest.mark.parametrize(
    ("name", "dialect"),
    [("qwen", DIALECT), ("qwen", "legacy"), ("pythonic", DIALECT), ("gemma4", DIALECT)],
)
def test_a_valid_value_can_be_written_and_an_invalid_one_only_with_a_warning(name, dialect):
    formats = Formats(REGISTRY.tool(name))
    builder = Builder(formats, "xgrammar", ["structural_tag"], 1, dialect == "legacy")
    judged = {True: 0, False: 0}
    for seed in range(SCHEMAS):
        rng = random.Random(f"{name}{dialect}{seed}")
        inner = random_schemas.schema(rng)
        schema = {"properties": {"v": inner}, "required": ["v"]}
        validator = jsonschema_rs.Draft202012Validator(inner, validate_formats=True)
        values = [random_schemas.value(rng, inner) for _ in range(25)]
        wanted = Wanted((Callee("f", schema, True),), (), True, False, None, "closed", False)
        try:
            grammar = builder.build(wanted)
        except InvalidRequest:
            assert not any(map(validator.is_valid, values)), inner
            continue
        oracle = Oracle(grammar)
        for value in values:
            valid, text = validator.is_valid(value), json.dumps(value)
            # A length holds only up to the first escape, or to what may begin Gemma's quote.
            if valid or not (grammar.warnings or "\\" in text or "<" in text):
                calls = (call(formats, x) for x in orders(value))
                assert any(map(oracle.accepts, calls)) == valid, (inner, value)
                judged[valid] += 1
    assert min(judged.values()) > 2 * SCHEMAS
