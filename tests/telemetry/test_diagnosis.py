import asyncio

import openai
import pytest

from proxy.core.errors import WorkerFailed
from proxy.telemetry.account import Account
from proxy.testing import Reply, ScriptedWorker
from tests.harness import ASK, call, clients, eventually, server, stack
from tests.server.reloading import mcp_server, models, text_of
from tests.telemetry.receiver import attributes, receiving
from tests.telemetry.test_metrics import scrape, value


def named(id):
    return {"extra_headers": {"x-request-id": id}}


async def test_the_log_and_the_spans_say_why_a_request_was_slow_or_failed(model, tmp_path):
    async def queued():
        return value(await scrape(proxy), "proxy_queued_requests")

    first = Reply("High water", hold_at=4)
    dying = Reply("High water", break_at=4, message="engine died on 'When is high water?'")
    replies = first, call("a"), "<think>Hm.</think>Noon.", dying
    async with receiving("http") as receiver, ScriptedWorker(model, *replies) as worker:
        more = 'aliases = ["also"]\npool = { max_active = 1, resumes = 0 }'
        config = models(model, worker, more=more) + mcp_server("a", "required = true")
        config += '[[callers]]\nname = "search"\napi_keys = ["key"]'
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        async with (
            server(tmp_path, config=config, env=env) as served,
            clients(served.url, worker) as proxy,
        ):
            ahead = await proxy.chat(stream=True, **named("ahead"))
            create = proxy.client.chat.completions.create
            waiting = asyncio.create_task(create(model="also", messages=ASK, **named("slow")))
            await eventually(queued)
            await asyncio.sleep(0.05)
            first.release()
            await text_of(ahead)
            reply = await waiting
            with pytest.raises(openai.APIError, match="engine died"):
                await text_of(await proxy.chat(stream=True, **named("dead")))
            with pytest.raises(openai.BadRequestError):
                await proxy.chat(temperature=-1, **named("bad"))
            page = await scrape(proxy)
            log = await served.stop()

    lines = {line["request_id"]: line for line in log if line["event"] == "request"}
    slow, dead = lines["slow"], lines["dead"]
    assert 0.05 <= slow["queue"] <= slow["first_token"] + 0.001
    assert 0 < slow["tools"] < slow["seconds"] - slow["first_token"]
    assert (slow["worker"], slow["rounds"], slow["served_by"]) == (worker.url, 2, "m")
    usage = reply.usage
    assert slow["input_tokens"] == usage.prompt_tokens
    assert slow["output_tokens"] == usage.completion_tokens
    assert slow["reasoning_tokens"] == usage.completion_tokens_details.reasoning_tokens > 0
    assert slow["cached_tokens"] == usage.prompt_tokens_details.cached_tokens > 0
    assert reply.id == f"chatcmpl-{slow['own_id']}"
    assert not {"engine_error", "param"} & slow.keys()
    assert (dead["status"], dead["failed_worker"]) == (502, worker.url)
    assert dead["engine_error"].endswith("engine died on '***'")
    assert (lines["bad"]["status"], lines["bad"]["param"]) == (400, "temperature")

    spans = [(span, attributes(span)) for span in receiver.spans()]
    for id, line in lines.items():
        [(root, found)] = [each for each in spans if each[1].get("proxy.request.id") == id]
        assert found["proxy.caller"] == line["caller"] == "search"
        for key in {"queue", "first_token", "worker", "rounds", "engine_error", "param"} & {*line}:
            assert found[f"proxy.{key}"] == line[key]
        rounds = [x for span, x in spans if (span.trace_id, span.name) == (root.trace_id, "chat m")]
        assert [each["proxy.worker"] for each in rounds] == [worker.url] * line.get("rounds", 0)
        assert all(each.get("proxy.engine_error") == line.get("engine_error") for each in rounds)
        assert (sum(each.get("proxy.queue", 0) for each in rounds) >= 0.05) == (id == "slow")
    assert "high water" not in str(log) + str(receiver.traces.exports)

    route = 'route="/v1/chat/completions"'
    assert f'proxy_requests_total{{{route},status="200"}} 2.0' in page
    assert f'proxy_model_requests_total{{model="m",{route},status="200"}} 2.0' in page
    assert value(page, "proxy_model_requests_total", status="502") == 1
    assert value(page, "proxy_queue_wait_seconds_sum") >= 0.05


async def test_only_a_sane_request_id_is_taken_and_it_names_no_record(model):
    sane = "a", "1-67891233/abc_def:0.9+==", "x" * 128
    async with stack(model, "One.", "Two.") as proxy:
        for id in *sane, "", "x" * 129, "two words", "-flag", "é", '"},{"', "a\tb":
            async with proxy.http.get("/v1/models", headers={"x-request-id": id}) as reply:
                told = reply.headers["x-request-id"]
            assert told == id if id in sane else len(bytes.fromhex(told)) == 16
        create = proxy.client.responses.create
        one, two = [await create(model="m", input="?", **named("0" * 32)) for _ in range(2)]
        assert one._request_id == two._request_id == "0" * 32
        assert (await proxy.client.responses.retrieve(one.id)).output_text == "One."


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("The worker's stream broke: it can't go on", "The worker's stream broke: it can't go on"),
        ('bad value "my \\"pin\\" is 1" at 3', "bad value '***' at 3"),
        ("input_value='it's private', b'too' and `this`", "input_value='***', '***' and '***'"),
        ("CUDA out of memory\nprompt: private", "CUDA out of memory"),
        ("cut off in '" + "private " * 100 + "'", "cut off in '***'"),
    ],
)
def test_what_an_engine_quotes_is_masked(message, logged):
    assert Account().failed("worker", WorkerFailed(message)) == logged
