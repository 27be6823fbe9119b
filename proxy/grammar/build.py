"""From what a request wants to the one grammar that its worker gets.

With xgrammar everything goes as a structural tag. vLLM keeps the backend that its first grammar
selects, and moves a plain schema, regex or grammar that xgrammar refuses to another backend. A tag
never moves, and only a tag can bound whitespace and leave room for a thought.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from proxy.core.errors import InvalidRequest
from proxy.core.request import Constraint, Grammar, GrammarKind, Json
from proxy.formats import Formats, ToolFormat
from proxy.grammar import tags
from proxy.grammar.arguments import arguments, expressible
from proxy.grammar.legacy import MAX_COUNT, Legacy
from proxy.grammar.reply import ReplyShape, call_starts
from proxy.grammar.rest import spells_the_thought
from proxy.grammar.tags import Piece
from proxy.grammar.wanted import Callee, Wanted
from proxy.schema import patterns
from proxy.schema.compilers import BASIC, COMPILERS, GUIDANCE, OUTLINES, XGRAMMAR
from proxy.schema.document import (
    MAX_BYTES,
    MAX_VALUES,
    Schema,
    SchemaError,
    deeper_than,
    levels,
    read,
)
from proxy.schema.enforcement import Budget
from proxy.schema.fit import Fitted
from proxy.schema.validation import unusable

MAX_TEXT = 100_000
"""Characters of a regex or a grammar."""
_MAX_SIZE = 500_000
_MAX_TAG_DEPTH = 80
_MAX_SCHEMA_DEPTH = 64
_JSON_KINDS = ("json_schema", "json_object")
_FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Builder:
    """Its methods block, and raise `InvalidRequest`."""

    def __init__(
        self,
        formats: Formats,
        backend: str,
        kinds: Collection[GrammarKind],
        max_calls: int,
        legacy_tags: bool = False,
    ) -> None:
        """`kinds` are those that the workers' protocol can carry."""
        self._legacy = legacy_tags
        self._formats = formats
        self._kinds = kinds
        self._max_calls = max_calls
        self.tagged = backend == XGRAMMAR.name and "structural_tag" in kinds
        self._backend = (
            BASIC if backend == XGRAMMAR.name and not self.tagged else COMPILERS[backend]
        )
        tool = formats.tool
        self.native = (
            tool if self.tagged and isinstance(tool, ToolFormat) and expressible(tool) else None
        )
        """The model's call format, if calls can be held to it."""

    def build(self, wanted: Wanted) -> Grammar | None:
        screen(wanted)
        budget = Budget()
        try:
            grammar = (self._tag if self.tagged else self._plain)(wanted, budget)
            return grammar and replace(grammar, warnings=tuple(budget.warnings))
        except InvalidRequest:
            if looser := wanted.looser():
                return self.build(looser)
            raise

    def _tag(self, wanted: Wanted, budget: Budget) -> Grammar | None:
        answer, native = wanted.answer, self.native
        whole = wanted.start == "raw" or spells_the_thought(wanted, self._formats)
        reply = ReplyShape(Formats() if whole else self._formats, wanted.start, wanted.prefilled)
        options: list[Piece] = []
        names = [*(tool.name for tool in wanted.callees), *wanted.barred]
        as_json = False
        if wanted.forced or answer:
            if wanted.callees and native:
                calls = self._calls(reply, native, wanted, budget)
                options.append(calls if wanted.in_run else reply.only(calls))
                if wanted.then_free:
                    more = self._calls(reply, native, replace(wanted, in_run=False), budget)
                    free = reply.after_calls(call_starts(native, names), more, wanted.parallel)
                    options[0] = tags.sequence(options[0], free)
            elif as_json := bool(wanted.callees):
                options.append(tags.json_value(self._json_calls(wanted, budget)))
            if answer:
                options.append(reply.answer(self._answer(answer, budget)))
        elif native and (starts := call_starts(native, names)):
            calls = self._calls(reply, native, wanted, budget) if wanted.callees else ""
            options.append(reply.free(starts, calls, wanted.parallel))
        else:
            return None
        tag = {"type": "structural_tag", "format": reply.whole(tags.either(options))}
        grammar = _grammar("structural_tag", tag, wanted, as_json)
        return _in_legacy(grammar, wanted, budget) if self._legacy else grammar

    def _calls(self, reply: ReplyShape, tool: ToolFormat, wanted: Wanted, budget: Budget) -> Piece:
        pieces = {}
        for callee in wanted.callees:
            with _blaming(callee):
                pieces[callee.name] = arguments(tool, self._parameters(callee, budget))
        most = self._max_calls if wanted.forced or wanted.answer else None
        return reply.calls(tool, pieces, most if wanted.parallel else 1, wanted.in_run)

    def _answer(self, answer: Constraint, budget: Budget) -> Piece:
        match answer.kind:
            case "json_schema" | "json_object":
                return tags.json_value(self._schema(answer, budget))
            case "regex":
                return tags.regex(self._regex(answer.value, answer))
            case "choice":
                return tags.either(answer.value)
            case "grammar":
                syntax = {} if "::=" in answer.value else {"syntax": "lark"}
                return tags.opaque({"type": "grammar", "grammar": answer.value, **syntax})
        tag = self._client_tag(answer, budget)
        if "structures" not in tag:
            return tags.opaque(tag["format"])
        listed = [
            {"type": "tag", "begin": x["begin"], "content": tags.json_value(x["schema"])}
            | {"end": x["end"]}
            for x in tag["structures"]
        ]
        return tags.opaque({"type": "triggered_tags", "triggers": tag["triggers"], "tags": listed})

    def _plain(self, wanted: Wanted, budget: Budget) -> Grammar | None:
        answer = wanted.answer
        if answer and answer.kind not in _JSON_KINDS:
            return self._as_given(answer, wanted, budget)
        if not (answer or wanted.forced):
            return None
        self._require("json_schema", answer.param if answer else "tool_choice")
        if wanted.callees:
            schema = self._json_calls(wanted, budget, answer)
        elif answer:
            schema = self._schema(answer, budget)
        if self._backend is GUIDANCE:
            schema["x-guidance"] = _FIXED_SPACES
        return _grammar("json_schema", schema, wanted, bool(wanted.callees))

    def _as_given(self, answer: Constraint, wanted: Wanted, budget: Budget) -> Grammar:
        self._require(answer.kind, answer.param)
        if answer.kind == "regex":
            return Grammar("regex", self._regex(answer.value, answer))
        if answer.kind == "grammar":
            return Grammar("grammar", answer.value)
        if answer.kind == "choice":
            return Grammar("choice", _encode(answer.value))
        if "structures" not in answer.value:
            raise refusal(f"{self._backend.name} takes only a tag with `structures`", answer.param)
        return _grammar("structural_tag", self._client_tag(answer, budget), wanted, False)

    def _require(self, kind: GrammarKind, param: str) -> None:
        if kind not in self._kinds:
            raise refusal(f"This model's workers cannot enforce a {kind} constraint", param)
        if self._backend is OUTLINES and kind in ("grammar", "structural_tag"):
            raise refusal(f"outlines cannot compile a {kind} constraint", param)

    def _json_calls(self, wanted: Wanted, budget: Budget, answer: Constraint | None = None) -> Json:
        """A schema for calls in the `json` format, or for the answer."""
        defs: Json = {}
        calls = []
        for at, callee in enumerate(wanted.callees):
            with _blaming(callee):
                schema = self._parameters(callee, budget).document(prefix=f"t{at}d")
            defs |= schema.pop("$defs", {})
            members = {"name": {"type": "string", "enum": [callee.name]}, "arguments": schema}
            shut = {"required": list(members), "additionalProperties": False}
            calls.append({"type": "object", "properties": members, **shut})
        defs["call"] = {"anyOf": calls}
        options: list[Json] = [call := {"$ref": "#/$defs/call"}]
        if wanted.parallel:
            counts = {"minItems": 1, "maxItems": self._max_calls}
            options.append({"type": "array", "items": call, **counts})
        if answer:
            options.append(self._schema(answer, budget))
            defs |= options[-1].pop("$defs", {})
        return {"anyOf": options, "$defs": defs}

    def _parameters(self, callee: Callee, budget: Budget) -> Fitted:
        warn = partial(budget.warn, f"the schema of the tool {callee.name!r}")
        return Fitted(
            callee.schema, self._backend, budget, strict=callee.strict, kind="object", warn=warn
        )

    def _schema(self, answer: Constraint, budget: Budget) -> Json:
        schema = answer.value if answer.kind == "json_schema" else {"type": "object"}
        warn = partial(budget.warn, "the schema")
        with _blaming(answer):
            return Fitted(schema, self._backend, budget, strict=answer.strict, warn=warn).document()

    def _regex(self, pattern: str, answer: Constraint) -> str:
        if piece := patterns.obstacle(pattern, unicode_classes=self._backend is not XGRAMMAR):
            what = f"The regex uses {piece}, which {self._backend.name} cannot enforce"
            raise refusal(what, answer.param)
        return pattern

    def _client_tag(self, answer: Constraint, budget: Budget) -> Json:
        """The client's own tag, with its schemas and patterns held to the same rules as any."""

        def visit(node: Any, path: str) -> Any:
            if isinstance(node, list):
                return [visit(member, f"{path}/{at}") for at, member in enumerate(node)]
            if not isinstance(node, dict):
                return node
            copy: Json = {}
            for key, value in node.items():
                if key in ("json_schema", "schema"):
                    with _blaming(answer, f" at {path}/{key}"):
                        copy[key] = Fitted(value, self._backend, budget, strict=True).document()
                elif key == "pattern" and isinstance(value, str):
                    copy[key] = self._regex(value, answer)
                else:
                    copy[key] = visit(value, f"{path}/{key}")
            if copy.get("type") == "json_schema" and copy.get("max_whitespace_cnt") is None:
                copy["max_whitespace_cnt"] = tags.MAX_WHITESPACE
            return copy

        try:
            msgspec.convert(answer.value, _OldTag if "structures" in answer.value else _Tag)
        except msgspec.ValidationError as error:
            raise refusal(f"The structural tag is not valid: {error}", answer.param) from None
        fitted: Json = visit(answer.value, "")
        return fitted


class _Tag(msgspec.Struct):
    format: Json


class _Structure(msgspec.Struct):
    begin: str
    schema: Json | bool
    end: str


class _OldTag(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def screen(wanted: Wanted) -> None:
    """Refuse what no backend should be given, and a strict schema that output cannot be held to."""
    for callee in wanted.callees:
        with _blaming(callee):
            _screen_schema(callee.schema, callee.strict)
    if (answer := wanted.answer) is None:
        return
    if answer.kind == "json_schema":
        with _blaming(answer):
            # Loosening is for agents' tools. A broken schema for an answer is the caller's slip.
            if faults := _screen_schema(answer.value, answer.strict).faults:
                raise SchemaError(faults[0])
    elif answer.kind == "choice" and not 0 < len(answer.value) <= MAX_VALUES:
        raise refusal(f"Give between 1 and {MAX_VALUES} choices", answer.param)
    elif answer.kind in ("regex", "grammar") and not 0 < len(answer.value) <= MAX_TEXT:
        raise refusal(f"A {answer.kind} must have 1 to {MAX_TEXT} characters", answer.param)
    elif answer.kind == "structural_tag" and deeper_than(answer.value, _MAX_TAG_DEPTH):
        raise refusal(f"The tag nests more than {_MAX_TAG_DEPTH} levels deep", answer.param)


def _screen_schema(schema: Json, strict: bool) -> Schema:
    if len(msgspec.json.encode(schema)) > MAX_BYTES:
        raise SchemaError(f"is larger than {MAX_BYTES} bytes")
    if strict and (fault := unusable(schema)):
        raise SchemaError(fault)
    return read(schema)


def _grammar(kind: GrammarKind, value: Json, wanted: Wanted, as_json: bool) -> Grammar:
    limit = _MAX_TAG_DEPTH if kind == "structural_tag" else _MAX_SCHEMA_DEPTH
    size = 0
    for depth, level in enumerate(levels(value), 1):
        size += sum(map(len, level))
        if depth > limit:
            raise refusal(f"The grammar would nest more than {limit} levels deep", wanted.param)
        if size > _MAX_SIZE:
            raise refusal(f"The grammar would hold more than {_MAX_SIZE} values", wanted.param)
    return Grammar(kind, _encode(value), "json" if as_json else None)


def _in_legacy(grammar: Grammar, wanted: Wanted, budget: Budget) -> Grammar:
    """It takes a finished grammar, since that is known to be within the limits."""
    tag, legacy = msgspec.json.decode(grammar.value), Legacy()
    try:
        tag["format"] = legacy.piece(tag["format"])
    except SchemaError as error:
        raise refusal(f"A schema {error}", wanted.param) from None
    strict = any(x and x.strict for x in (wanted.answer, *wanted.callees))
    if legacy.loosened and strict:
        what = f"has a length above {MAX_COUNT}, which only the final check enforces"
        budget.warn("a schema", what)
    return replace(grammar, value=_encode(tag))


@contextmanager
def _blaming(owner: Callee | Constraint, where: str = "") -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        if isinstance(owner, Callee):
            raise refusal(f"The schema of the tool {owner.name!r} {error}", "tools") from None
        raise refusal(f"The schema{where} {error}", owner.param) from None


def refusal(message: str, param: str) -> InvalidRequest:
    return InvalidRequest(message + ".", param=param, code="unsupported_constraint")


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
