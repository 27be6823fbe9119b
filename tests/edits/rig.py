"""A small context, and a model that answers the question for a summary with its notes."""

import pytest_asyncio

from tests.api.rig import CITY, assistant, rigged, user

CONTEXT = 8000
"""The scripted model has a token for each byte."""
QUESTION = "Reply with the notes alone"
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}


def summarizing(request):
    return "NOTES" if QUESTION in request.text else "Done."


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("edits"), model={"context_length": CONTEXT}) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def rig(shared):
    shared.worker.respond = summarizing
    shared.worker.requests.clear()
    return shared


def page(number, size):
    return f"page-{number:03} ".ljust(size, "x")


def items(count, size):
    """A task and `count` calls with their results, for Responses."""
    history = [user("Read the book.")]
    for n in range(count):
        call = {"call_id": f"c{n}", "name": "weather", "arguments": f'{{"city": "c{n}"}}'}
        result = {"call_id": f"c{n}", "output": page(n, size)}
        history += [{"type": "function_call"} | call, {"type": "function_call_output"} | result]
    return history


def messages(count, size):
    """The same, for Messages."""
    history = [user("Read the book.")]
    for n in range(count):
        call = {"type": "tool_use", "id": f"c{n}", "name": "weather", "input": {"city": f"c{n}"}}
        result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": page(n, size)}
        history += [assistant([call]), user([result])]
    return history


def extends(later, earlier):
    seen = earlier.ids + earlier.output
    return later.ids[: len(seen)] == seen
