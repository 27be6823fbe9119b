"""The Agents SDK with a session that it compacts after each run: `compacting_agent.py MODE`."""

import asyncio
import sys

from agents import Agent, Runner, SQLiteSession, function_tool
from agents.memory import OpenAIResponsesCompactionSession
from python_agents import TASK, home


async def main(mode):
    session = OpenAIResponsesCompactionSession(
        "talk",
        SQLiteSession("talk"),
        model="gpt-5.5",  # The SDK refuses a name that is not like OpenAI's.
        compaction_mode=mode,
        should_trigger_compaction=lambda _: True,
    )
    agent = Agent("helper", model="m", instructions="Be brief.", tools=[function_tool(home)])
    await Runner.run(agent, TASK, session=session)
    return (await Runner.run(agent, "And her coat?", session=session)).final_output


if __name__ == "__main__":
    print(asyncio.run(main(sys.argv[1])))
