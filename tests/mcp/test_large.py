"""Messages beyond the limits, and servers that stop reading."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.mcp import Outcome, framing
from proxy.mcp.intake import Intake
from tests.harness import eventually
from tests.mcp import raw
from tests.mcp.servers import offer, run, running_hub

REFUSED = {
    "500,000 JSON values": raw.structured("[", ["0,", 500_000], "0]"),
    "5,000 content blocks": raw.blocks(5_001),
    "200 levels": raw.structured(*raw.nested(300)),
    "levels deep": raw.structured(*raw.nested(5_000)),
    "20,000 values": raw.reply('{"content":[],"_meta":{"a":[', ["0,", 20_000], "0]}}"),
    "16 MiB": raw.text("é", ["0123456789", 1_700_000]),
    "64 KiB": ['{"jsonrpc":"2.0","id":ID,"error":{"code":1,"message":"', ["x", 70_000], '"}}'],
    "not valid JSON": raw.reply('{"content":[}'),
    "not a JSON-RPC message": raw.reply("null"),
}


@pytest.mark.parametrize("transport", raw.TRANSPORTS)
async def test_a_reply_beyond_a_limit_fails_its_own_call_and_says_why(transport):
    with raw.raw_server(transport) as table:
        async with running_hub(raw=table) as hub:
            for why, message in REFUSED.items():
                outcome = await run(hub, "write", messages=[message])
                assert outcome.error == "result_refused" and why in outcome.text
                assert outcome.text.startswith("The tool was called, but")

            # Signs inside a string are no values, and nobody waits for a notification.
            unwanted = [
                raw.notice("[", ["0,", 500_000], "0]"),
                raw.notice(*raw.nested(300)),
                ['{"level":"debug","id":ID}'] if transport != "events" else [""],
                ["Sending ", *raw.text("")] if transport != "events" else [""],
                ['{"id":ID,"params":', *raw.nested(5_000), ',"method":"ping","jsonrpc":"2.0"}'],
            ]
            wanted = raw.text(['\\\\\\",[{', 170_000])
            outcome = await run(hub, "write", messages=[*unwanted, wanted])
            assert outcome == Outcome('\\",[{' * 170_000)


async def test_results_within_the_limits_arrive_whole():
    expected = {
        '{"id":0,"data":' + "[" * 190 + "]" * 190 + "}": raw.structured(*raw.nested(190)),
        '{"id":0,"data":[null,null]}': raw.structured("[NaN,null]"),
        "caf\ufffd": raw.text("cafLATIN"),
        "\n".join("a" * 5_000): raw.blocks(5_000),
    }
    with raw.raw_server("stdio") as table:
        async with running_hub(raw=table) as hub:
            for text, message in expected.items():
                assert await run(hub, "write", messages=[message]) == Outcome(text)


async def test_a_listed_tool_beyond_a_limit_is_withheld_alone():
    parts = [
        *raw.entry("deep", *raw.nested(300)),
        *raw.entry("wide", "[", ["0,", 20_000], "0]"),
        *raw.entry("long", '"', ["x", 2**20], '"'),
        *raw.entry("fine", '{"a":null}'),
    ]
    with raw.raw_server("stdio") as table:
        async with running_hub(raw=table) as hub:
            await run(hub, "relist", parts=parts)

            async def relisted():
                return "fine" in (toolset := await offer(hub)).offered and toolset

            toolset = await eventually(relisted)
    assert toolset.offered["fine"].tool.parameters == {"type": "object", "default": {"a": None}}
    deep, large = toolset.warnings
    assert "deep: the server's entry is nested" in deep and "long, wide" in large


async def test_a_listing_beyond_a_limit_is_the_reason_that_its_server_is_down():
    with raw.raw_server("json") as table:
        async with running_hub(raw=table) as hub:
            await run(hub, "relist", parts=[[",{}", 2_000]])
        with pytest.raises(Exception, match="more than 2000 tools"):
            async with running_hub(raw=table):
                pass


@pytest.mark.parametrize("transport", ["stdio", "sse"])
async def test_a_server_that_has_stopped_reading_does_not_delay_a_timeout(transport):
    """The SDK would wait five seconds more, to tell the server of the cancellation."""
    with raw.raw_server(transport) as table:
        async with running_hub(raw=table) as hub:
            for tool in "freeze", "write", "write":
                call = asyncio.create_task(run(hub, tool, seconds=0.1, padding="x" * 300_000))
                done, _ = await asyncio.wait([call], timeout=4.5)
                assert done and call.result().error == "timeout"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text('a"\\,[\n é'), st.sampled_from([b"\n", b"\r", b"\r\n"]), st.integers(1, 9))
def test_an_event_stream_is_read_alike_however_it_is_cut_and_its_lines_end(text, end, step):
    message = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": text}}
    data = [b"data: " + line for line in json.dumps(message, indent=1).encode().split(b"\n")]
    sent = end.join([b": hello", b"id: 7", *data, b"", b"event: endpoint", b"data:/in", b"", b""])

    async def chunks():
        for start in range(0, len(sent), step):
            yield sent[start : start + step]

    async def read():
        return b"".join([each async for each in framing.events(chunks(), Intake())])

    first, second, rest = asyncio.run(read()).split(b"\n\n")
    comment, number, *data = first.split(b"\n")
    assert json.loads(b"".join(line.removeprefix(b"data:") for line in data)) == message
    assert (comment, number, rest) == (b": hello", b"id: 7", b"")
    assert second == b"event: endpoint\ndata: /in"
