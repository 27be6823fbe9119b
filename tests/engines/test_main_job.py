"""The main job, through the real command with no more than `--worker URL`, on each engine.

A row of `ENGINES` starts its engine, has it serve the model as `demo`, and yields a `Worker`.
"""

import json
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from openai import AsyncOpenAI

from proxy.cli import demo
from tests import harness
from tests.engines import ollama, sglang, suite
from tests.engines.engine import (
    CONTEXT,
    DIR,
    SMALL,
    TEMPLATE,
    VLLM_ENGINE,
    VLLM_ENV,
    VLLM_SERVING,
    Engine,
    fetch,
    need,
    running_by_loads,
    running_by_metrics,
    started,
    thinking_model,
)


@dataclass
class Worker(Engine):
    """Of its `model` table only `workers` is used."""

    thinks: bool = True
    """It has the template of `thinking_model`, and can think before a forced call."""
    question: str = demo.QUESTION

    @property
    def url(self):
        return self.model["workers"][0]

    @asynccontextmanager
    async def client(self, **tables):
        env = {f"PROXY_{name.upper()}": json.dumps(table) for name, table in tables.items()}
        with TemporaryDirectory() as folder:
            async with (
                harness.server(Path(folder), "--worker", self.url, env=env) as proxy,
                AsyncOpenAI(
                    base_url=f"{proxy.url}/v1", api_key="none", max_retries=0, timeout=1100
                ) as client,
            ):
                yield client


@contextmanager
def vllm(scheme):
    port, over_grpc = 21051, scheme == "grpc"
    command = [
        *(DIR / "vllm/bin/vllm", "serve", thinking_model(), f"--port={port}"),
        *(*VLLM_SERVING, *VLLM_ENGINE, "--served-model-name=demo"),
        "--grpc" if over_grpc else "--distributed-executor-backend=uni",
    ]
    running = partial(running_by_loads if over_grpc else running_by_metrics, port)
    with started(f"main-vllm-{scheme}", command, running, **VLLM_ENV):
        yield Worker({"workers": [f"{scheme}://127.0.0.1:{port}"]}, running)


@contextmanager
def sglang_http():
    """The model's own template has no tools, so the proxy has to follow the engine's flag."""
    with sglang.serving(SMALL, "--chat-template", thinking_model() / "chat_template.jinja"):
        yield Worker({"workers": [sglang.HTTP]}, sglang.running)


@contextmanager
def sglang_native():
    with sglang.serving(thinking_model(), native=True):
        yield Worker({"workers": [sglang.GRPC]}, sglang.running)


@contextmanager
def llamacpp(router):
    """The proxy can read the router's files, but not the other's, whose path is relative."""
    port, file = 21052, DIR / f"{SMALL.name}.gguf"
    need(file)
    with TemporaryDirectory() as folder:
        for name in "demo", "other":
            Path(folder, f"{name}.gguf").symlink_to(file)
        command = [
            *("env", "--chdir", folder, DIR / "llama/bin/llama-server", "--host", "127.0.0.1"),
            *("--port", port, "--ctx-size", CONTEXT, "--parallel", 1),
            *("--chat-template-file", TEMPLATE),
            *(("--models-dir", folder) if router else ("--model", "demo.gguf", "--alias", "demo")),
        ]

        def running():
            slots = json.loads(fetch(port, "/slots?model=demo"))
            return sum(slot["is_processing"] for slot in slots)

        with started("main-llamacpp", command, running):
            # It takes no structural tags, so a forced call has no thought before it.
            question = "What time is it in the Asia/Tokyo timezone?"
            workers = {"workers": [f"http://127.0.0.1:{port}"]}
            yield Worker(workers, running, thinks=False, question=question)


@contextmanager
def ollama_with_several():
    """Its `demo` cannot think. test_ollama.py has a model that can."""
    with ollama.serving():
        yield Worker(
            {"workers": [ollama.URL]},
            ollama.running,
            endless=ollama.ENDLESS,
            thinks=False,
            question="What time is it in the Asia/Tokyo timezone?",
        )


ENGINES = {
    "vllm-grpc": partial(vllm, "grpc"),
    "vllm-http": partial(vllm, "http"),
    "sglang-http": sglang_http,
    "sglang-native": sglang_native,
    "llamacpp-gguf": partial(llamacpp, router=False),
    "llamacpp-router": partial(llamacpp, router=True),
    "ollama": ollama_with_several,
}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    with ENGINES[request.param]() as worker:
        yield worker


async def test_the_check_passes(engine):
    code, out, errors = await harness.command("check", "--worker", engine.url)
    assert code == 0, out + errors


def example(id, city):
    thought = f"They ask about {city}, so I will look up {city}."
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    calls = [{"id": id, "type": "function", "function": function}]
    return [
        {"role": "user", "content": f"What is the weather in {city}?"},
        {"role": "assistant", "reasoning_content": thought, "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "sunny"},
        {"role": "assistant", "content": f"It is sunny in {city}."},
    ]


async def test_a_thought_comes_before_a_forced_call(engine, client):
    """SmolLM2 was not trained to think, but it copies two examples of thinking."""
    if not engine.thinks:
        pytest.skip("this model has no thoughts")
    ask = {"role": "user", "content": "What is the weather in Paris?"}
    reply = await client.chat.completions.create(
        model="demo",
        messages=[*example("a", "Rome"), *example("b", "Oslo"), ask],
        tools=[suite.WEATHER],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=120,
        extra_body={"chat_template_kwargs": {"enable_thinking": True}},
    )
    (choice,) = reply.choices
    assert "Paris" in choice.message.reasoning_content, choice
    assert "think>" not in choice.message.reasoning_content + (choice.message.content or "")
    (call,) = choice.message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0


async def test_a_thought_is_held_to_its_budget_before_a_forced_call(engine, client):
    if not engine.thinks:
        pytest.skip("this model has no thoughts")
    ask = {"role": "user", "content": "What is the weather in Paris?"}
    reply = await client.chat.completions.create(
        model="demo",
        messages=[*example("a", "Rome"), *example("b", "Oslo"), ask],
        tools=[suite.WEATHER],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=120,
        extra_body={"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 4},
    )
    assert reply.choices[0].message.reasoning_content.endswith("I will answer now.")
    assert reply.choices[0].finish_reason == "tool_calls"


async def test_a_forced_call(client):
    await suite.check_call(client)


async def test_a_schema(client):
    await suite.check_schema(client)


async def test_an_mcp_round(engine):
    await suite.ask_the_time(engine, engine.question)


async def test_a_hang_up_frees_the_engine(engine, client):
    await suite.check_hang_up(engine, client, stream=True)
