"""Schemas as xgrammar gets them: what it then writes is valid, and what is valid can be written."""

import datetime
import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from proxy.core.request import Grammar
from proxy.grammar import tags
from proxy.grammar.legacy import Legacy
from proxy.schema.compilers import BASIC, GUIDANCE, OUTLINES, XGRAMMAR
from proxy.schema.document import SchemaError
from proxy.schema.enforcement import Budget
from proxy.schema.fit import Fitted
from proxy.schema.validation import violation
from tests.grammar.oracle import DIALECT, Oracle

INT, STR = {"type": "integer"}, {"type": "string"}


def obj(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def fit(schema, backend=XGRAMMAR, strict=True):
    return Fitted(schema, backend, Budget(), strict=strict).document()


def oracle(schema, strict=True):
    content = tags.json_value(fit(schema, strict=strict)) | {"max_whitespace_cnt": 1}
    content = Legacy().piece(content) if DIALECT == "legacy" else content
    tag = {"type": "structural_tag", "format": content}
    return Oracle(Grammar("structural_tag", json.dumps(tag)))


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Colour = pydantic.Field(Colour.RED, description="coat")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    title: dict[str, int]
    place: tuple[int, bool]
    floor: Annotated[int, pydantic.Field(gt=0, le=9)]
    by_colour: dict[Colour, bool]


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl
    id: pydantic.UUID4
    other: uuid.UUID
    path: Path
    day: datetime.date


HOME = {"pet": {"kind": "dog", "friend": {}}, "title": {"a": 1}, "place": [1, True], "floor": 9}
HOME |= {"by_colour": {"red": True}}
ZOD = obj(
    n={"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
    map={"type": "object", "propertyNames": STR, "additionalProperties": {"type": "boolean"}},
    maybe={"anyOf": [{"not": {}}, {"$ref": "#/properties/n"}]},
    pair={"type": "array", "items": [INT, {"type": ["boolean", "null"]}], "minItems": 2},
) | {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
TREE = {"properties": {"next": {"type": "object", "anyOf": [{"$ref": "#"}, obj(end=INT)]}}}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
SHUT = {"additionalProperties": False}
LAX = {"required": [], **SHUT}
MOVE, HALT = obj(to=STR, kind={"const": "move"}) | SHUT, obj(kind={"const": "halt"}) | SHUT
ONE_KEY = [{"required": ["a"]}, {"required": ["b"]}]

ENFORCED = [
    (Home.model_json_schema(), HOME, HOME | {"floor": 0}),
    (ZOD, {"n": 1, "map": {"a": True}, "maybe": 2, "pair": [1, None]}, {"n": 1}),
    (TREE, {"next": {"next": {"end": 1}}}, {"next": {"end": "x"}}),
    ({"allOf": [obj(a=INT), obj(b=INT)]}, {"a": 1, "b": 2}, {"a": 1}),
    ({"allOf": [STR, {"enum": ["a", 1]}]}, "a", 1),
    ({"$ref": "#/definitions/a~1b", "maximum": 3, "definitions": {"a/b": INT}}, 3, 4),
    ({"type": "string", "enum": ["ab", "abc", None], "maxLength": 2}, "ab", "abc"),
    ({"type": "object", "required": ["a"]}, {"a": 1, "b": 2}, {}),
    ({"properties": {"a": INT}, "required": ["b"]}, {"b": 1}, {"a": 1}),
    ({"properties": {"a": INT}, "anyOf": [{"required": ["a"]}]}, {"a": 1}, {}),
    ({"properties": {"a": False, "b": INT}}, {"b": 1}, {"a": 1}),
    ({"type": "object", "properties": {}}, {"a": 1}, []),
    ({"type": "object", "minProperties": 1}, {"a": 1}, {}),
    ({"patternProperties": {"^x-": INT}}, {"x-a": 1}, {"x-a": "1"}),
    ({"propertyNames": {"pattern": "^[ab]$"}}, {"a": 1}, {"c": 1}),
    ({"type": "array", "minItems": 1.0}, [1], []),
    ({"propertyNames": {"pattern": "^a$"}, **SHUT}, {}, {"a": 1}),
    ({"prefixItems": [INT, STR], "maxItems": 1}, [1], [1, "a"]),
    ({"type": "array", "items": False, "uniqueItems": False}, [], [1]),
    ({"oneOf": [INT, STR, {"const": True}]}, "a", False),
    ({"oneOf": [obj(a=INT) | SHUT, obj(b=INT) | SHUT, {"const": "c"}]}, {"b": 1}, {}),
    ({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 2**70}, 1, 0),
    ({"type": "integer", "multipleOf": 5}, 10, 3),
    ({"enum": ["2026-01-31", "soon"], "format": "date"}, "2026-01-31", "soon"),
    ({"anyOf": [obj(a=INT) | {"maxProperties": 0}, INT]}, 1, {"a": 1}),
    ({"minimum": 1, "maximum": 2}, 1.5, 3),
    ({"pattern": "^https://"}, "https://a.b", "ftp://a"),
    ({"pattern": "^a$|b"}, "xbx", "ax"),
    ({"pattern": r"^[\w-.]{1,4}\d-$"}, "a-b.1-", "a/1-"),
    ({"anyOf": [{"type": "number"}, {**STR, "pattern": DECIMAL}, {"type": "null"}]}, 1.25, "+"),
    ({"type": "integer", "format": "int32", "pattern": "(?=a)"}, 1, "a"),
    ({"oneOf": [MOVE, HALT]}, {"kind": "halt"}, {"kind": "move"}),
    ({"oneOf": [obj(id=INT) | SHUT, {**obj(name=STR, city=STR), **LAX}]}, {}, {"id": "a"}),
    ({"oneOf": [obj(path=STR, text=STR) | SHUT, obj(path=STR) | SHUT]}, {"path": "a"}, {}),
    ({"oneOf": [obj(a=INT), obj(b=INT)]}, {"b": 1}, {"a": 1, "b": 1}),
    ({**obj(a=INT, b=INT), **LAX, "oneOf": ONE_KEY}, {"b": 1}, {"a": 1, "b": 1}),
    ({**obj(a=INT, b=INT), **LAX, "not": {"required": ["a", "b"]}}, {"b": 1}, {"a": 1, "b": 1}),
    ({**obj(a=INT, b=INT), **LAX, "dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    ({"allOf": [obj(a=INT)], **obj(b=INT)}, {"a": 1, "b": 2}, {"b": 2, "a": 1}),
    ({**STR, "minLength": 1}, 'a "b"\n\\', ""),
    ({"pattern": '^a"b.$'}, 'a"b\t', 'a"b'),
    ({"pattern": r"^[\^_]$"}, "^", "a"),
    ({"pattern": "(^|,)a"}, "b,a", "ba"),
    ({"pattern": "^a[0-9]+$", "minLength": 3, "maxLength": 4}, "a123", "a1234"),
    ({"format": "uuid", "maxLength": 36}, str(uuid.UUID(int=1)), "1"),
    ({"type": "number", "multipleOf": 1}, 2, 1.5),
    ({"type": "integer", "multipleOf": 15, "minimum": -20, "maximum": 59}, -15, 20),
    ({"prefixItems": [INT, STR], "items": False}, [1], ["a"]),
    ({"const": {"a": [1, "b"]}}, {"a": [1, "b"]}, {"a": [1]}),
]


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED, ids=lambda x: json.dumps(x)[:40])
def test_a_strict_schema_is_enforced(schema, good, bad):
    grammar = oracle(schema)
    assert grammar.accepts(json.dumps(good))
    assert not grammar.accepts(json.dumps(bad))
    rng = random.Random(1)
    for _ in range(5):
        text = grammar.draw(rng)
        found = violation(schema, text)
        assert found is None or "out of range" in found, text


def test_the_formats_of_pydantic_and_zod_are_enforced():
    id = "0b0c8f0e-5c0a-4a3b-8c1d-2e3f4a5b6c7d"
    link = {"url": "https://a.b/c", "id": id, "other": id, "path": "/a", "day": "2026-01-31"}
    grammar = oracle(Link.model_json_schema())
    assert grammar.accepts(json.dumps(link))
    for change in ({"url": "a b"}, {"id": id.replace("-4", "-1")}, {"day": "today"}):
        assert not grammar.accepts(json.dumps(link | change))
    email = oracle({**STR, "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[\w.]+$"})
    assert email.accepts('"a@b.co"')
    assert not email.accepts('"a"')


FORMATS = {
    "date": ("2024-02-29", "2026-02-29"),
    "time": ("23:59:59.5+01:00", "24:00:00Z"),
    "date-time": ("2026-12-31T00:00:00Z", "2026-11-31T00:00:00Z"),
    "duration": ("P1Y2MT3H", "P1H"),
    "uuid": (str(uuid.UUID(int=171)), "171"),
    "email": ("o'neil+a@x.y-z.org", "a..b@c"),
    "hostname": ("Example.com", "a-.com"),
    "ipv4": ("10.0.0.255", "10.0.0.01"),
    "ipv6": ("2001:db8::1", "1::2::3"),
    "uri": ("s3://a@[::1]:9/b%20c?d=/#e", "/a"),
    "uri-reference": ("https://a.b/c", "a b"),
    "uri-template": ("/a/{b}{?c,d*}", "{a"),
    "json-pointer": ('/a "b"/~0', "a"),
    "relative-json-pointer": ("1/a", "/a"),
}


@pytest.mark.parametrize("name", sorted(XGRAMMAR.formats))
def test_a_format_takes_its_values_and_no_others(name):
    grammar, (good, bad) = oracle({**STR, "format": name}), FORMATS[name]
    assert grammar.accepts(json.dumps(good))
    assert not grammar.accepts(json.dumps(bad))
    assert violation({"format": name}, json.dumps(good), formats=True) is None


NEEDS = {key: ["b"] for key in "acdef"}
IGNORED = [
    ("multipleOf", {"type": "number", "multipleOf": 0.5}, 1.5),
    ("multipleOf", {"type": "integer", "multipleOf": 2, "minimum": 1}, 4),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2]),
    ("contains", {"type": "array", "contains": INT}, ["a", 1]),
    ("not", {"type": "string", "not": {"const": "a"}}, "b"),
    ("if", {**obj(a=INT), "if": obj(a=INT), "then": obj(b=INT)}, {"a": 1, "b": 2}),
    ("dependentRequired", {**obj(a=INT), "dependentRequired": NEEDS}, {"a": 1, "b": 2}),
    ("oneOf", {"oneOf": [INT, {"type": "number"}]}, 1.5),
    ("allOf", {"allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, "ab"),
    ("format", {"type": "string", "format": "iri"}, "http://é"),
    ("maxLength", {"pattern": "^a+b+$", "maxLength": 3}, "ab"),
    ("maxLength", {"format": "email", "maxLength": 10}, "a@b.co"),
    ("pattern", {"pattern": "^(?!a).$"}, "b"),
    ("pattern", {"pattern": r"^\p{L}$"}, "é"),
    ("pattern", {"pattern": "(?i)^a$"}, "A"),
    ("maximum", {"type": "number", "minimum": 0.5, "maximum": 10**400}, 1),
    ("minimum", {"type": "number", "minimum": 1e-9, "maximum": 1e-8}, 5e-9),
    ("propertyNames", {**obj(a=INT), "propertyNames": {"maxLength": 1}}, {"a": 1}),
    ("patternProperties", {"patternProperties": {"a": INT, "b": STR}, **SHUT}, {"b": "x"}),
    ("$ref", {"$ref": "other.json"}, 1),
    ("$ref", {"$ref": "#/nothing"}, 1),
    ("type", {"type": "str"}, "a"),
    ("required", {"type": "string", "required": True}, "a"),
]


@pytest.mark.parametrize(("keyword", "part", "good"), IGNORED, ids=lambda x: json.dumps(x)[:40])
def test_what_nothing_would_hold_is_refused_when_strict_and_else_loosened(keyword, part, good):
    schema = obj(x={"$ref": "#/$defs/X"}, n=INT) | {"$defs": {"X": obj(y=part)}}
    with pytest.raises(SchemaError) as refusal:
        fit(schema)
    assert f"`{keyword}`" in str(refusal.value)
    assert "at #/$defs/X/properties/y" in str(refusal.value)
    grammar = oracle(schema, strict=False)
    assert grammar.accepts(json.dumps({"x": {"y": good}, "n": 1}, ensure_ascii=False))
    assert not grammar.accepts(json.dumps({"x": {"y": good}, "n": "1"}, ensure_ascii=False))


def test_a_loose_string_keeps_its_line_breaks_and_quotes_unless_it_must_be_short():
    for lengths in ({"minLength": 1}, {"maxLength": 4000}):
        assert oracle(STR | lengths, strict=False).accepts(json.dumps('a\n"b"'))
    short = oracle({**STR, "maxLength": 3}, strict=False)
    assert short.accepts('"abc"')
    assert not short.accepts('"abcd"')


def test_names_and_values_that_look_like_keywords_are_left_alone():
    schema = obj(uniqueItems=INT, c={"const": {"$ref": "x", "not": 1}}) | {"default": {"not": 1}}
    assert oracle(schema).accepts('{"uniqueItems": 1, "c": {"$ref":"x","not":1}}')


@pytest.mark.parametrize(
    ("part", "backends"),
    [
        ({"type": "number", "multipleOf": 0.5}, [GUIDANCE]),
        ({"pattern": "^a+b+$", "maxLength": 3}, [GUIDANCE]),
        ({"type": "number", "minimum": 1}, [XGRAMMAR, GUIDANCE]),
        ({"type": "integer", "minimum": 1}, [XGRAMMAR, GUIDANCE, BASIC]),
        ({"patternProperties": {"a": INT}}, [XGRAMMAR]),
        ({"prefixItems": [INT], "items": STR, "minItems": 2}, [XGRAMMAR, GUIDANCE]),
        (ZOD, [XGRAMMAR, GUIDANCE, OUTLINES, BASIC]),
    ],
)
def test_backends_differ(part, backends):
    for backend in (XGRAMMAR, GUIDANCE, OUTLINES, BASIC):
        if backend in backends:
            assert fit(part, backend)
        else:
            with pytest.raises(SchemaError, match=f"{backend.name} cannot enforce"):
                fit(part, backend)


def test_outlines_can_tell_a_map_from_an_empty_object():
    assert fit({"type": "object"} | SHUT, OUTLINES)["properties"] == {}
    assert "properties" not in fit({"type": "object", "properties": {}}, OUTLINES)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else INT


def chain(length, link):
    defs = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{length}": INT}}


OVER = {
    "levels deep": nested(100),
    "more than 1000 properties": obj(**{f"p{i}": INT for i in range(1001)}),
    "more than 10000 subschemas": {"anyOf": [INT] * 10_001},
    "more than 5000 enum values": {"enum": list(range(5001))},
    "more than 256 patterns": {"anyOf": [{"pattern": "a"}] * 257},
    "more than 500 `.ref` targets": chain(20_000, lambda ref: ref),
    "chain of more than 32": chain(40, lambda ref: ref),
    "leads back to itself": {"anyOf": [{"$ref": "#"}, INT]},
    "subschemas, once expanded": chain(14, lambda ref: {"allOf": [ref] * 4}),
    "deep, once expanded": chain(400, lambda ref: {"items": ref | {"minItems": 1}}),
}


@pytest.mark.parametrize("message", OVER)
def test_limits_hold_even_when_not_strict(message):
    with pytest.raises(SchemaError, match=message):
        fit(OVER[message], strict=False)
