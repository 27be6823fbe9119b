import pytest
import pytest_asyncio

from tests.api.rig import LEDGER, assistant, kinds, rigged, shared_loop, user
from tests.harness import call

pytestmark = shared_loop

TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "ledger"}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    mcp = {"servers": {"ledger": LEDGER | {"attach": "always"}}}
    async with rigged(tmp_path_factory.mktemp("rig"), mcp=mcp) as rig:
        yield rig


async def test_a_client_that_asks_for_mcp_gets_its_blocks(rig):
    body = {"beta": True, "mcp_servers": [{"type": "url", "name": "ledger"}], "tools": [TOOLSET]}
    first = await rig.message(call("add", a=1, b=2), call("jam"), "Three.", **body)
    assert kinds(first.content) == [*["mcp_tool_use", "mcp_tool_result"] * 2, "text"]
    use, result, _, failure, _ = first.content
    assert (use.server_name, use.input, result.tool_use_id) == ("ledger", {"a": 1, "b": 2}, use.id)
    assert (result.content[0].text, result.is_error, failure.is_error) == ("sum=3", False, True)
    assert first.stop_reason == "end_turn"
    await rig.message("Ok.", messages=[user("Hi"), assistant(first.content), user("And?")], **body)
    assert rig.prompt.count("sum=3") == 1


async def test_any_other_has_its_rounds_hidden_and_restored(rig):
    first = await rig.message(
        "Adding." + call("add", a=2, b=2), "Now." + call("clock"), tools=[CLOCK]
    )
    assert kinds(first.content) == ["text", "tool_use"]
    assert first.content[0].text == "Adding.\n\nNow."
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "noon"}
    history = [user("Hi"), assistant(first.content), user([result])]
    await rig.message("Ok.", messages=history, tools=[CLOCK])
    places = [rig.prompt.index(text) for text in ("Adding.", "sum=4", "Now.", "noon")]
    assert places == sorted(places)
    assert rig.prompt.count("Adding.") == rig.prompt.count("Now.") == 1


@pytest.mark.parametrize(
    ("switches", "offered"),
    [
        ({"configs": {"jam": {"enabled": False}}}, ["add", "record"]),
        ({"default_config": {"enabled": False}, "configs": {"jam": {"enabled": True}}}, ["jam"]),
    ],
)
async def test_a_toolset_switches_tools(rig, switches, offered):
    await rig.message("Ok.", beta=True, tools=[TOOLSET | switches])
    assert [name for name in ("add", "record", "jam") if f'"{name}"' in rig.prompt] == offered
