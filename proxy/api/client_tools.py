"""Tools that a client runs, and declares by their type alone.

The vendors' own models know them from training. Any other needs a definition, so these have the
arguments that the clients' code reads, and descriptions that say how that code behaves.
"""

from proxy.core.request import Json, Tool


def _object(required: list[str], **properties: Json) -> Json:
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def _of(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _list(kind: str, description: str) -> Json:
    return _of("array", description) | {"items": {"type": kind}}


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


_TIMEOUT = _of("integer", "How long it may run, in milliseconds.")

SHELL = Tool(
    "shell",
    "Run shell commands on the user's machine, and get each one's output and exit code. "
    "Nobody can answer a prompt, so use no interactive programs.",
    _object(
        ["commands"],
        commands=_list("string", "Whole command lines. They run one after another."),
        timeout_ms=_TIMEOUT,
        max_output_length=_of("integer", "The most characters of output to return."),
    ),
)
LOCAL_SHELL = Tool(
    "local_shell",
    "Run one program on the user's machine, and get its output. No shell reads the command: "
    'for pipes, wildcards or variables, use ["bash", "-c", "..."].',
    _object(
        ["command"],
        command=_list("string", "The program, and then each of its arguments."),
        env=_of("object", "Environment variables to set.")
        | {"additionalProperties": {"type": "string"}},
        working_directory=_of("string", "The folder to run it in."),
        timeout_ms=_TIMEOUT,
        user=_of("string", "The account to run it as."),
    ),
)
APPLY_PATCH = Tool(
    "apply_patch",
    "Create, change or delete one file.\n"
    "create_file: diff is the whole file, with + before every line.\n"
    "update_file: diff has a section for each place that changes, in the file's order. A section "
    "opens with a line that is just @@. Each line after it starts with a space if it stays, - if "
    "it goes, or + if it is new. Copy about three lines that stay around each change exactly, "
    "since they locate it. Write no line numbers and no file headers. For example:\n"
    "@@\n def area(r):\n-    return 3 * r * r\n+    return pi * r * r\n"
    "delete_file: give no diff.",
    _object(
        ["type", "path"],
        type=_one_of("create_file", "update_file", "delete_file"),
        path=_of("string", "The file, relative to the workspace."),
        diff=_of("string", "Required, except for delete_file."),
    ),
)
BASH = Tool(
    "bash",
    "Run a command in a bash session on the user's machine, and get its output. The folder and "
    "the variables last from one call to the next. Nobody can answer a prompt, so use no "
    "interactive programs, and put long-running ones in the background.",
    _object(
        [],
        command=_of("string", "The command line. Required, unless you restart."),
        restart=_of("boolean", "True starts a fresh session, in place of running a command."),
    ),
)

_EDITS = (
    "view: show a file with line numbers, or list a folder.\n"
    "create: write file_text as the file.\n"
    "str_replace: put new_str in the place of old_str, which must occur exactly once in the file, "
    "white space included.\n"
    "insert: add {inserted} after the line insert_line."
)
_COMMANDS = "view", "create", "str_replace", "insert"
_EDIT_FIELDS = {
    "view_range": _list("integer", "For view: the first and last line, from 1. -1 is the end."),
    "file_text": _of("string", "For create: all of the file's text."),
    "old_str": _of("string", "For str_replace: the text to find."),
    "new_str": _of("string", "The new text."),
    "insert_line": _of("integer", "For insert: a line's number, or 0 for the file's start."),
}
_INSERT_TEXT = {"insert_text": _of("string", "For insert: the text to add.")}

MEMORY = Tool(
    "memory",
    "Keep notes in files under /memories. They outlast this conversation, so view /memories "
    "before you start a task, and write down what you will need later.\n"
    f"{_EDITS.format(inserted='insert_text')}\n"
    "delete: remove a file or a folder.\n"
    "rename: move old_path to new_path.",
    _object(
        ["command"],
        command=_one_of(*_COMMANDS, "delete", "rename"),
        path=_of("string", "It starts with /memories. Required, except for rename."),
        **_EDIT_FIELDS,
        **_INSERT_TEXT,
        old_path=_of("string", "For rename: the present path."),
        new_path=_of("string", "For rename: the new path."),
    ),
)


def text_editor(version: str) -> Tool:
    """The versions are dates. Early ones could undo, and took an insertion in `new_str`."""
    undo = ["undo_edit"] if version < "20250429" else []
    early = version < "20250728"
    return Tool(
        "str_replace_editor" if undo else "str_replace_based_edit_tool",
        "Read and edit text files on the user's machine.\n"
        + _EDITS.format(inserted="new_str" if early else "insert_text")
        + ("\nundo_edit: take back the file's last edit." if undo else ""),
        _object(
            ["command", "path"],
            command=_one_of(*_COMMANDS, *undo),
            path=_of("string", "The file or folder."),
            **_EDIT_FIELDS,
            **({} if early else _INSERT_TEXT),
        ),
    )
