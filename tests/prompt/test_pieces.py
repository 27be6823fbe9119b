"""Long texts are tokenized in pieces, and only for as long as that is of use."""

import asyncio
import random
import re
import threading

import pytest

from proxy import ContextOverflow, Tool
from proxy.model.pieces import PIECE, in_pieces
from proxy.prompt.counter import EXACT
from tests.harness import stack
from tests.model.conversations import user
from tests.model.models import Served, write_model
from tests.model.test_tokenizer import write_sentencepiece, write_tekken

WORDS = ["the", " the", " ", "  ", "th", "e", "\n\n", "漢字", "。", "🦜", "12", "<|im_end|>"]


def always_prefixed(folder):
    return write_sentencepiece(folder, "always", rstrip=True)


@pytest.fixture(scope="module", params=[write_sentencepiece, always_prefixed, write_tekken])
def served(request, tmp_path_factory):
    return Served(request.param(tmp_path_factory.mktemp("model")))


def prose(words):
    return "".join(random.Random(words).choices(WORDS, k=words))


@pytest.mark.parametrize(
    "text", [prose(5000), "the" * 2000, " " * 5000, "<|im_end|>" * 500], ids=len
)
def test_pieces_give_the_ids_of_the_whole(served, text):
    encode = served.model.tokenizer.encode
    pieces = list(in_pieces(encode, text, 601))
    assert len(pieces) > 5 and [id for _, ids in pieces for id in ids] == encode(text)


async def test_a_long_prompt_has_the_ids_of_the_whole_and_one_first_token(served):
    tokenizer, text = served.model.tokenizer, prose(PIECE // 2)
    assert len(text) > PIECE
    assert (await served.prompt(raw=text)).ids == tokenizer.encode(text, framed=True)
    assert await served.stage.tokenize(text, framed=False) == tokenizer.encode(text)
    prompt = await served.prompt(user(text.replace("<|im_end|>", "<|im_stop|>")))
    assert prompt.ids == tokenizer.encode(prompt.text)
    typed = await served.prompt(user(text))
    assert served.tokens(typed) == served.tokens(prompt)


async def test_every_route_stops_counting_a_prompt_that_cannot_fit(model):
    text = " " * (3 * EXACT)
    chat = {"messages": [{"role": "user", "content": text}]}
    routes = {
        "/v1/chat/completions": chat,
        "/v1/messages/count_tokens": chat,
        "/v1/responses/input_tokens": {"input": text},
        "/v1/completions": {"prompt": text},
        "/tokenize": {"prompt": text},
    }
    async with stack(model) as s:
        for route, body in routes.items():
            async with s.http.post(route, json={"model": "m"} | body) as reply:
                counted = re.search(r"(\d+) tokens", (await reply.json())["error"]["message"])
                assert reply.status == 400 and int(counted[1]) <= EXACT + PIECE, route
        async with s.http.post("/tokenize", json={"model": "m", "prompt": text[:200_000]}) as reply:
            assert (await reply.json())["count"] == 200_000, "a little too long is still counted"


async def test_a_huge_tool_is_refused_before_it_is_escaped(tmp_path):
    served = Served(write_model(tmp_path), context_length=1000)
    with pytest.raises(ContextOverflow) as refusal:
        await served.prompt(user("Hi"), tools=(Tool("f", "<" * 3 * EXACT),))
    assert refusal.value.prompt_tokens < 2 * EXACT


async def test_an_abandoned_prompt_is_dropped_and_a_huge_one_holds_up_no_other(tmp_path):
    served = Served(write_model(tmp_path), context_length=100 * EXACT)
    vocabulary = served.model.tokenizer.vocabulary
    encode, seen, go_on = vocabulary.encode, [], threading.Event()

    def slowly(text, framed):
        if "~" in text:
            seen.append(len(text))
            go_on.wait(60)
        return encode(text, framed)

    vocabulary.encode = slowly
    huge = [asyncio.create_task(served.prompt(raw="~ x" * 2 * EXACT)) for _ in range(3)]
    while not seen:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert len((await served.prompt(raw="x" * 20_000)).ids) == 20_000
    for task in huge:
        task.cancel()
    await asyncio.wait(huge)
    go_on.set()
    with pytest.raises(ContextOverflow):  # It waits for its turn behind them.
        await Served(tmp_path, context_length=10).prompt(raw="x" * 5 * EXACT)
    assert sum(seen) < 2 * PIECE
