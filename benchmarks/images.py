"""What the largest attachments cost: `python -m benchmarks.images`.

The stall is the most CPU time that the event loop's thread spent between two of its turns. The
worker is scripted, and runs in the same loop.
"""

import asyncio
import base64
import gc
import io
import json
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import structlog

from proxy.testing import running_proxy
from tests.api.rig import assistant, user
from tests.images.pictures import RED, png, uri
from tests.images.seeing import SeeingWorker, vision_model
from tests.images.test_workers import part

_TINY = png(RED, 4)
_HEAD = "data:image/png;base64,"


def _file(megabytes):
    return _TINY + bytes(int(megabytes * 2**20))


HISTORIES = {
    "one of 19 MB": lambda: [user([part(uri(_file(19)))])],
    "the same in lines": lambda: [user([part(_HEAD + base64.encodebytes(_file(19)).decode())])],
    "8,000,000 words": lambda: [user([part(uri(_TINY) + "AA " * 8_000_000)])],
    "32 of 0.7 MB": lambda: [user([part(uri(_file(0.7)))] * 32)],
    "9,000 old ones": lambda: [user([part(uri(_TINY))] * 9_000), assistant("Hm."), user("?")],
    "150,000 old ones": lambda: [user([part(uri(_TINY))] * 150_000), assistant("Hm."), user("?")],
    "150,000 texts": lambda: [user([{"type": "text", "text": ""}] * 150_000), user("?")],
}


async def measure(name, http, history):
    body = io.BytesIO(json.dumps({"model": "m", "messages": history()}).encode())
    headers = {"content-type": "application/json"}
    stall = 0.0
    task = asyncio.ensure_future(http.post("/v1/chat/completions", data=body, headers=headers))
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0.001)
        stall = max(stall, time.thread_time() - before)
    async with task.result() as reply:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{name:20} stall {stall * 1000:4.0f} ms  peak {peak:4} MB  status {reply.status}")


async def main(folder):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    model = vision_model(folder, context_length=100_000)
    async with SeeingWorker(model, respond=lambda _: "Ok.") as worker:
        models = [{"name": "m", "workers": [worker.url], "tokenizer": str(model)}]
        async with running_proxy({"models": models}) as url, aiohttp.ClientSession(url) as http:
            gc.freeze()  # As the server does, once it has started.
            gc.set_threshold(20_000)
            for name, history in HISTORIES.items():
                await measure(name, http, history)
                worker.images.clear()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
