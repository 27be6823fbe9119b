"""How much of each prompt a real engine finds in its cache, over a ten-turn tool loop.

    python benchmarks/cached.py MODEL URL [URL ...]

Each URL ends in /v1, and is the proxy or an engine's own frontend. The client acts as most do: it
drops the model's thoughts, and writes its arguments anew. Start vLLM with
--enable-prompt-tokens-details, or it reports no cached tokens.
"""

import argparse
import json
import secrets
from itertools import pairwise

from openai import OpenAI

PORTS = ("Cork", "Oslo", "Brest", "Vigo", "Bergen", "Porto", "Leith", "Kiel", "Cadiz", "Riga")
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOL = {"name": "get_tide", "description": "The next high water in a port", "parameters": SCHEMA}


def loop(url: str, model: str, extra: dict) -> list[tuple[int, int, int]]:
    """Each turn's prompt, cached and output tokens."""
    client, turns = OpenAI(base_url=url, api_key="none", timeout=1800), []
    task = f"Look up the tide in {PORTS[0]}. Each result names the next port to look up."
    # The random start keeps one run from finding another's tokens.
    messages: list = [{"role": "system", "content": f"Log {secrets.token_hex(4)}. Use the tool."}]
    messages.append({"role": "user", "content": task})
    for port in (*PORTS[1:], None):
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[{"type": "function", "function": TOOL}],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=200,
            extra_body=extra,
        )
        message, usage = reply.choices[0].message, reply.usage
        details = usage.prompt_tokens_details
        turns.append((usage.prompt_tokens, details.cached_tokens, usage.completion_tokens))
        call = message.tool_calls[0].to_dict()
        arguments = json.loads(call["function"]["arguments"])
        call["function"]["arguments"] = json.dumps(arguments, separators=(",", ":"))
        result = f"High water is at noon. Now look up {port}."
        messages.append({"role": "assistant", "content": message.content, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description="Count an engine's cached tokens in a tool loop.")
    parser.add_argument("model")
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--extra", type=json.loads, default={}, help="more fields, as JSON")
    options = parser.parse_args()
    print(
        "| Server | Prompt tokens | Cached | Seen before, but computed again |\n|---|---|---|---|"
    )
    for url in options.urls:
        turns = loop(url, options.model, options.extra)
        prompts, cached, _ = map(sum, zip(*turns, strict=True))
        # An engine never computes the last token that it writes.
        again = sum(max(a[0] + a[2] - 1 - b[1], 0) for a, b in pairwise(turns))
        print(f"| {url} | {prompts} | {cached} | {again} |", turns, flush=True)


if __name__ == "__main__":
    main()
