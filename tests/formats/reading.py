"""Running a scanner, checking its invariants, and folding its events."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from proxy.core.events import CallDelta, CallEnd, CallStart, Span, TextDelta, ThoughtDelta
from proxy.core.items import Call
from proxy.core.request import Tool
from proxy.formats import Formats, Registry
from proxy.formats.families import TOOL_FORMATS
from proxy.schema.validation import first_fit
from proxy.telemetry.metrics import PARSE_RECOVERIES

REGISTRY = Registry()


def cases(name):
    """Outputs with their right reading, model-labelled, written after public bug reports."""
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


@dataclass
class Reading:
    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    """Name, arguments as text, and whether the call is complete."""
    ends: list = field(default_factory=list, compare=False)
    labels: list = field(default_factory=list, repr=False)
    """Who owns each character."""
    recoveries: dict = field(default_factory=dict)

    @property
    def values(self):
        """The calls, with arguments that compare by type as well as value."""
        assert all(complete for _, _, complete in self.calls), self.calls
        return [typed(name, json.loads(arguments)) for name, arguments, _ in self.calls]


def typed(name, arguments):
    return name, json.dumps(arguments, sort_keys=True, ensure_ascii=False)


def formats(tool=None, reasoning=None):
    found = tool and REGISTRY.tool(tool), reasoning and REGISTRY.reasoning(reasoning)
    return Formats(*found, first_fit)


def take_recoveries():
    """The counts by format and name since the last time."""
    (metric,) = PARSE_RECOVERIES.collect()
    PARSE_RECOVERIES.clear()
    return {(x.labels["format"], x.labels["recovery"]): x.value for x in metric.samples}


def read(pair, chunks, tools=(), opening="", cut=False, **options):
    PARSE_RECOVERIES.clear()
    scanner = pair.scanner(opening, tools, **options)
    spans = [span for chunk in chunks for span in scanner.feed(chunk)] + scanner.finish(cut)
    reading, raw, started, arguments = Reading(recoveries=take_recoveries()), "", None, ""
    for span in spans:
        if type(span) is TextDelta:
            assert span.text
            raw += span.text
            reading.text += span.text
            reading.labels += ["text"] * len(span.text)
            continue
        assert type(span) is Span
        raw += span.raw
        reading.labels += [span.owner] * len(span.raw)
        for event in span.events:
            assert (span.owner == "thought") == (type(event) is ThoughtDelta)
            match event:
                case ThoughtDelta(text):
                    reading.thought += text
                case TextDelta(text):
                    reading.text += text
                case CallStart():
                    assert started is None
                    started, arguments = event, ""
                case CallDelta(text):
                    assert started
                    arguments += text
                case CallEnd(call, complete):
                    assert (call.id, call.name) == (started.id, started.name)
                    assert call.arguments == arguments
                    reading.calls.append((call.name, arguments, complete))
                    reading.ends.append(event)
                    started = None
    assert started is None
    assert raw == "".join(chunks)
    return reading


def read_any_way(pair, output, tools=(), opening="", cut=False, **options):
    """Read whole and a character at a time, which must agree."""
    whole = read(pair, [output], tools, opening, cut, **options)
    assert read(pair, output, tools, opening, cut, **options) == whole
    return whole


def call(name, **arguments):
    return Call("a1B2c3D4e", name, json.dumps(arguments))


def values(*calls):
    return [typed(each.name, json.loads(each.arguments)) for each in calls]


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(x) for key, x in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [schema_of(x) for x in value]}}
    names = {str: "string", bool: "boolean", int: "integer", float: "number"}
    return {"type": names.get(type(value), "null")}


def tools_for(*calls):
    return [Tool(x.name, parameters=schema_of(json.loads(x.arguments))) for x in calls]


def paired(tool):
    """A tool format with the reasoning format that goes with it."""
    fitting = [form for form in REGISTRY.reasonings if tool.name in form.tools]
    return Formats(tool, fitting[0] if fitting else REGISTRY.reasoning("qwen3"), first_fit)


def each_tool(condition=lambda tool: True):
    pairs = [paired(tool) for tool in TOOL_FORMATS if condition(tool)]
    return pytest.mark.parametrize("pair", pairs, ids=lambda pair: pair.tool.name)


each_reasoning = pytest.mark.parametrize(
    "pair", [Formats(None, form) for form in REGISTRY.reasonings], ids=lambda x: x.reasoning.name
)
