"""Parsers from other packages, through the example's own entry point."""

import tomllib
from pathlib import Path

import pytest

from proxy.core.errors import ConfigError
from proxy.core.events import CallDelta, CallStart, TextDelta
from proxy.formats import Formats, OpaqueFormat, Registry
from proxy.testing import Reply
from tests.formats.reading import REGISTRY, call, read, tools_for, values
from tests.harness import stack, tool

EXAMPLE = Path(__file__).parents[2] / "examples" / "parser_plugin"
TIDE, WIND = call("get_tide", port="Cork", note="high water"), call("wind", port="Ayr")
TOOLS = tools_for(TIDE, WIND)
LINES = ['<|run|>get_tide#7 port=Cork note="high water"\n', "<|run|>wind port=Ayr\n"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(points):
        info = tmp_path / "example-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: example\nVersion: 1\n")
        lines = (f"{name} = {target}" for name, target in points.items())
        (info / "entry_points.txt").write_text("\n".join(["[proxy.tool_parsers]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLE)

    return install


@pytest.fixture
def example(install):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(project["entry-points"]["proxy.tool_parsers"])
    return Formats(Registry().tool("lines"), REGISTRY.reasoning("qwen3"))


def test_the_example_reads_calls_at_any_chunking(example):
    output = f"<think>{LINES[1]}?</think>Look: <|run|>\n{LINES[0]}{LINES[1]}Done. <|r"
    for chunks in ([output], output):
        reading = read(example, chunks, TOOLS)
        assert (reading.thought, reading.text) == (LINES[1] + "?", "Look: <|run|>\nDone. <|r")
        assert reading.values == values(TIDE, WIND)
        assert [end.source for end in reading.ends] == LINES
        assert [end.call.id[:5] for end in reading.ends] == ["7", "call_"]
    assert "<|run|>" in example.markers


async def test_the_example_serves_a_client(example, model):
    async with stack(model, LINES[1].strip(), model_settings={"tool_format": "lines"}) as proxy:
        reply = await proxy.chat(tools=[tool("wind")])
    (only,) = reply.choices[0].message.tool_calls
    assert (only.function.name, only.function.arguments) == ("wind", WIND.arguments)


@pytest.mark.parametrize("rest", ["", "\nand more\n" + LINES[1]])
def test_when_the_parser_raises_the_text_becomes_content(example, rest):
    output = 'So:\n<|run|>wind port="Ayr' + rest
    for chunks in ([output], output):
        reading = read(example, chunks, TOOLS)
        assert (reading.text, reading.calls) == (output, [])


@pytest.mark.parametrize("fault", [RuntimeError("lost"), "not a piece"])
def test_finish_is_called_even_after_a_failure_inside_a_call(fault):
    finished = []

    class Parser:
        def feed(self, text):
            if text == "f(":
                return [CallStart("", "f"), CallDelta("{")]
            if isinstance(fault, Exception):
                raise fault
            return [fault]

        def finish(self):
            finished.append(True)
            return [TextDelta("stale")]

    pair = Formats(OpaqueFormat(name="x", parser=lambda tools: Parser(), special_tokens=True))
    reading = read(pair, ["f(", "1", ") more"], TOOLS)
    assert (reading.text, reading.calls, finished) == ("f(1) more", [("f", "{", False)], [True])
    assert pair.special_tokens


@pytest.mark.parametrize(
    ("arguments", "ending"), [("{}", "whole"), ('{"a": "b}', "cut"), ('{"a": b}', "malformed")]
)
def test_the_last_call_says_how_it_ended(arguments, ending):
    class Parser:
        def feed(self, text):
            return [CallStart("", "f"), CallDelta(text)]

        def finish(self):
            return []

    pair = Formats(OpaqueFormat(name="x", parser=lambda tools: Parser()))
    assert [end.ending for end in read(pair, [arguments], TOOLS).ends] == [ending]


async def test_a_parser_does_not_see_a_thought_that_quotes_its_closer(example, model):
    async with stack(model, model_settings={"tool_format": "lines"}) as proxy:
        encode, quoting = proxy.worker.encode, "</think>" + LINES[0]
        proxy.worker.queue(Reply(ids=[*encode("<think>"), *quoting.encode(), *encode("</think>")]))
        message = (await proxy.chat(tools=[tool("get_tide")])).choices[0].message
    assert (message.reasoning_content, message.tool_calls) == (quoting.strip(), None)


@pytest.mark.parametrize("target", ["absent_module:FORMAT", "line_parser:MARKER"])
def test_a_bad_entry_point_is_named(install, target):
    install({"bad": target})
    with pytest.raises(ConfigError, match=target):
        Registry()
