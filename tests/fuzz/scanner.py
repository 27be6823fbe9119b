"""Damaged output in every format: nothing raises, no byte is lost, and chunking means nothing."""

import json
import re
from functools import cache

from proxy.core.items import Turn
from proxy.formats import Formats
from proxy.formats.families import TOOL_FORMATS
from tests.formats.reading import REGISTRY, call, paired, read, read_any_way, tools_for

CALLS = call("f", s='a "b"\n', n=-1.5, o={"k": [1, None], "t": True}), call("g")
TOOLS = tools_for(*CALLS)
PIECES = [*"fgs 0\n\t\"'\\<>[]{}(),:=/|&é🌊", "null", "True", "1e999", "\\u", "\\ud83c", "```"]


@cache
def material(tool, reasoning):
    """A pair of formats, the parts of a reply in them, and what to damage it with."""
    tool = TOOL_FORMATS[tool]
    pair = paired(tool) if reasoning < 0 else Formats(tool, REGISTRY.reasonings[reasoning])
    parts = re.findall(r"<[^<>]*>|\w+|.", pair.write(Turn("Hm", "So", CALLS)), re.DOTALL)
    return pair, parts, [*PIECES, *sorted(pair.markers)]


def target(source):
    number = source.ConsumeIntInRange
    reasoning = number(0, len(REGISTRY.reasonings) - 1) if source.ConsumeBool() else -1
    pair, parts, noise = material(number(0, len(TOOL_FORMATS) - 1), reasoning)
    opening = source.PickValueInList(["", pair.reasoning.open, pair.reasoning.close])
    tools, cut, size = source.PickValueInList([TOOLS, TOOLS, ()]), number(0, 1), number(2, 17)
    parts = list(parts)
    for _ in range(number(0, 12)):
        at = number(0, len(parts))
        match number(0, 3):
            case 0:
                new = []
            case 1:
                new = [source.PickValueInList(noise)]
            case 2:
                new = parts[number(0, at) : at][:30]
            case _:
                new = [source.ConsumeUnicodeNoSurrogates(number(1, 6))]
        parts[at : at + source.PickValueInList([0, 0, 1, 1, 3, 20, 1000])] = new
    output = "".join(parts)
    try:
        whole = read_any_way(pair, output, tools, opening, bool(cut))
        chunks = [output[at : at + size] for at in range(0, len(output), size)]
        assert read(pair, chunks, tools, opening, bool(cut)) == whole
        for _, arguments, complete in whole.calls:
            arguments.encode()
            assert not complete or isinstance(json.loads(arguments), dict)
    except Exception as error:
        error.add_note(f"{pair.tool.name}, {pair.reasoning.name}, {opening=}, {cut=}: {output!r}")
        raise
