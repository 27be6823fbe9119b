import json
import socket

import pytest

from proxy.schema.validation import unusable, violation

ORDER = {
    "type": "object",
    "properties": {
        "id": {"type": "integer"},
        "lines": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/L"}}]},
    },
    "required": ["id"],
    "$defs": {"L": {"type": "object", "properties": {"sku": {"enum": ["a", "b"]}}}},
}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (ORDER, '{"id": 1, "lines": [{"sku": "a"}]}', None),
        (ORDER, "{}", '"id" is a required property'),
        (ORDER, '{"id": "1"}', 'at id: "1" is not of type "integer"'),
        (ORDER, '{"id": 1, "lines": [{"sku": "c"}]}', 'at lines[0].sku: "c" is not one of'),
        (ORDER, '{"id": 1', "not valid JSON"),
        (ORDER, '{"id": NaN}', "not valid JSON"),
        (ORDER, '"\ud800"', "not valid JSON"),
        (ORDER, "", "not valid JSON"),
        (ORDER, "[" * 100_000, "nests more than"),
        ({}, "[" * 100 + "]" * 100, "nests more than"),
        (None, '{"a": 1}', None),
        (None, "[]", "not a JSON object"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1", "minimum of 1"),
        ({"items": [{"type": "string"}], "additionalItems": False}, '["a", 1]', "at [1]"),
        ({"pattern": r"^[\w-.]+$"}, '"a/b"', "does not match"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"dependencies": {"a": ["b"]}}, '{"a": 1}', '"b" is a required property'),
        ({"$id": "T", "type": "array", "items": {"$ref": "T"}}, "[[1]]", "at [0][0]"),
        ({"$schema": "urn:unknown", "type": "string"}, "1", "not of type"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_message_says_what_is_wrong_and_where(schema, text, expected):
    found = violation(schema, text)
    assert found is None if expected is None else expected in found


def test_a_long_value_is_shortened_and_the_reason_kept():
    found = violation({"type": "integer"}, json.dumps("x" * 10_000))
    assert len(found) < 400
    assert found.endswith('is not of type "integer"')


def test_formats_bind_only_when_asked():
    assert violation({"format": "date"}, '"2026-02-30"') is None
    assert "date" in violation({"format": "date"}, '"2026-02-30"', formats=True)


def test_zods_pattern_says_what_a_time_is():
    time = {"format": "time", "pattern": r"^\d\d:\d\d(?::\d\d)?$"}
    assert violation(time, '"12:30"', formats=True) is None
    assert "does not match" in violation(time, '"noon"', formats=True)
    assert "time" in violation(time | {"pattern": "^12"}, '"12:30"', formats=True)


@pytest.mark.parametrize(
    "schema",
    [{"type": "str"}, {"pattern": "("}, {"$ref": "#"}, {"$ref": "#/no"}, {"const": "\ud800"}],
    ids=ascii,
)
def test_a_schema_that_cannot_be_read_checks_only_for_json(schema):
    assert unusable(schema)
    assert violation(schema, '"a"') is None
    assert "not valid JSON" in violation(schema, "{")


def test_references_are_never_fetched(tmp_path):
    (tmp_path / "s.json").write_text('{"type": "string"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/s.json"
        for target in (url, (tmp_path / "s.json").as_uri()):
            assert violation({"$ref": target}, "1") is None
            assert "is not local" in unusable({"$ref": target})
        assert violation({"$schema": url}, "1") is None
        with pytest.raises(BlockingIOError):
            server.accept()


def test_exponential_schemas_and_patterns_end():
    defs = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 9} for i in range(14)}
    fan = {"$ref": "#/$defs/d0", "$defs": {**defs, "d14": {"type": "string"}}}
    assert violation(fan, '"a"') is None
    assert violation(fan, "1") is None, "it takes too long to decide"
    branch = {"type": "array", "items": {"$ref": "#"}}
    assert violation({"anyOf": [branch, {**branch, "minItems": 1}]}, "[" * 60 + "1" + "]" * 60)
    text = json.dumps("a" * 60 + "b")
    assert "does not match" in violation({"pattern": "^(a+)+$"}, text)
    assert violation({"pattern": r"^(?=a)(a+)+\1$"}, text) is None


def test_wide_schemas_on_long_values_end():
    wide = {"anyOf": [{"items": {"minimum": 2 + at}} for at in range(1000)]}
    assert "minimum" in violation(wide, "[1]")
    assert violation(wide, json.dumps([1] * 5000)) == "the value does not fit the schema"
    assert violation(wide, json.dumps([1] * 50_000)) is None, "it takes too long to decide"
