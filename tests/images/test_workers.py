"""Images on token-level workers."""

import base64
import textwrap
from contextlib import asynccontextmanager

import aiohttp
import pytest
import pytest_asyncio

from proxy import ConfigError
from proxy.testing import Reply, running_proxy, write_model
from tests.api.rig import assistant, shared_loop, think, user
from tests.api.test_attachments import looked, post, text
from tests.harness import eventually
from tests.images.pictures import BLUE, GREEN, RED, png, uri
from tests.images.seeing import IMAGE_TOKENS, PAD, PLACE, SeeingWorker, vision_model

CHAT, CONTEXT = "chat/completions", 2048
A, B, C = (uri(png(colour, 4)) for colour in (RED, GREEN, BLUE))
pytestmark = shared_loop


def part(url, api=CHAT):
    if api == "messages":
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": source}
    if api == "responses":
        return {"type": "input_image", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_model(tmp_path_factory.mktemp("vision"), context_length=CONTEXT)


@asynccontextmanager
async def serving(*workers, **images):
    model = {"name": "m", "workers": [each.url for each in workers], "images": images}
    async with running_proxy({"models": [model | {"tokenizer": str(workers[0].model)}]}) as url:
        yield url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def worker(folder):
    async with SeeingWorker(folder, respond=lambda _: "Ok.") as worker:
        yield worker


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def url(worker):
    async with serving(worker, max_count=4, max_mb=0.01, origins=["HTTPS://cdn.test/"]) as url:
        yield url


@pytest.mark.parametrize("api", [CHAT, "responses", "messages"])
async def test_each_image_goes_with_its_placeholder(url, worker, api):
    history = [
        user([text(api, "One"), part(A, api), text(api, f"two {PLACE}")]),
        *looked(api, [text(api, "Shot"), part(B, api)]),
    ]
    status, warnings, reply = await post(url, api, history)
    assert (status, warnings, worker.images[-1]) == (200, "", [A, B])
    assert f"user\nOne{PLACE}two {PLACE}<|im_end|>" in worker.prompt
    assert f"<tool_response>\nShot{PLACE}\n</tool_response>" in worker.prompt
    ids, usage = worker.requests[-1].ids, reply["usage"]
    assert ids.count(*worker.encode(PAD)) == 2 * IMAGE_TOKENS
    told = usage.get("prompt_tokens") or usage["input_tokens"]
    assert told + usage.get("cache_read_input_tokens", 0) == len(ids)


async def test_images_follow_their_results_into_the_order_of_the_calls(url, worker):
    (first, one), (second, two) = looked(CHAT, [part(A)], "a"), looked(CHAT, [part(B)], "b")
    both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
    await post(url, CHAT, [user("Look."), both, two, one])
    assert worker.images[-1] == [A, B]


async def test_a_count_includes_the_images_even_beyond_the_context(url, worker):
    counts = []
    for words in "a", "a" * (CONTEXT - 100):
        history = [user([part(A, "messages"), text("messages", words)])]
        counts.append((await post(url, "messages/count_tokens", history))[2]["input_tokens"])
    assert counts[0] == len(worker.requests[-1].ids) > IMAGE_TOKENS
    assert counts[1] == counts[0] + CONTEXT - 101


async def test_the_context_is_checked_with_the_true_length(url, worker):
    def asked(length):
        return [user([part(A), text(CHAT, "a" * length)])]

    worker.queue(*["b" * 500] * 2)
    status, warnings, reply = await post(url, CHAT, asked(1500), max_tokens=400)
    assert (status, reply["usage"]["total_tokens"]) == (200, CONTEXT)
    assert warnings.endswith(f"context, {reply['usage']['completion_tokens']}")
    assert worker.requests[-2].cancelled
    status, _, reply = await post(url, CHAT, asked(1800), stream=True)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


async def test_an_old_image_gives_way_when_the_context_is_full(url, worker):
    history = [user([part(A), text(CHAT, "a" * 1350)]), *looked(CHAT, [part(B)])]
    status, warnings, _ = await post(url, CHAT, history)
    assert (status, worker.images[-1]) == (200, [B])
    assert "no room" in warnings and "no room" in worker.prompt


async def test_prompts_grow_only_while_the_images_are_the_same(url, worker):
    worker.queue(think("Secret.") + "Red.")
    await post(url, CHAT, [user([part(A)])])
    first = worker.requests[-1]
    await post(url, CHAT, [user([part(A)]), assistant("Red."), user([part(B)])])
    seen = first.ids + first.output
    assert (worker.requests[-1].ids[: len(seen)], worker.images[-1]) == (seen, [A, B])
    await post(url, CHAT, [user([part(C)]), assistant("Red."), user([part(B)])])
    assert "Secret." not in worker.prompt and worker.images[-1] == [C, B]


async def test_a_placeholder_that_the_model_wrote_is_not_sent_back(url, worker):
    worker.queue(f"Odd{PAD}.")
    await post(url, CHAT, [user([part(B)])])
    status, warnings, _ = await post(url, CHAT, [user([part(B)]), assistant("Odd."), user("Eh?")])
    assert (status, warnings, worker.images[-1]) == (200, "", [B])


async def test_old_images_go_in_batches(url, worker):
    shots, history, kept = [uri(png((n, 0, 0), 4)) for n in range(7)], [user("Watch.")], []
    for n, shot in enumerate(shots):
        history += looked(CHAT, [part(shot)], f"c{n}")
        await post(url, CHAT, history)
        kept.append([*map(shots.index, worker.images[-1])])
    assert kept[3:] == [[0, 1, 2, 3], [2, 3, 4], [2, 3, 4, 5], [4, 5, 6]]
    status, _, reply = await post(url, CHAT, [user([*map(part, shots)])])
    assert status == 400 and "the limit is 4" in reply["error"]["message"]


async def test_only_the_image_that_a_worker_cannot_read_is_lost(url, worker):
    worker.unreadable.add(bad := uri(png(RED, 5)))
    history = [user([part(A)]), *looked(CHAT, [part(bad)])]
    assert (await post(url, CHAT, history))[0] == 200
    asked = len(worker.images)
    await post(url, CHAT, history + looked(CHAT, [part(B)], "c2"))
    assert worker.images[asked - 1 :] == [[A], [A, B]]


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("https://other.test/a.png", "not a data: URI"),
        ("https://cdn.test.other.test/a.png", "not a data: URI"),
        ("https://cdn.test@other.test/a.png", "not a data: URI"),
        ("https://cdn.test/\\@other.test/", "not a data: URI"),
        ("http://cdn.test/a.png", "not a data: URI"),
        ("file:///a.png", "not a data: URI"),
        ("/a.png", "not a data: URI"),
        (uri(b"<svg>" * 9), "not a PNG"),
        ("data:image/png;base64,é", "not in base64"),
        (uri(png(RED, 4) + bytes(11_000)), "larger than 0.01 MB"),
        (None, "no URL"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_no_worker_is_given(url, worker, given, why):
    asked = len(worker.images)
    status, _, reply = await post(url, CHAT, [user([part(given)])])
    assert status == 400 and why in reply["error"]["message"]
    assert (await post(url, CHAT, [user("Look."), *looked(CHAT, [part(given)])]))[0] == 200
    assert why in worker.prompt and worker.images[asked:] == [[]]


async def test_an_image_is_taken_as_people_encode_it(url, worker):
    wrapped = "\r\n".join(textwrap.wrap(base64.b64encode(png(RED, 4)).decode(), 76))
    given = f"DATA:application/octet-stream;BASE64,{wrapped}\n", "HTTPS://CDN.test/A.png?b=c"
    await post(url, CHAT, [user([*map(part, given)])])
    assert worker.images[-1] == [A, "https://cdn.test/A.png?b=c"]


async def test_images_go_to_workers_that_see_and_outlive_one(folder):
    replies = [Reply("A red square.", break_at="A red"), " square."]
    blind, *seeing = [SeeingWorker(folder, respond=lambda _: replies.pop(0)) for _ in range(3)]
    blind.processor = ""
    async with blind, seeing[0], seeing[1], serving(blind, *seeing) as url:
        await all_up(url, seeing)
        *_, reply = await post(url, CHAT, [user([part(A)])])
        assert "not a data" in str(await post(url, CHAT, [user([part("https://cdn.test/a.png")])]))
    assert reply["choices"][0]["message"]["content"] == "A red square."
    assert [each.images for each in (blind, *seeing)] == [[], [[A]], [[A]]]
    first, second = sorted((each.requests[0] for each in seeing), key=lambda x: len(x.ids))
    assert second.ids == first.ids + first.output
    assert reply["usage"]["prompt_tokens"] == len(first.ids)
    assert second.sampling.max_tokens == CONTEXT - len(second.ids)


async def all_up(url, workers):
    async with aiohttp.ClientSession(url) as http:

        async def up():
            async with http.get("/metrics") as reply:
                page = await reply.text()
            return all(f'_healthy{{model="m",worker="{each.url}"}} 1' in page for each in workers)

        await eventually(up)


async def test_a_placeholder_can_be_configured(tmp_path):
    async with SeeingWorker(write_model(tmp_path, special=[PAD]), "Ok.") as worker:
        worker.most = 1
        async with serving(worker, placeholder=f"{PAD}\n") as url:
            await post(url, CHAT, [user([part(A)]), user([part(B), text(CHAT, "Eh?")])])
        assert f"user\n{PAD}\nEh?" in worker.prompt and worker.images == [[B]]
        with pytest.raises(ConfigError, match="no special token"):
            async with serving(worker, placeholder="<img>"):
                pass
