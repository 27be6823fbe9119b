"""A request that is sent again goes on from the calls that were made for it."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import anthropic
import httpx2
import openai
import pytest
import pytest_asyncio

from proxy.store import Store
from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.api.rig import check_response_events, think
from tests.harness import call
from tests.mcp.servers import Harbour, key
from tests.middleware.mcp.conversation import in_order, outputs
from tests.middleware.mcp.test_approvals import HARBOUR, answer

pytestmark = pytest.mark.asyncio(loop_scope="module")

FIRST, RETRY = ({"x-stainless-retry-count": count} for count in "01")
CAREFUL = [HARBOUR | {"require_approval": {"always": {"tool_names": ["pay"]}}}]


@dataclass
class Site:
    """Two replicas with one store."""

    worker: ScriptedWorker
    harbour: Harbour
    urls: tuple[str, str]
    http: aiohttp.ClientSession
    client: openai.AsyncOpenAI

    async def post(self, text, headers, replica=0, **fields):
        body = fields | {"model": "m", "messages": [{"role": "user", "content": text}]}
        url = f"{self.urls[replica]}/v1/chat/completions"
        async with self.http.post(url, json=body, headers=headers) as reply:
            return reply.status, await reply.json()

    async def results(self, *arguments, **fields):
        status, body = await self.post(*arguments, **fields)
        assert status == 200, body
        return [each["output"] for each in body["choices"][0]["message"].get("mcp_calls", [])]

    def booked(self, berth):
        return self.harbour.count(f"booked {berth}")


def books_once(request):
    """A model that books the berth that it is asked for, unless it sees that it has."""
    berth = re.search(r"Book (\w+)", request.text)[1]
    return "Booked." if f"receipt {berth}" in request.text else call("book", key=berth)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(model, harbour, tmp_path_factory):
    async with ScriptedWorker(model, respond=books_once) as worker:
        settings = {
            "models": [{"name": "m", "workers": [worker.url], "tokenizer": str(model)}],
            "mcp": {"servers": {"harbour": harbour.table(forward_headers=["X-User"])}},
            "middleware": {"constraints": {"compile_seconds": 0}},
            "store": {"path": str(tmp_path_factory.mktemp("store") / "store.db"), "timeout": 2},
        }
        async with (
            running_proxy(settings) as one,
            running_proxy(settings) as other,
            aiohttp.ClientSession() as http,
            openai.AsyncOpenAI(base_url=f"{one}/v1", api_key="key", max_retries=0) as client,
        ):
            yield Site(worker, harbour, (one, other), http, client)


class Balancer(httpx2.AsyncHTTPTransport):
    """Gives up on a first attempt when `stalled` is set, and sends the retry to the other replica.
    Unless it `hangs_up`, the first replica never learns of that."""

    def __init__(self, site, stalled, hangs_up):
        super().__init__()
        self.site, self.stalled, self.hangs_up, self.first = site, stalled, hangs_up, None

    async def handle_async_request(self, request):
        if self.first:
            request.url = request.url.copy_with(port=httpx2.URL(self.site.urls[1]).port)
            return await super().handle_async_request(request)
        self.first = asyncio.create_task(super().handle_async_request(request))
        await self.stalled()
        if self.hangs_up:
            self.first.cancel()
        raise httpx2.ReadTimeout("timed out")


@asynccontextmanager
async def retrying(site, stalled, hangs_up=True):
    """The official SDKs with their default retries, and the first attempt's task."""
    balancer = Balancer(site, stalled, hangs_up)
    async with httpx2.AsyncClient(transport=balancer) as http:
        shared = {"api_key": "key", "http_client": http}
        gpt = openai.AsyncOpenAI(base_url=f"{site.urls[0]}/v1", **shared)
        yield gpt, anthropic.AsyncAnthropic(base_url=site.urls[0], **shared), balancer


def asking(berth):
    return {"model": "m", "messages": [{"role": "user", "content": f"Book {berth}"}]}


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_the_sdks_retry_goes_on_after_a_timeout_in_round_two(site, api):
    berth, stuck = key(), Reply("Never", hold_at=1)
    site.worker.queue(think("Free.") + "One moment." + call("book", key=berth), stuck)
    async with retrying(site, stuck.held.wait) as (gpt, claude, _):
        if api == "chat":
            reply = await gpt.chat.completions.create(**asking(berth))
            assert outputs(reply) == [f"receipt {berth}"]
        elif api == "responses":
            reply = await gpt.responses.create(model="m", input=f"Book {berth}")
        else:
            reply = await claude.messages.create(max_tokens=999, **asking(berth))
    assert in_order(reply.model_dump_json(), "One moment.", "Booked.") and site.booked(berth) == 1
    assert "Free." in reply.model_dump_json()
    assert in_order(site.worker.requests[-1].text, "Free.", "One moment.", f"receipt {berth}")


async def test_a_retry_waits_for_a_call_under_way_and_the_first_attempt_starts_no_other(site):
    slow, berth = key(), key()
    site.worker.queue(call("slow_write", key=slow))
    started = lambda: site.harbour.noted(f"started {slow}")  # noqa: E731
    async with retrying(site, started, hangs_up=False) as (gpt, _, balancer):
        retry = asyncio.create_task(gpt.chat.completions.create(**asking(berth)))
        await started()
        await asyncio.sleep(3)  # Longer than a silent call is waited for.
        site.harbour.release(slow)
        assert outputs(await retry) == [f"done {slow}", f"receipt {berth}"]
        assert (await balancer.first).status_code == 409
    assert site.harbour.count(f"started {slow}") == site.booked(berth) == 1


async def test_an_interrupted_call_is_told_as_unknown(site):
    slow = key()
    site.worker.queue(call("slow_write", key=slow), "I cannot tell.")
    async with retrying(site, lambda: site.harbour.noted(f"started {slow}")) as (gpt, _, _):
        [told] = outputs(await gpt.chat.completions.create(**asking(slow)))
    assert "outcome of this call is unknown" in told and told in site.worker.requests[-1].text
    assert site.harbour.count(f"started {slow}") == 1


async def test_a_call_whose_replica_has_gone_silent_is_told_as_unknown(site, monkeypatch):
    berth, put = key(), Store.put

    async def dead(store, caller, kind, *rest, **options):
        return None if kind == "outcome" else await put(store, caller, kind, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", dead)
        await site.results(f"Book {berth}", FIRST)
    site.worker.queue("I cannot tell.")
    [told] = await site.results(f"Book {berth}", RETRY, 1)
    assert "unknown" in told and site.booked(berth) == 1


@pytest.mark.parametrize("winner", [0, 1])
@pytest.mark.parametrize("same", [True, False])
async def test_of_two_attempts_in_their_first_round_only_one_runs_tools(site, winner, same):
    berths = [key()] * 2 if same else [key(), key()]
    replies, attempts = [Reply(call("book", key=berth), hold_at=1) for berth in berths], []
    site.worker.queue(*replies, *["Booked."] * (2 - winner))
    for replica, headers in enumerate((FIRST, RETRY)):
        attempts.append(asyncio.create_task(site.post(f"Book {berths[0]}", headers, replica)))
        await replies[replica].held.wait()
    for index in winner, 1 - winner:
        replies[index].release()
        await attempts[index]
    (first, _), (status, body) = [each.result() for each in attempts]
    assert (first, status) == (409 if winner else 200, 200)
    assert body["choices"][0]["message"]["mcp_calls"][-1]["output"] == f"receipt {berths[winner]}"
    assert sum(map(site.booked, set(berths))) == 1


async def test_first_attempts_are_never_taken_for_retries(site):
    berth = key()
    await asyncio.gather(*(site.results(f"Book {berth}", FIRST, n % 2) for n in range(4)))
    await site.results(f"Book {berth}", {})
    assert site.booked(berth) == 5
    # Nor is its retry taken for that of an equal request before it.
    site.worker.queue(Reply(refuse=400))
    assert (await site.post(f"Book {berth}", FIRST))[0] == 400
    await site.results(f"Book {berth}", RETRY)
    assert site.booked(berth) == 6
    await site.results(f"Book {berth}", {"x-stainless-retry-count": "2"})
    assert site.booked(berth) == 6


@pytest.mark.parametrize("again", [RETRY, {"Idempotency-Key": "shared"}])
async def test_a_record_is_its_callers_alone(site, again):
    berth = key()
    for name in key(), key():
        for _ in range(2):
            await site.results(f"Book {berth}", again | {"Authorization": f"Bearer {name}"})
    assert site.booked(berth) == 2


async def test_users_of_one_key_are_told_apart_by_the_headers_that_servers_get(site):
    berth = key()
    for user in "ann", "bob", "ann":
        await site.results(f"Book {berth}", RETRY | {"X-User": user})
    assert site.booked(berth) == 2


async def test_a_long_body_is_known_again(site):
    berth, other, long = key(), key(), {"user": "x" * 600_000}
    for text, headers in (berth, FIRST), (berth, RETRY), (other, RETRY):
        await site.results(f"Book {text}", headers, **long)
    assert site.booked(berth) == site.booked(other) == 1


async def test_a_key_stands_for_one_body(site):
    berth, other, named = key(), key(), {"Idempotency-Key": key()}
    await site.results(f"Book {berth}", named, seed=1, top_p=1)
    assert await site.results(f"Book {berth}", named, 1, top_p=1, seed=1) == [f"receipt {berth}"]
    for text, headers in (f"Book {other}", named), (f"Book {berth}", named | {"X-User": "bob"}):
        status, body = await site.post(text, headers, seed=1, top_p=1)
        assert (status, body["error"]["code"]) == (422, "idempotency_key_reused")
    await site.results(f"Book {berth}", RETRY | {"Idempotency-Key": key()}, seed=1, top_p=1)
    assert (site.booked(berth), site.booked(other)) == (2, 0)


async def test_many_requests_with_one_key_at_once_run_a_tool_once(site):
    berth, named = key(), {"Idempotency-Key": key()}
    replies = await asyncio.gather(*(site.post(f"Book {berth}", named, n % 2) for n in range(6)))
    assert {200} <= {status for status, _ in replies} <= {200, 409}
    assert await site.results(f"Book {berth}", named) == [f"receipt {berth}"]
    assert site.booked(berth) == 1


async def test_a_streamed_resend_is_the_same_reply_within_the_same_budget(site):
    berth, seen = key(), []
    rounds = ["First." + call("echo", text="tide"), "Then." + call("book", key=berth)]
    site.worker.queue(*rounds)
    options = {"max_tool_calls": 2, "extra_headers": {"Idempotency-Key": key()}}
    for _ in range(2):
        ask = site.client.responses.stream(model="m", input=f"Book {berth}", **options)
        async with ask as stream:
            events = [event.to_dict(warnings=False) async for event in stream]
        check_response_events(events)
        response = events[-1]["response"]
        output = re.sub(r'"id": "\w+"', "", json.dumps(response["output"]))
        seen.append((output, response["usage"]["output_tokens"]))
    assert seen[0] == seen[1] and site.booked(berth) == 1
    assert (
        "slow_write" not in site.worker.requests[-1].text
    )  # No call is left, so no tool is shown.


async def test_a_request_that_runs_no_tool_leaves_the_store_and_its_body_alone(site, monkeypatch):
    for name in "put", "get", "get_many", "take":
        monkeypatch.delattr(Store, name)
    monkeypatch.delattr("proxy.middleware.mcp.resends.Attempt.digest")
    site.worker.queue("Hello.")
    assert await site.results("Hi", FIRST) == []


async def approving(site, berth):
    site.worker.queue(call("pay", key=berth, amount=1))
    asked = await site.client.responses.create(model="m", input=f"Book {berth}", tools=CAREFUL)
    return lambda approve=True, **more: site.client.responses.create(
        model="m",
        input=answer(asked, approve),
        tools=CAREFUL,
        previous_response_id=asked.id,
        **more,
    )


async def test_a_resent_approval_gets_the_recorded_results(site):
    berth = key()
    send = await approving(site, berth)
    site.worker.queue(Reply(refuse=400), call("book", key=berth), Reply(refuse=400))
    for _ in range(2):  # The model fails after the approved call, and then after the next.
        with pytest.raises(openai.APIStatusError):
            await send()
    reply = await send()
    results = [item.output for item in reply.output if item.type == "mcp_call"]
    assert results == ["paid with 4111 1111 1111 1111", f"receipt {berth}"]
    site.worker.queue("Paid.")
    assert "4111" in (await send(temperature=0)).model_dump_json()
    assert site.harbour.count(f"paid {berth}") == site.booked(berth) == 1
    with pytest.raises(openai.BadRequestError, match="already approved"):
        await send(False)


async def test_a_declined_call_stays_declined(site):
    berth = key()
    send = await approving(site, berth)
    site.worker.queue("Very well.", "Very well.")
    for _ in range(2):
        await send(False)
        assert "declined this call" in site.worker.requests[-1].text
    with pytest.raises(openai.BadRequestError, match="already declined"):
        await send()
    assert not site.harbour.count(f"paid {berth}")
