"""MCP calls as a chat UI shows them, and histories that hold what it showed."""

import re

import openai
import pytest
import pytest_asyncio

from tests.api.rig import LEDGER, assistant, rigged, shared_loop, think, user
from tests.harness import call

pytestmark = shared_loop
ROUNDS = think("Sum it.") + "One moment." + call("add", a=20, b=22), think("Say it.") + "It is 42."


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(
        tmp_path_factory.mktemp("activity"),
        model={"keep_thoughts": True},
        mcp={"servers": {"ledger": LEDGER}},
        middleware={"mcp": {"activity": "status"}},
    ) as rig:
        yield rig


async def chat(rig, *replies, form=None, messages=None, **options):
    rig.worker.queue(*replies)
    return await rig.openai.chat.completions.create(
        model="m", messages=messages or [user("Add.")], extra_body={"mcp_activity": form}, **options
    )


async def streamed(rig, *replies, **options):
    chunks = [chunk.to_dict() async for chunk in await chat(rig, *replies, stream=True, **options)]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert all("event" not in chunk["choices"][0] for chunk in chunks)
    said = {k: "".join(x.get(k, "") for x in deltas) for k in ("content", "reasoning_content")}
    return said, [chunk["event"] for chunk in chunks if "event" in chunk]


def status(description, done):
    return {"type": "status", "data": {"description": description, "done": done}}


async def test_status_lines_leave_the_text_alone(rig):
    rounds = call("add", a=1, b=2) + call("jam"), "Three."
    said, events = await streamed(rig, *rounds)
    assert said == {"content": "Three.", "reasoning_content": ""}
    assert events == [
        status("Running ledger: add", False),
        status("Running ledger: jam", False),
        status("Running ledger: jam", False),
        status("ledger: jam failed", True),
    ]
    assert (await streamed(rig, *rounds, form="none"))[1] == []
    assert "event" not in (await chat(rig, *rounds)).to_json()


@pytest.mark.parametrize(
    ("form", "field", "shown"),
    [
        ("reasoning", "reasoning_content", '`Running ledger: add {"a": 20, "b": 22}`'),
        ("card", "content", "<summary>add</summary>\nsum=42\n</details>"),
    ],
)
async def test_a_stream_shows_what_a_whole_reply_does(rig, form, field, shown):
    said, events = await streamed(rig, *ROUNDS, form=form)
    whole = (await chat(rig, *ROUNDS, form=form)).choices[0].message.to_dict()
    assert shown in said[field] and len(events) == 2
    for key, text in said.items():
        assert re.sub(r"call_\w+", "", text) == re.sub(r"call_\w+", "", whole[key])


@pytest.mark.parametrize("form", ["reasoning", "card"])
@pytest.mark.parametrize(
    "client",
    [str, str.strip, lambda text: re.sub("(?s)<details.*?</details>", '"sum=42"', text)],
    ids=["unchanged", "trimmed", "rewritten"],
)
@pytest.mark.parametrize("rounds", [ROUNDS, (call("add", a=20, b=22), "It is 42.")])
async def test_what_was_shown_never_reaches_the_model(rig, form, client, rounds):
    said, _ = await streamed(rig, *rounds, form=form)
    before = rig.prompt + rounds[-1]
    copy = {"role": "assistant"} | {key: client(text) for key, text in said.items()}
    await chat(rig, "Good.", form="none", messages=[user("Add."), copy, user("Thanks.")])
    assert rig.prompt.startswith(before) and rig.prompt.count("sum=42") == 1
    assert not re.search("Running|details|\u2063", rig.prompt)


async def test_only_the_assistants_text_is_cleaned(rig):
    said, _ = await streamed(rig, *ROUNDS, form="card")
    own = '<details type="tool_calls">Mine</details>'
    parts = [{"type": "text", "text": said["content"] + own}]
    await chat(rig, "Yes.", messages=[user("Other."), assistant(parts), user(said["content"])])
    assert f"One moment.\n\nIt is 42.{own}" in rig.prompt and said["content"] in rig.prompt


async def test_values_stay_text_in_a_card(rig):
    entry = '"></details>\n\n<script>\u2062\u2063'
    said, _ = await streamed(rig, call("record", entry=entry), "Kept.", form="card")
    assert said["content"].count("</details>") == 1 and "<script" not in said["content"]


async def test_structured_output_gets_no_card(rig):
    shape = {"type": "json_object"}
    said, events = await streamed(
        rig, call("add", a=1, b=2), "{}", form="card", response_format=shape
    )
    assert "details" not in said["content"] and len(events) == 2


async def test_an_unknown_form_is_refused(rig):
    with pytest.raises(openai.BadRequestError) as caught:
        await chat(rig, form="banner")
    assert caught.value.param == "mcp_activity"
