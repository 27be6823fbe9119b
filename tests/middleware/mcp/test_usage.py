"""What a reply of several rounds says that it used, and what is counted."""

import pytest
import pytest_asyncio
from structlog.testing import capture_logs

from tests.api.rig import rigged, shared_loop, user
from tests.harness import call
from tests.mcp.servers import old

pytestmark = shared_loop
ROUNDS = call("add"), call("pid"), "Seven."
CODEX = {"originator": "codex_exec"}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["auto", "sum", "last"])
async def rig(request, tmp_path_factory):
    tables = {"mcp": {"servers": {"old": old()}}, "middleware": {"mcp": {"usage": request.param}}}
    async with rigged(tmp_path_factory.mktemp("usage"), **tables) as rig:
        rig.mode = request.param
        yield rig


def told(rig, last):
    """The input and the cached tokens that the client should be told of."""
    rounds = rig.worker.requests[-1 if last else -len(ROUNDS) :]
    return sum(len(x.ids) for x in rounds), sum(x.cached_tokens for x in rounds)


@pytest.mark.parametrize(
    "headers", [{}, CODEX, {"user-agent": "Codex Desktop/1.0"}, {"x-codex-turn-metadata": "{}"}]
)
async def test_responses(rig, headers):
    with capture_logs() as lines:
        usage = (await rig.response(*ROUNDS, extra_headers=headers)).usage
    last = rig.mode == "last" or (rig.mode == "auto" and bool(headers))
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == told(rig, last)
    assert usage.output_tokens > len(ROUNDS[-1]) + 1
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    logged = next(line for line in lines if line["event"] == "request")
    assert logged["input_tokens"] == told(rig, last=False)[0]


async def test_chat(rig):
    rig.worker.queue(*ROUNDS)
    usage = (await rig.openai.chat.completions.create(model="m", messages=[user("Hi")])).usage
    cached = usage.prompt_tokens_details.cached_tokens
    assert (usage.prompt_tokens, cached) == told(rig, rig.mode == "last")


async def test_messages_list_each_round(rig):
    usage = (await rig.message(*ROUNDS, beta=True)).usage
    sizes = [x.input_tokens + x.cache_read_input_tokens for x in (usage, *usage.iterations)]
    assert sizes[0] == told(rig, rig.mode == "last")[0]
    assert sizes[1:] == [len(x.ids) for x in rig.worker.requests[-3:]]
    assert usage.output_tokens == sum(x.output_tokens for x in usage.iterations)
    assert (await rig.message("Hello.", beta=True)).usage.iterations is None


async def test_a_listing_has_no_nulls(rig):
    rig.worker.queue("Hello.")
    raw = await rig.openai.responses.with_raw_response.create(model="m", input="Hi")
    listed = raw.http_response.json()["output"][0]
    assert listed.keys() == {"id", "type", "server_label", "tools"}
    assert {key for tool in listed["tools"] for key in tool} == {"name", "input_schema"}
