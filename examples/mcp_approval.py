"""Works on a repository through the proxy's git server, and asks before each change.

Start `proxy --config examples/mcp.toml`, then, from the root of this repository:

python examples/mcp_approval.py "Create a branch named trial."
"""

import os
import sys

from openai import OpenAI, omit

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)
model = client.models.list().data[0].id
items = [{"role": "user", "content": " ".join(sys.argv[1:]) or "Describe the last three commits."}]
previous = omit

while items:
    response = client.responses.create(
        model=model,
        instructions=f"The repository is at {os.getcwd()}.",
        input=items,
        tools=[{"type": "mcp", "server_label": "git"}],
        previous_response_id=previous,
    )
    items, previous = [], response.id
    for item in response.output:
        if item.type == "mcp_call":
            print(f"{item.name}({item.arguments}): {item.status}")
        elif item.type == "mcp_approval_request":
            approve = input(f"Run {item.name}({item.arguments})? [y/N] ").lower().startswith("y")
            answer = {"approval_request_id": item.id, "approve": approve}
            items.append({"type": "mcp_approval_response", **answer})

print(response.output_text)
