"""What Codex is told when its tools' results have overfilled the context."""

import openai
import pytest
import pytest_asyncio
from structlog.testing import capture_logs

from tests.api.rig import LEDGER, rigged, shared_loop, think, user
from tests.harness import call

pytestmark = shared_loop
CONTEXT = 8192
CODEX = {
    "extra_headers": {"originator": "codex_exec"},
    "tools": [{"type": "function", "name": "cat"}],
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("full")) as rig:
        yield rig


def read(size):
    return [
        user("Read it."),
        {"type": "function_call", "call_id": "c", "name": "cat", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "x" * size},
    ]


@pytest.mark.parametrize("size", [CONTEXT - 1500, CONTEXT * 3])
async def test_it_is_told_the_size_and_that_its_turn_goes_on(rig, size):
    asked = len(rig.worker.requests)
    with capture_logs() as lines:
        response = await rig.response(input=read(size), **CODEX)
    assert response.end_turn is False and response.usage.total_tokens > size
    assert "compacted" in response.output_text and "context is full" in rig.warnings
    assert len(rig.worker.requests) == asked
    assert {line["input_tokens"] for line in lines if line["event"] == "request"} == {0}


async def test_it_is_told_only_once(rig):
    async def again(size, *replies):
        note = (await rig.create(input=read(size), **CODEX)).output[0].to_dict()
        return await rig.create(*replies, input=[*read(size), note], **CODEX)

    assert (await again(CONTEXT - 1500, "Read.")).output_text == "Read."
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await again(CONTEXT)


async def test_a_prompt_that_fits_is_answered(rig):
    response = await rig.create("Read.", input=read(5000), **CODEX)
    assert response.output_text == "Read." and "end_turn" not in response.to_dict()


@pytest.mark.parametrize(
    "change",
    [{"extra_headers": {}}, {"tools": []}, {"input": "x" * CONTEXT}],
    ids=["another client", "its own request for a summary", "nothing to compact"],
)
async def test_the_error_stays(rig, change):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await rig.create(**{"input": read(CONTEXT)} | CODEX | change)


async def test_a_reply_that_has_begun_may_use_the_last_of_the_room(tmp_path):
    async with rigged(tmp_path, mcp={"servers": {"ledger": LEDGER}}) as rig:
        empty = (await rig.create("Read.", input=read(0), **CODEX)).usage.input_tokens
        first = think("Hm. " * 200) + call("add", a=20, b=22)
        response = await rig.create(first, "42.", input=read(CONTEXT - empty - 2500), **CODEX)
    assert (response.status, response.output_text) == ("completed", "42.")
