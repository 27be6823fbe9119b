"""A model as an entry of Codex's catalog.

Without one, Codex guesses the context's size, and offers `apply_patch` only under OpenAI's names.
"""

from proxy.core.request import Json

_MOST_RESERVED = 32_768
_LONGEST_RESULT = 10_000
_EFFORTS = {
    "none": "Answer at once",
    "low": "Think briefly",
    "medium": "Think for a while",
    "high": "Think at length",
}
# They replace Codex's own system prompt. Codex adds its sandbox rules and the project's AGENTS.md.
_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project, through the tools that you are given.

How to work
- Carry the task through to its end. Ask only when a choice is the user's to make.
- Look before you change anything: search for the code in question, and read it. Never guess at \
what a file holds or a command prints.
- Change what the task needs and no more, in the style of the code around it. Obey any AGENTS.md \
in the folders that you touch.
- Check your work by running the nearest tests, or the program itself. If a step fails, read the \
error and try something different.
- Leave alone the changes that you did not make. Do not commit, delete data or rewrite history \
unless you are asked to.
- Your context is limited, so read long files in parts and keep the output of commands short.

How to edit
Edit files with the apply_patch tool. Paths are relative. In an update, a line that starts with a \
space stays, one with - goes, and one with + is added. Copy a few unchanged lines exactly, to mark \
the place. Each line of a new file starts with +. For example:

*** Begin Patch
*** Update File: shop/cart.py
@@
 def total(prices):
-    return max(prices)
+    return sum(prices)
*** Add File: shop/NOTES.md
+Prices are in cents.
*** Delete File: shop/old.py
*** End Patch

How to answer
A reply without a tool call ends your turn. In it, say briefly what you changed, how you checked \
it, and what is left. Claim only what you saw happen."""


def entry(name: str, rank: int, context: int | None, thinks: bool, sees: bool) -> Json:
    efforts = [{"effort": effort, "description": about} for effort, about in _EFFORTS.items()]
    result = min(context // 10, _LONGEST_RESULT) if context else _LONGEST_RESULT
    return {
        "slug": name,
        "display_name": name,
        "base_instructions": _INSTRUCTIONS,
        "priority": rank,
        "visibility": "list",
        "supported_in_api": True,
        "context_window": context,
        "max_context_window": context,
        # Codex's own margin is a tenth. This one has to hold a reply, its tools' results and then
        # the summary.
        "auto_compact_token_limit": context and context - min(context // 4, _MOST_RESERVED),
        "truncation_policy": {"mode": "tokens", "limit": result},
        "input_modalities": ["text", "image"] if sees else ["text"],
        "supported_reasoning_levels": efforts if thinks else [],
        "support_verbosity": False,
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "supports_search_tool": False,
        "experimental_supported_tools": [],
    }
