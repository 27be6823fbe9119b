"""A small agent on the `openai` SDK. It runs its own tool; the proxy runs the MCP ones.

python examples/agent.py "What time is it in Tokyo, and what is 21 C in Fahrenheit?"
"""

import json
import os
import sys

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)
CONVERT = {
    "type": "function",
    "function": {
        "name": "to_fahrenheit",
        "description": "Convert a temperature from Celsius.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"celsius": {"type": "number"}},
            "required": ["celsius"],
            "additionalProperties": False,
        },
    },
}

model = client.models.list().data[0].id
question = " ".join(sys.argv[1:]) or "What time is it in Tokyo, and what is 21 C in Fahrenheit?"
messages = [{"role": "user", "content": question}]

for _ in range(5):
    reply = client.chat.completions.create(model=model, messages=messages, tools=[CONVERT])
    message = reply.choices[0].message
    for done in getattr(message, "mcp_calls", []):
        print(f"the proxy ran {done['name']}({done['arguments']})")
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(message)
    for call in message.tool_calls:
        print(f"we run {call.function.name}({call.function.arguments})")
        fahrenheit = json.loads(call.function.arguments)["celsius"] * 9 / 5 + 32
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{fahrenheit:g}"})
