"""The Python SDKs with their vendors' built-in tools: `python_operator.py NAME`. It runs in the
clients' own environment, works in the current folder, and prints the result.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

from agents import Agent, ApplyPatchTool, Runner, ShellTool, WebSearchTool, apply_diff


def shell(request):
    lines = request.data.action.commands
    return "".join(subprocess.check_output(line, shell=True, text=True) for line in lines)


class Editor:
    def create_file(self, operation):
        Path(operation.path).write_text(apply_diff("", operation.diff, mode="create"))

    def update_file(self, operation):
        file = Path(operation.path)
        file.write_text(apply_diff(file.read_text(), operation.diff))

    def delete_file(self, operation):
        Path(operation.path).unlink()


async def openai_agents(stored):
    tools = [ShellTool(executor=shell), ApplyPatchTool(editor=Editor()), WebSearchTool()]
    agent = Agent("operator", model="m", tools=tools)
    run = Runner.run_streamed(agent, "Correct the notes.", auto_previous_response_id=stored)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def remembering():
    from anthropic import AsyncAnthropic
    from anthropic.tools.memory import BetaAsyncLocalFilesystemMemoryTool

    runner = AsyncAnthropic().beta.messages.tool_runner(
        model="m",
        max_tokens=1000,
        messages=[{"role": "user", "content": "Take notes."}],
        tools=[BetaAsyncLocalFilesystemMemoryTool(base_path=".")],
    )
    return (await runner.until_done()).content[0].text


async def pydantic_ai(model):
    from pydantic_ai import Agent, WebSearchTool
    from pydantic_ai.capabilities import NativeTool

    agent = Agent(model, capabilities=[NativeTool(WebSearchTool())])
    async with agent.run_stream_events("What do pelicans eat?") as events:
        first = [event async for event in events][-1].result
    second = await agent.run("Sure?", message_history=first.all_messages())
    parts = [part for message in second.all_messages() for part in message.parts]
    return [part.content for part in parts if part.part_kind == "builtin-tool-return"]


AGENTS = {
    "whole": lambda: openai_agents(stored=False),
    "stored": lambda: openai_agents(stored=True),
    "memory": remembering,
    "pydantic-responses": lambda: pydantic_ai("openai-responses:m"),
    "pydantic-messages": lambda: pydantic_ai("anthropic:m"),
}

if __name__ == "__main__":
    print(asyncio.run(AGENTS[sys.argv[1]]()))
