"""Tools that the client runs, and declares by their type alone."""

import json

import openai
import pytest
import pytest_asyncio

from tests.api.rig import assistant, kinds, rigged, shared_loop, user
from tests.harness import call

pytestmark = shared_loop
TOOLS = [{"type": "shell"}, {"type": "local_shell"}, {"type": "apply_patch"}]
NO_LIMITS = {"timeout_ms": None, "max_output_length": None}
EDIT = {"type": "update_file", "path": "a.py", "diff": "@@\n-old\n+new\n"}
DELETE = {"type": "delete_file", "path": "a.py"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("client_tools")) as rig:
        yield rig


def exited(code, **streams):
    return {"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": code}} | streams


def output_of(item):
    output = [exited(0, stdout="it ran")] if item["type"] == "shell_call" else "it ran"
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}


@pytest.mark.parametrize(
    ("name", "arguments", "action"),
    [
        ("shell", {"commands": ["ls", "pwd"]}, NO_LIMITS | {"commands": ["ls", "pwd"]}),
        (
            "shell",
            {"timeout_ms": "50", "commands": "ls", "max_output_length": None},
            NO_LIMITS | {"commands": ["ls"], "timeout_ms": 50},
        ),
        ("local_shell", {"command": ["ls"]}, {"type": "exec", "command": ["ls"], "env": {}}),
        (
            "local_shell",
            {"command": ["ls"], "env": {}, "user": "ann"},
            {"type": "exec", "command": ["ls"], "env": {}, "user": "ann"},
        ),
        ("apply_patch", EDIT, EDIT),
        ("apply_patch", DELETE | {"diff": ""}, DELETE),
    ],
)
async def test_a_call_has_its_own_item_and_reads_back_exactly(rig, name, arguments, action):
    # In a spacing that no template writes.
    written = call(name, **arguments).replace('": ', '":  ')
    response = await rig.response(written, tools=TOOLS)
    before = rig.prompt + written
    [item] = [item.to_dict() for item in response.output]
    assert (item["type"], item["status"]) == (f"{name}_call", "completed")
    assert item.get("action", item.get("operation")) == action
    assert kinds(response.tools) == [tool["type"] for tool in TOOLS] and not rig.warnings
    await rig.create("Done.", tools=TOOLS, input=[user("Hi"), item, output_of(item)])
    assert rig.prompt.startswith(before) and "it ran" in rig.prompt
    await rig.create(
        "Done.", tools=TOOLS, input=[output_of(item)], previous_response_id=response.id
    )
    assert rig.prompt.startswith(before) and not rig.warnings


async def test_a_shells_commands_have_their_events(rig):
    await rig.stream(call("shell", commands=["ls", "pwd"]), tools=TOOLS, input="Hi")
    own = [x for x in rig.events if "shell_call_command" in x["type"]]
    assert [(x["command_index"], x.get("delta", x.get("command"))) for x in own] == [
        *[(0, ""), (0, "ls"), (0, "ls")],
        *[(1, ""), (1, "pwd"), (1, "pwd")],
    ]


async def test_an_edited_action_is_what_the_model_reads(rig):
    response = await rig.create(call("shell", commands="rm -r x"), tools=TOOLS, input="Hi")
    item = response.output[0].to_dict() | {"action": {"commands": ["ls x"]}}
    await rig.create("Done.", tools=TOOLS, input=[user("Hi"), item, output_of(item)])
    assert "ls x" in rig.prompt and "rm -r" not in rig.prompt


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("shell", {"commands": []}),
        ("shell", {"commands": ["rm *"], "cwd": "build"}),
        ("local_shell", {"command": "ls -l"}),
        ("apply_patch", {"type": "update_file", "path": "a.py"}),
    ],
)
async def test_arguments_that_make_no_action_are_not_run(rig, name, arguments):
    [item] = (await rig.response(call(name, **arguments), tools=TOOLS)).output
    assert (item.type, item.name, json.loads(item.arguments)) == ("function_call", name, arguments)


async def test_a_cut_call_is_no_action(rig):
    written = call("shell", commands=["rm -r build/old"])
    response = await rig.response(written, tools=TOOLS, max_output_tokens=55)
    [item] = response.output
    assert (response.status, item.type, item.status) == (
        "incomplete",
        "function_call",
        "incomplete",
    )
    assert "rm -r" in item.arguments and item.arguments in written


async def test_outputs_say_how_a_call_ended(rig):
    late = exited(0, stdout="half") | {"outcome": {"type": "timeout"}}
    run = {"type": "exec", "command": ["date"], "env": {}}
    items = [
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["make", "sleep 9"]}},
        {"type": "apply_patch_call", "call_id": "b", "operation": EDIT, "status": "completed"},
        {"type": "local_shell_call", "id": "lsh_1", "call_id": "c", "action": run},
        {"type": "local_shell_call", "id": "lsh_2", "call_id": "d", "action": run},
        {"type": "local_shell_call_output", "id": "lsh_2", "output": "Saturday"},
        {"type": "local_shell_call_output", "id": "c", "output": "Friday"},
        {"type": "apply_patch_call_output", "call_id": "b", "status": "failed", "output": "No old"},
        {"type": "shell_call_output", "call_id": "a", "output": [exited(2, stderr="Oops\n"), late]},
    ]
    await rig.create("Hm.", input=[user("Hi"), *items])
    texts = "[stderr]\nOops\n[exit code 2]\n\nhalf\n[timed out]", "Error: No old", "Fri", "Satur"
    places = [rig.prompt.index(text) for text in texts]
    assert places == sorted(places)


async def test_a_malformed_item_is_named(rig):
    item = {"type": "shell_call", "call_id": "a", "action": {"commands": 1}}
    with pytest.raises(openai.BadRequestError) as caught:
        await rig.create(input=[user("Hi"), item])
    assert caught.value.param == "input[1].action.commands"


async def test_one_can_be_chosen_and_keeps_apart_from_a_function(rig):
    tools = [*TOOLS, {"type": "function", "name": "shell"}]
    written = call("builtin_shell", commands=["ls"])
    response = await rig.response(written, tools=tools, tool_choice={"type": "shell"})
    assert kinds(response.output) == ["shell_call"] and "apply_patch" not in rig.prompt
    assert kinds((await rig.response(call("shell"), tools=tools)).output) == ["function_call"]


async def test_one_that_a_conversation_adds_is_stored_with_it(rig):
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    first = await rig.create("Ready.", input=[added, user("Hi")])
    second = await rig.create(
        call("apply_patch", **EDIT), input="Go", previous_response_id=first.id
    )
    assert kinds(second.output) == ["apply_patch_call"]


async def test_a_stored_output_may_name_its_call_by_the_items_id(rig):
    first = await rig.create(call("local_shell", command=["date"]), tools=TOOLS, input="Hi")
    output = {"type": "local_shell_call_output", "id": first.output[0].id, "output": "Friday"}
    second = await rig.create("So.", input=[output], previous_response_id=first.id)
    await rig.create("Yes.", input="Sure?", previous_response_id=second.id)
    assert "Friday" in rig.prompt and not rig.warnings


async def test_a_containers_settings_are_not_stored(rig):
    shell = {"type": "shell", "environment": {"type": "container_auto", "key": "hunter2"}}
    added = {"type": "additional_tools", "role": "developer", "tools": [shell, TOOLS[2]]}
    response = await rig.create("Ready.", input=[added, user("Hi")])
    stored = await rig.openai.responses.input_items.with_raw_response.list(response.id)
    assert "apply_patch" in stored.http_response.text and "hunter2" not in stored.http_response.text


async def test_a_shells_environment(rig):
    skill = {"name": "csv", "description": "Sums columns.", "path": "skills/csv"}
    local = {"type": "shell", "environment": {"type": "local", "skills": [skill]}}
    await rig.create("Hi.", input="Hi", tools=[local])
    assert "csv, in skills/csv: Sums columns." in rig.prompt
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    await rig.create("Hi.", input="Hi", tools=[hosted, TOOLS[2]])
    assert "shell is not available" in rig.warnings and '"commands"' not in rig.prompt


@pytest.mark.parametrize(
    ("kind", "name", "has", "lacks"),
    [
        ("bash_20250124", "bash", "restart", "old_str"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit", "insert_text"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text", "undo_edit"),
        ("memory_20250818", "memory", "new_path", "undo_edit"),
    ],
)
async def test_messages(rig, kind, name, has, lacks):
    tools, written = [{"type": kind, "name": name}], call(name, command="view")
    message = await rig.message(written, tools=tools)
    [use] = message.content
    assert (use.type, use.name, use.input) == ("tool_use", name, {"command": "view"})
    assert has in rig.prompt and lacks not in rig.prompt and not rig.warnings
    before = rig.prompt + written
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "it ran"}
    history = [user("Hi"), assistant([use.to_dict()]), user([result])]
    await rig.message("Done.", tools=tools, messages=history)
    assert rig.prompt.startswith(before)
    await rig.message(written, tools=tools, tool_choice={"type": "tool", "name": name})
    assert rig.worker.requests[-1].grammar is not None
