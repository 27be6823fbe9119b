"""Health, retries, deadlines, admission and cancellation."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from proxy import Round
from proxy.config.models import ModelSettings
from proxy.core.errors import InvalidRequest, Overloaded, Unavailable, WorkerFailed, WorkerTimeout
from proxy.testing import Reply, ScriptedWorker, running_proxy
from proxy.testing.script import Failure
from proxy.workers import Pool
from tests.harness import clients
from tests.workers.pool.rig import NO_CHECKS, content, drain, rig, until


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, {"model": "m", **labels}) or 0


async def test_a_pool_starts_before_its_workers(one, tmp_path):
    await one.stop()
    pool = Pool(ModelSettings(name="m", workers=[one.url]))
    pool.start()
    try:
        [status] = await pool.status()
        assert (status.name, status.info, pool.ready) == (one.url, None, False)
        assert status.error
        await one.start()
        assert (await pool.info()).protocol == "vllm"
        assert pool.ready
        assert await pool.fetch_tokenizer(tmp_path)
    finally:
        await pool.aclose()


async def test_a_worker_that_cannot_send_its_tokenizer_still_names_it(folder):
    class FromHub(ScriptedWorker):
        async def get_tokenizer(self, *_):
            raise Failure(500, "No tokenizer files found in org/model")

    async with FromHub(folder, "ok") as worker, asyncio.timeout(30):
        settings = {"models": [{"name": "m", "workers": [worker.url]}]}
        async with running_proxy(settings) as url, clients(url, worker) as proxy:
            assert (await proxy.chat()).choices[0].message.content == "ok"


async def test_fetching_the_tokenizer_has_a_deadline(folder, tmp_path):
    class Stuck(ScriptedWorker):
        async def get_tokenizer(self, *_):
            await asyncio.Event().wait()

    async with (
        Stuck(folder) as worker,
        rig(folder, worker, pool={"silence_timeout": 0.1}) as stage,
    ):
        with pytest.raises(WorkerTimeout):
            await stage.pool.fetch_tokenizer(tmp_path)


async def test_an_unhealthy_worker_leaves_and_returns(folder, one, two):
    async with rig(folder, one, two) as stage:
        one.healthy = False
        await stage.until_up(False, True)
        assert metric("proxy_worker_healthy", worker=one.url) == 0
        assert {content(await stage.run(f"q{n}")) for n in range(4)} == {"two"}
        two.healthy = False
        await stage.until_up(False, False)
        with pytest.raises(Unavailable):
            await stage.run()
        one.healthy = True
        await stage.until_up(True, False)
        assert metric("proxy_worker_healthy", worker=one.url) == 1
        assert content(await stage.run()) == "one"


async def test_a_restarted_worker_is_described_anew(folder, one):
    async with rig(folder, one) as stage:
        await one.stop()
        await stage.until_up(False)
        async with ScriptedWorker(folder, "ok", port=one.port, context_length=50) as smaller:
            await stage.until_up(True)
            await stage.run("x" * 10)
    assert smaller.requests[0].sampling.max_tokens == 40


@pytest.mark.parametrize(
    "fault",
    [{"refuse": 429}, {"refuse": 500}, {"refuse": 503}, {"break_at": 0}, {"hold_at": 0}],
    ids=str,
)
async def test_a_round_moves_before_its_first_output(folder, one, two, fault):
    one.queue(Reply("one", **fault))
    retries = metric("proxy_worker_retries_total")
    async with rig(folder, one, two, pool={"first_token_timeout": 1}) as stage:
        assert content(await stage.run()) == "two"
        assert await stage.active() == [0, 0]
    assert metric("proxy_worker_retries_total") == retries + 1
    assert one.requests[0].id != two.requests[0].id


async def test_a_broken_stream_is_an_error_where_none_is_resumed(folder, one, two):
    one.queue(Reply("one", break_at=2))
    async with rig(folder, one, two, pool={"resumes": 0}) as stage:
        with pytest.raises(WorkerFailed):
            await stage.run()
        assert await stage.active() == [0, 0]
    assert not two.requests


async def test_a_request_at_fault_costs_no_retry_and_no_worker(folder, one, two):
    one.respond = two.respond = lambda _: Reply(refuse=400)
    async with rig(folder, one, two, pool={"health_interval": NO_CHECKS}) as stage:
        for _ in range(8):
            with pytest.raises(InvalidRequest):
                await stage.run()
        assert await stage.up() == [True, True]
    assert len(one.requests) + len(two.requests) == 8


async def test_retries_can_be_turned_off(folder, one, two):
    one.queue(Reply(refuse=503))
    async with rig(folder, one, two, pool={"retries": 0}) as stage:
        with pytest.raises(Unavailable):
            await stage.run()
    assert not two.requests


async def test_the_budget_keeps_retries_from_doubling_the_load(folder, one, two):
    one.respond = two.respond = lambda _: Reply(refuse=429)
    async with rig(folder, one, two) as stage:
        rounds = (stage.run(f"q{n}") for n in range(100))
        errors = await asyncio.gather(*rounds, return_exceptions=True)
        assert await stage.up() == [True, True]
    assert {type(error) for error in errors} == {Overloaded}
    assert 120 <= len(one.requests) + len(two.requests) <= 140


async def test_all_that_waits_on_a_dying_worker_moves(folder, one, two):
    one.respond = lambda _: Reply("one", hold_at=0)
    release = Reply("two", hold_at=0)
    two.respond = lambda _: release
    async with rig(folder, one, two) as stage:
        rounds = asyncio.gather(*(stage.run(f"q{n}") for n in range(100)))
        await one.received(50)
        await one.stop()
        release.release()
        assert {content(events) for events in await rounds} == {"two"}


async def test_a_round_stops_waiting_for_a_worker_that_fails_its_checks(folder, one, two):
    one.queue(Reply("one", hold_at=0))
    async with rig(folder, one, two) as stage:
        round_ = asyncio.create_task(stage.run())
        await one.received()
        one.healthy = False
        assert content(await round_) == "two"


async def test_a_stream_outlives_its_workers_ejection(folder, one, two):
    one.queue(reply := Reply("one", hold_at=1))
    async with rig(folder, one, two) as stage:
        stream = await stage.open()
        one.healthy = False
        await stage.until_up(False, True)
        reply.release()
        assert content(await drain(stream)) == "one"


async def test_a_worker_that_passes_checks_and_fails_rounds_is_ejected_unless_last(
    folder, one, two
):
    one.respond = lambda _: Reply(refuse=500)
    async with rig(folder, one, two, pool={"health_interval": NO_CHECKS}) as stage:
        assert {content(await stage.run(f"q{n}")) for n in range(8)} == {"two"}
        assert len(one.requests) == 3
        two.respond = one.respond
        for _ in range(5):
            with pytest.raises(WorkerFailed):
                await stage.run()
        assert await stage.up() == [False, True]


async def test_the_first_token_has_a_deadline(folder, one):
    one.queue(Reply("late", hold_at=0))
    async with rig(folder, one, pool={"first_token_timeout": 0.1}) as stage:
        with pytest.raises(WorkerTimeout, match="first_token_timeout"):
            await stage.run()
        await until(lambda: one.active == 0)


async def test_silence_has_a_deadline(folder, one):
    one.queue(Reply("late", hold_at=2))
    async with rig(folder, one, pool={"silence_timeout": 0.1, "resumes": 0}) as stage:
        with pytest.raises(WorkerTimeout, match="silence_timeout"):
            await stage.run()
        assert asyncio.current_task().cancelling() == 0
        await one.requests[0].ended.wait()
        assert one.requests[0].cancelled


async def test_a_slow_reader_is_not_the_workers_silence(folder, one):
    async with rig(folder, one, pool={"silence_timeout": 0.5}) as stage:
        stream = await stage.open()
        await asyncio.sleep(1.1)
        assert content(await drain(stream)) == "one"


@pytest.mark.parametrize("when", ["waiting", "unread", "reading"])
async def test_leaving_frees_the_worker_and_the_place(folder, one, when):
    one.queue(reply := Reply("long", hold_at=0 if when == "waiting" else 1))
    async with rig(folder, one, pool={"max_active": 1, "max_queued": 0}) as stage:
        if when == "unread":
            await (await stage.open()).aclose()
        else:
            round_ = asyncio.create_task(stage.run())
            await reply.held.wait()
            if when == "reading":
                await asyncio.sleep(0.05)
            round_.cancel()
            with pytest.raises(asyncio.CancelledError):
                await round_
        await one.requests[0].ended.wait()
        assert one.requests[0].cancelled
        assert metric("proxy_worker_active_requests", worker=one.url) == 0
        assert content(await stage.run()) == "one"


async def test_the_queue_is_bounded_and_in_order(folder, one):
    one.queue(Reply("long", hold_at=1))
    async with rig(folder, one, pool={"max_active": 1, "max_queued": 3}) as stage:
        running = await stage.open("a")
        waiting = [asyncio.create_task(stage.run(text)) for text in "bcd"]
        await until(lambda: metric("proxy_queued_requests") == 3)
        with pytest.raises(Overloaded):
            await stage.run("e")
        waiting.append(asyncio.create_task(stage.run("f", request={"round": Round(resumed=True)})))
        waiting.pop(1).cancel()
        await running.aclose()
        await asyncio.gather(*waiting)
    assert [request.text for request in one.requests] == list("abdf")
    assert metric("proxy_queued_requests") == 0


async def test_waiting_in_the_queue_has_a_deadline(folder, one):
    one.queue(Reply("long", hold_at=1))
    pool = {"max_active": 1, "queue_timeout": 0.05}
    async with rig(folder, one, pool=pool) as stage, await stage.open():
        with pytest.raises(Overloaded, match="queue_timeout"):
            await stage.run()


class SlowToCheck(ScriptedWorker):
    stalled = busy = False
    missed = 0

    def handlers(self):
        handlers, name = super().handlers(), "vllm.grpc.engine.VllmEngine/HealthCheck"

        async def check(*arguments):
            if self.busy:
                self.missed += 1
                raise Failure(429, "Concurrent RPC limit exceeded!")
            if self.stalled:
                self.missed += 1
                await asyncio.Event().wait()
            return await handlers[name](*arguments)

        return handlers | {name: check}


async def test_a_worker_too_busy_for_its_checks_stays(folder):
    async with SlowToCheck(folder) as worker, rig(folder, worker) as stage:
        worker.busy = True
        await until(lambda: worker.missed > 2)
        assert await stage.up() == [True]


async def test_output_makes_up_for_a_check_that_times_out(folder):
    async with (
        SlowToCheck(folder, Reply("x" * 4000, pace=0.01)) as worker,
        rig(folder, worker, pool={"health_timeout": 0.3}) as stage,
    ):
        async with await stage.open() as stream:
            worker.stalled = True
            while worker.missed < 3:
                await anext(stream)
            assert await stage.up() == [True]
        await stage.until_up(False)
        assert "health_timeout" in (await stage.pool.status())[0].error
