import pytest

from tests.harness import TIDE, WIND, call, stack

TIDES, WINDS = call("get_tide", port="Cork"), call("get_wind", port="Cork")
NAMED = {"type": "function", "function": {"name": "get_wind"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
BOTH = ["get_tide", "get_wind"]


@pytest.mark.parametrize(
    ("options", "output", "shown", "called", "content"),
    [
        ({"tool_choice": "auto"}, TIDES + WINDS, BOTH, BOTH, None),
        ({"tool_choice": "required"}, TIDES + WINDS, BOTH, BOTH, None),
        ({"tool_choice": "none"}, TIDES, [], [], TIDES),
        ({"tool_choice": NAMED}, TIDES + WINDS, ["get_wind"], ["get_wind"], TIDES),
        ({"tool_choice": ALLOWED}, WINDS + WINDS, ["get_wind"], ["get_wind"] * 2, None),
        ({"tool_choice": ALLOWED}, TIDES, ["get_wind"], [], TIDES),
        ({"parallel_tool_calls": False}, TIDES + WINDS, BOTH, ["get_tide"], WINDS),
    ],
)
async def test_the_choice_holds_against_a_model_that_ignores_it(
    model, options, output, shown, called, content
):
    unconstrained = {"constraints": {"enabled": False}}
    async with stack(model, output, output, middleware=unconstrained) as proxy:
        for ask in proxy.chat, proxy.streamed:
            [choice] = (await ask(tools=[TIDE, WIND], **options)).choices
            assert [c.function.name for c in choice.message.tool_calls or ()] == called
            assert choice.message.content == content
            assert choice.finish_reason == ("tool_calls" if called else "stop")
        assert [name for name in BOTH if name in proxy.worker.requests[0].text] == shown
