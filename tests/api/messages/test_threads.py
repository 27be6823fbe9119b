"""The SDK's helpers that would leave a conversation on the server."""

import anthropic
import pytest
import pytest_asyncio

from tests.api.rig import rigged, shared_loop, user
from tests.harness import call
from tests.search.rig import assert_grows

pytestmark = shared_loop


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("threads")) as rig:
        yield rig


@pytest.mark.parametrize("stream", [False, True])
async def test_the_tool_runner_goes_on_to_its_end(rig, stream):
    @anthropic.beta_async_tool
    async def double(number: int) -> str:
        """Double a number."""
        return f"It is {2 * number}."

    rig.worker.queue(*(call("double", number=number) for number in (1, 2, 4)), "Eight.")
    runner = rig.anthropic.beta.messages.tool_runner(
        model="m", max_tokens=1000, messages=[user("Hi")], tools=[double], stream=stream
    )
    assert (await runner.until_done()).content[0].text == "Eight."
    assert "It is 8." in rig.prompt
    assert_grows(rig.worker.requests[-4:])


async def test_a_thread_loses_none_of_its_turns(rig):
    thread = rig.anthropic.beta.messages.thread(model="m", max_tokens=1000, system="Be brief.")
    rig.worker.queue("Hello.", "Ann.", "Yes.")
    for text in "I am Ann.", "Who am I?", "Sure?":
        await thread.send(user(text))
    assert "Be brief." in rig.prompt and "I am Ann." in rig.prompt
    assert_grows(rig.worker.requests[-3:])
