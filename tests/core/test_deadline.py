import asyncio

import pytest

from proxy.core.deadline import within


async def work(waits, log):
    try:
        for seconds in waits:
            await asyncio.sleep(seconds)
        return "done"
    finally:
        log.append("ended")


@pytest.mark.parametrize("waits", [[], [0], [0, 0.001, 0.001]], ids=str)
async def test_work_that_ends_in_time_gives_its_result(waits):
    assert await within(60, work(waits, [])) == "done"


async def test_work_that_never_waits_is_never_late():
    assert await within(-1, work([], [])) == "done"


@pytest.mark.parametrize("waits", [[60], [0, 60]], ids=str)
async def test_late_work_is_cancelled(waits):
    log = []
    with pytest.raises(TimeoutError):
        await within(0.01, work(waits, log))
    assert (log, asyncio.current_task().cancelling()) == (["ended"], 0)


async def test_a_cancellation_from_outside_stays_one():
    log = []
    task = asyncio.create_task(within(60, work([60], log)))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), log) == (True, ["ended"])


async def test_the_works_own_errors_and_timeouts_reach_it():
    async def handles():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await asyncio.sleep(60)
        await asyncio.sleep(0)
        raise KeyError

    with pytest.raises(KeyError):
        await within(60, handles())
