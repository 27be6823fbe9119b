"""Running a scanner, checking its invariants, and folding its events."""

import json
from dataclasses import dataclass, field

from proxy.core.events import CallDelta, CallEnd, CallStart, Span, TextDelta, ThoughtDelta
from proxy.formats import Formats, Registry

REGISTRY = Registry()


@dataclass
class Reading:
    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    """Name, arguments as text, and whether the call is complete."""
    ends: list = field(default_factory=list, compare=False)
    labels: list = field(default_factory=list, repr=False)
    """Who owns each character."""

    @property
    def values(self):
        """The calls, with arguments that compare by type as well as value."""
        assert all(complete for _, _, complete in self.calls), self.calls
        return [typed(name, json.loads(arguments)) for name, arguments, _ in self.calls]


def typed(name, arguments):
    return name, json.dumps(arguments, sort_keys=True, ensure_ascii=False)


def formats(tool=None, reasoning=None):
    return Formats(tool and REGISTRY.tool(tool), reasoning and REGISTRY.reasoning(reasoning))


def read(pair, chunks, tools=(), opening="", cut=False, **options):
    scanner = pair.scanner(opening, tools, **options)
    spans = [span for chunk in chunks for span in scanner.feed(chunk)] + scanner.finish(cut)
    reading, raw, started, arguments = Reading(), "", None, ""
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
