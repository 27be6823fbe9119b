"""One task for each Python agent library: `python_agents.py NAME`. It runs in the clients' own
environment, finds the proxy through the usual variables, and prints the final answer.
"""

import asyncio
import sys

TASK = "What is the weather where Ann lives?"


def home(person: str) -> str:
    """The city where a person lives."""
    return {"Ann": "Tromso"}[person]


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Tromso": "sleet"}[city]


async def openai_agents(deferred=False, **chaining):
    from agents import Agent, Runner, ToolSearchTool, function_tool

    tools = [function_tool(each, defer_loading=deferred) for each in (home, weather)]
    agent = Agent("helper", model="m", tools=[*tools, ToolSearchTool()] if deferred else tools)
    run = Runner.run_streamed(agent, TASK, **chaining)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai(model):
    from pydantic_ai import Agent

    async with Agent(model, tools=[home, weather]).run_stream_events(TASK) as events:
        return [event async for event in events][-1].result.output


AGENTS = {
    "agents": openai_agents,
    "agents-stored": lambda: openai_agents(auto_previous_response_id=True),
    "agents-searching": lambda: openai_agents(deferred=True),
    "pydantic-chat": lambda: pydantic_ai("openai-chat:m"),
    "pydantic-responses": lambda: pydantic_ai("openai-responses:m"),
    "pydantic-messages": lambda: pydantic_ai("anthropic:m"),
}

if __name__ == "__main__":
    print(asyncio.run(AGENTS[sys.argv[1]]()))
