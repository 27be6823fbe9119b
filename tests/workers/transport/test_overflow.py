"""Refusals for length, in the words of the engines and hosted APIs."""

import anthropic
import pytest

from proxy.config.connection import ConnectionSettings
from proxy.core.errors import ContextOverflow, InvalidRequest, WorkerFailed
from proxy.testing import Reply, ScriptedWorker, running_proxy
from proxy.workers.transport.endpoint import Endpoint
from tests.backends.test_chat import upstream  # noqa: F401
from tests.workers.engines.http_servers import LlamaCpp

error = Endpoint("http://127.0.0.1:1", ConnectionSettings()).error
MOST = "This model's maximum context length is 4096 tokens"
TOO_LONG = [
    # vLLM
    f"{MOST}. However, your prompt contains at least 5000 input tokens, which exceeds this limit.",
    f"{MOST}. However, your request has 5000 input tokens. Please reduce the length.",
    f"{MOST}. However, you requested 5000 tokens in the messages, Please reduce the length.",
    f"{MOST}. However, you requested 5100 tokens (5000 in the messages, 100 in the completion).",
    f"{MOST}. However, you requested 100 output tokens and your prompt contains 5000 input tokens.",
    f"{MOST}, but the prompt contains 5000 input tokens",
    "You passed 5000 input tokens and requested 0 output tokens. However, the model's context "
    "length is only 4096 tokens, resulting in a maximum input length of 4096 tokens.",
    "The decoder prompt (length 5000) is longer than the maximum model length of 4096. Make sure",
    "Input prompt (5000 tokens) is too long and exceeds limit of 4096",
    # SGLang
    "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    "Input length (5000 tokens) exceeds the maximum allowed length (4096 tokens).",
    "Requested token count exceeds the model's maximum context length of 4096 tokens. You requested"
    " a total of 5100 tokens: 5000 tokens from the input messages and 100 tokens for the "
    "completion.",
    # llama.cpp
    "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "input (5000 tokens) is larger than the max context size (4096 tokens). skipping",
    # TensorRT-LLM
    "Prompt length (5000) exceeds maximum input length (4096).",
    "The sum of prompt length (5000.0), query length (0) should not exceed max_num_tokens (4096)",
    # OpenAI and OpenRouter
    f"{MOST}. However, your messages resulted in 5000 tokens. Please reduce the length.",
    f"{MOST}. However, you requested 5100 tokens (4000 in the messages, 1000 in the functions, and "
    "100 in the completion).",
    "Input tokens exceed the configured limit of 4096 tokens. Your messages resulted in "
    "5000 tokens.",
    f"{MOST}. However, you requested about 5100 tokens (5000 of text input, 100 in the output).",
]
NO_ROOM = (
    f"'max_tokens' or 'max_completion_tokens' is too large: 9000. {MOST} and your request has 37 "
    "input tokens (9000 > 4096 - 37)."
)
CHARACTERS = (
    f"{MOST}. However, your prompt contains 90000 characters (more than 80000 characters, which is "
    "the upper bound for 4096 input tokens)."
)


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        *((words, (5000, 4096, "items")) for words in TOO_LONG),
        (NO_ROOM, (37, 4096, "max_tokens")),
        (
            "max_tokens=9000 cannot be greater than max_model_len=max_total_tokens=4096.",
            (None, 4096, "max_tokens"),
        ),
        (CHARACTERS, (None, 4096, "items")),
        ("Your input exceeds the context window of this model.", (None, None, "items")),
        ("max_tokens must be at least 1, got -904.", (None, None, "items")),
    ],
)
def test_the_counts_are_read(words, facts):
    found = error(400, words)
    assert isinstance(found, ContextOverflow) and words in found.message
    assert (found.prompt_tokens, found.context_length, found.param) == facts


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [
        (400, "max_tokens must be at least 1, got 0.", InvalidRequest),
        (400, "max_tokens is too large: 9000. It supports 4096 completion tokens", InvalidRequest),
        (400, "Invalid 'tools[0].function.name': string too long.", InvalidRequest),
        (500, "Context size has been exceeded.", WorkerFailed),
        (500, "Prompt length (5000) exceeds maximum input length (4096).", ContextOverflow),
    ],
)
def test_only_a_request_that_does_not_fit_is_an_overflow(status, words, kind):
    assert type(error(status, words)) is kind


async def refusal(worker, **keys):
    async with (
        running_proxy({"models": [{"name": "m", "workers": [worker.url], **keys}]}) as url,
        anthropic.AsyncAnthropic(base_url=url, api_key="key", max_retries=0) as client,
    ):
        with pytest.raises(anthropic.BadRequestError) as caught:
            await client.messages.create(
                model="m", max_tokens=100, messages=[{"role": "user", "content": "Hi"}]
            )
    return caught.value.body["error"]["message"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (TOO_LONG[3], "prompt is too long: 5000 tokens > 4096 maximum"),
        (CHARACTERS, f"prompt is too long: The worker refused the request: {CHARACTERS}"),
        (NO_ROOM, f"The worker refused the request: {NO_ROOM}"),
    ],
)
async def test_messages_words_a_chat_upstreams_refusal(upstream, words, told):  # noqa: F811
    upstream.replies += [(400, words)] * 2
    assert await refusal(upstream, protocol="chat") == told


async def test_messages_words_a_token_level_workers_refusal(folder):
    class Older(LlamaCpp):
        def error(self, failure):
            return {"error": {"message": failure.message, "n_prompt_tokens": 5000, "n_ctx": 4096}}

    for worker in (
        ScriptedWorker(folder, Reply(refuse=400, message=TOO_LONG[7])),
        Older(folder, Reply(refuse=500, message="the request exceeds the available context size.")),
    ):
        async with worker:
            told = await refusal(worker, tokenizer=str(folder))
        assert told == "prompt is too long: 5000 tokens > 4096 maximum"
