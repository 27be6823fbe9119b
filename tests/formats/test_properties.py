"""Seeded properties of every format. `read` itself checks that no input vanishes."""

import json
import random
import re

from proxy.core.items import Turn
from tests.formats.reading import call, each_tool, read, read_any_way, tools_for, values

ROUNDS = 20
PIECES = [*"ab 0\n\t\"'\\<>[]{}(),:=/|&é🌊", "null", "True", "1.5", "\\n", "</", "  "]


def text(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.choice((0, 1, 3, 8, 40))))


def value(rng, depth=0):
    match rng.randrange(6 if depth < 3 else 4):
        case 0 | 1:
            return text(rng)
        case 2:
            return rng.choice((0, -7, 2**70, 0.5, -1e-9))
        case 3:
            return rng.choice((True, False, None))
        case 4:
            # Members are alike, or a syntax without types could not tell "0" from 0.
            return [value(rng, depth + 1)] * rng.randrange(3)
    return {f"k{n}": value(rng, depth + 1) for n in range(rng.randrange(3))}


def turn(rng):
    arguments = ({f"p{n}": value(rng) for n in range(rng.randrange(4))} for _ in range(3))
    calls = tuple(call(f"f{number}", **each) for number, each in enumerate(arguments))
    return Turn(rng.choice(("", "Hm <")), rng.choice(("", "So [a")), calls[: rng.randint(1, 3)])


def chunked(rng, output):
    cuts = sorted(rng.choices(range(len(output) + 1), k=len(output) // 5))
    return [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@each_tool()
def test_what_is_written_reads_back(pair):
    rng = random.Random(pair.tool.name)
    for _ in range(ROUNDS):
        sent = turn(rng)
        output = pair.write(sent)
        reading = read(pair, chunked(rng, output), tools_for(*sent.calls))
        assert (reading.thought, reading.text) == (sent.thought, sent.text), output
        assert reading.values == values(*sent.calls), output
        assert not reading.recoveries, output


@each_tool()
def test_being_cut_off_is_no_drift(pair):
    sent = Turn("Hm.", "So.", (call("f", a="x", b=[1]), call("g")))
    output, tools = pair.write(sent), tools_for(*sent.calls)
    for end in range(len(output) + 1):
        reading = read(pair, [output[:end]], tools, cut=True)
        assert not reading.recoveries, output[:end]
        assert "malformed" not in [each.ending for each in reading.ends], output[:end]


@each_tool()
def test_damaged_output_reads_the_same_at_any_chunking(pair):
    rng = random.Random(pair.tool.name)
    noise = [*PIECES, *sorted(pair.markers)]
    for _ in range(ROUNDS):
        sent = turn(rng)
        parts = re.findall(r"<[^<>]*>|\w+|.", pair.write(sent), re.DOTALL)
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(parts) + 1)
            copied = parts[rng.randrange(at + 1) : at]
            parts[at : at + rng.choice((0, 1, 3, 1000))] = rng.choice(
                ([], [text(rng, noise)], copied)
            )
        output, tools = "".join(parts), tools_for(*sent.calls)
        opening, cut = rng.choice(("", "", pair.reasoning.open)), rng.random() < 0.3
        whole = read_any_way(pair, output, tools, opening, cut)
        assert read(pair, chunked(rng, output), tools, opening, cut) == whole, output
        for _, arguments, complete in whole.calls:
            assert not complete or isinstance(json.loads(arguments), dict)


@each_tool()
def test_deep_nesting_overflows_nothing(pair):
    sent = call("f", a=[[1]])
    inner = pair.tool.syntax.write({"item": 1}).split("1")[0] if "m3" in pair.tool.name else "["
    start = pair.tool.write([sent]).rpartition(inner + "1")[0]
    reading = read(pair, [start, inner * 3000], tools_for(sent), cut=True)
    assert [(name, complete) for name, _, complete in reading.calls] == [("f", False)]
