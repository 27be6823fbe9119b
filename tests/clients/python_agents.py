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


async def openai_agents(deferred=False, task=TASK, **chaining):
    from agents import Agent, Runner, ToolSearchTool, function_tool

    tools = [function_tool(each, defer_loading=deferred) for each in (home, weather)]
    agent = Agent("helper", model="m", tools=[*tools, ToolSearchTool()] if deferred else tools)
    run = Runner.run_streamed(agent, task, **chaining)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def in_a_conversation():
    from openai import AsyncOpenAI

    conversation = await AsyncOpenAI().conversations.create()
    await openai_agents(conversation_id=conversation.id)
    return await openai_agents(task="And tomorrow?", conversation_id=conversation.id)


async def in_a_session():
    from agents import OpenAIConversationsSession

    session = OpenAIConversationsSession()
    await openai_agents(session=session)
    await session.add_items([{"role": "user", "content": f"Note {n}."} for n in range(25)])
    assert (await session.pop_item())["content"][0]["text"] == "Note 24."
    resumed = OpenAIConversationsSession(conversation_id=session.session_id)
    answer = await openai_agents(task="And tomorrow?", session=resumed)
    await resumed.clear_session()
    return answer


async def pydantic_ai(model):
    from pydantic_ai import Agent

    async with Agent(model, tools=[home, weather]).run_stream_events(TASK) as events:
        return [event async for event in events][-1].result.output


AGENTS = {
    "agents": openai_agents,
    "agents-stored": lambda: openai_agents(auto_previous_response_id=True),
    "agents-conversation": in_a_conversation,
    "agents-session": in_a_session,
    "agents-searching": lambda: openai_agents(deferred=True),
    "pydantic-chat": lambda: pydantic_ai("openai-chat:m"),
    "pydantic-responses": lambda: pydantic_ai("openai-responses:m"),
    "pydantic-messages": lambda: pydantic_ai("anthropic:m"),
}

if __name__ == "__main__":
    print(asyncio.run(AGENTS[sys.argv[1]]()))
