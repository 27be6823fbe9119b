import asyncio
import gc
import weakref

from proxy.store.batches import Batches


class Job:
    pass


async def test_a_job_that_is_given_up_behind_a_stuck_batch_is_let_go_at_once():
    stuck, free, ran = asyncio.Event(), asyncio.Event(), []

    async def run(batch):
        ran.append([job for job, _ in batch])
        stuck.set()
        await free.wait()
        return ran[-1]

    batches, job = Batches(run), Job()
    first = asyncio.create_task(batches.do("a"))
    await stuck.wait()
    second, dropped, third = [asyncio.create_task(batches.do(each)) for each in ("b", job, "c")]
    await asyncio.sleep(0)
    dropped.cancel()
    await asyncio.wait([dropped])
    held = weakref.ref(job)
    del job, dropped
    await asyncio.sleep(0)
    gc.collect()
    assert held() is None

    free.set()
    assert await asyncio.gather(first, second, third) == ["a", "b", "c"]
    assert ran == [["a"], ["b", "c"]]
