"""Tools in each API's shape, and what the tests of tool search assert of prompts."""

from itertools import pairwise

from tests.api.rig import CITY

ABOUT = {
    "get_weather": "Forecast of rain and sun.",
    "bookHotel": "Reserve a room.",
    "clock": "Tell the time.",
}


def function(name, **more):
    described = {"description": ABOUT[name], "parameters": CITY}
    return {"type": "function", "name": name, "strict": False} | described | more


def tool(name, **more):
    return {"name": name, "description": ABOUT[name], "input_schema": CITY} | more


def head(prompt):
    return prompt.partition("</tools>")[0]


def sent_back(answer):
    parts = answer.output if hasattr(answer, "output") else answer.content
    return [part.to_dict(warnings=False, exclude_none=True) for part in parts]


def assert_grows(requests):
    """Each prompt starts with all that the worker has seen and written."""
    assert len(requests) > 1
    for before, after in pairwise(requests):
        seen = before.ids + before.output
        assert after.text[: len(before.text)] == before.text
        assert after.ids[: len(seen)] == seen


def unspaced(name, **arguments):
    """A call that no template writes this way, so that only its exact tokens are a prefix."""
    members = ",".join(f'"{key}":"{value}"' for key, value in arguments.items())
    return f'<tool_call>\n{{"name":"{name}","arguments":{{{members}}}}}\n</tool_call>'
