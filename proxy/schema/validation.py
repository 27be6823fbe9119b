"""Whether JSON text fits a schema.

The work is bounded whatever the schema and the text. What cannot be decided within the bounds, or
under a schema that cannot be read, is not called a violation.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec

from proxy.core.request import Json
from proxy.schema.document import MAX_BYTES, Node, SchemaError, deeper_than, export, levels, read
from proxy.store.cache import Cache

TRUNCATED = "not valid JSON: it ends too soon"
_UNEXPLAINED = "the value does not fit the schema"
_MAX_NESTING = 64
_MAX_MESSAGE = 300
_FUEL = 500_000
_MAX_TRIALS = 10_000_000
"""Branches times values. Explaining a failed trial costs 500 times as much as making it."""
_MAX_READINGS = 256
_VALIDATOR_BYTES = 32 * 1024
"""Its native size is unknown. This lets the cache hold about 500."""
_BRANCHING = ("anyOf", "oneOf", "allOf", "required")
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=20_000, size_limit=2 * 1024 * 1024)


class _Validator:
    def __init__(self, document: Json, formats: bool) -> None:
        schema = read(document)
        if schema.faults:
            raise SchemaError(schema.faults[0])
        self._fuel = 0
        owner = self

        class Toll:
            def __init__(self, parent: Json, cost: int, path: object) -> None:
                self._cost = cost

            def validate(self, instance: object) -> None:
                owner._fuel -= self._cost
                if owner._fuel < 0:
                    raise ValueError

        def metered(pointer: str) -> Node:
            # Branches that share a `$ref` multiply the work: 20 small definitions fill gigabytes.
            body = schema.defs[pointer]
            return {"if": {"toll": 10 + sum(map(len, levels(body)))}, "then": body}

        document = export(schema.root, metered)
        nodes = (node for level in levels(document) for node in level if isinstance(node, dict))
        lists = (node.get(key) for node in nodes for key in _BRANCHING)
        self._branches = sum(len(x) for x in lists if isinstance(x, list))
        try:
            self._native = jsonschema_rs.Draft202012Validator(
                document,
                validate_formats=formats,
                pattern_options=_PATTERNS,
                keywords={"toll": Toll},
                offline=True,
            )
        except ValueError as error:
            raise SchemaError(f"is not valid: {_short(str(error).splitlines()[0])}") from None

    def fitting(self, values: list[Any]) -> list[Any]:
        self._fuel = _FUEL
        return [value for value in values if self._native.is_valid(value) or self._fuel < 0]

    def first_fit(self, texts: Iterable[str]) -> str | None:
        self._fuel, trials = _FUEL, 0
        for text in islice(texts, _MAX_READINGS):
            trials += (1 + self._branches) * len(text)
            if trials > _MAX_TRIALS or violation(None, text):
                break
            if self._native.is_valid(msgspec.json.decode(text)):
                return text if self._fuel >= 0 else None
        return None

    def violation(self, value: Any) -> str | None:
        size = 1 + sum(len(held) for level in levels(value) for held in level)
        self._fuel, trials = _FUEL, self._branches * size
        if trials > _MAX_TRIALS or self._native.is_valid(value) or self._fuel < 0:
            return None
        if trials > _MAX_TRIALS // 500:
            return _UNEXPLAINED
        self._fuel = _FUEL // 10
        try:
            self._native.validate(value)
        except jsonschema_rs.ValidationError as error:
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
                return None
            if self._fuel >= 0:
                return _describe(error)
        return _UNEXPLAINED


_validators: Cache[_Validator | str] = Cache("validators")


def violation(schema: Json | None, text: str, *, formats: bool = False) -> str | None:
    """Why `text` is not JSON that fits `schema`, in words for a client or a model.

    Without a schema it must be an object. `formats` makes `format` binding. The answer may quote
    the text, so it is user content.
    """
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        return f"the JSON nests more than {_MAX_NESTING} levels deep"
    except ValueError as error:
        if "truncated" in str(error):
            return TRUNCATED
        return f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}"
    if text.count("{") + text.count("[") > _MAX_NESTING and deeper_than(value, _MAX_NESTING):
        return f"the JSON nests more than {_MAX_NESTING} levels deep"
    if schema is None:
        return None if isinstance(value, dict) else "the value is not a JSON object"
    validator = _validator(schema, formats)
    return None if isinstance(validator, str) else validator.violation(value)


def fitting(schema: Json, values: list[Any]) -> list[Any]:
    """The values that are not known to break `schema`."""
    validator = _validator(schema, True)
    return values if isinstance(validator, str) else validator.fitting(values)


def first_fit(schema: Json, texts: Iterable[str]) -> str | None:
    """The first of these readings of one call's arguments that is known to fit `schema`."""
    validator = _validator(schema, True)
    return None if isinstance(validator, str) else validator.first_fit(texts)


def unusable(schema: Json) -> str | None:
    """Why `violation` cannot hold text to this schema, in the words of a `SchemaError`."""
    validator = _validator(schema, True)
    return validator if isinstance(validator, str) else None


def _validator(schema: Json, formats: bool) -> _Validator | str:
    try:
        key = msgspec.json.encode([formats, schema])
    except (RecursionError, ValueError):
        return "is not plain JSON"
    if len(key) > MAX_BYTES:
        return f"is larger than {MAX_BYTES} bytes"
    if (validator := _validators.get(key)) is None:
        try:
            validator = _Validator(schema, formats)
        except SchemaError as error:
            validator = str(error)
        _validators.put(key, validator, _VALIDATOR_BYTES)
    return validator


def _describe(error: jsonschema_rs.ValidationError) -> str:
    # "Fits none of the alternatives" helps nobody: report the one that got furthest.
    while causes := [branch[0] for branch in getattr(error.kind, "context", ()) if branch]:
        error = max(causes, key=_progress)
    place = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in error.instance_path)
    return _short(f"at {place.removeprefix('.')}: {error.message}" if place else error.message)


def _progress(error: jsonschema_rs.ValidationError) -> tuple[bool, int]:
    kinds = jsonschema_rs.ValidationErrorKind
    other_variant = isinstance(error.kind, kinds.Constant)
    wrong_type = isinstance(error.kind, kinds.Type)
    return not other_variant, 2 * len(error.instance_path) - wrong_type


def _short(message: str) -> str:
    """A message starts with the value, which may be long, and ends with the reason."""
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]} ... {message[-half:]}"
