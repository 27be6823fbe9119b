"""The Agents SDK over WebSocket, without the store: `websocket_agent.py whole|chained`."""

import asyncio
import sys

from agents import Agent, ModelSettings, function_tool, responses_websocket_session
from python_agents import TASK, home, weather


async def main(chained):
    tools = [function_tool(home), function_tool(weather)]
    agent = Agent("helper", model="m", tools=tools, model_settings=ModelSettings(store=False))
    async with responses_websocket_session() as session:
        run = await session.run(agent, TASK, auto_previous_response_id=chained)
    return run.final_output


if __name__ == "__main__":
    print(asyncio.run(main(sys.argv[1] == "chained")))
