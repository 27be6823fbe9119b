"""llama.cpp takes images only beside a prompt's text, and not beside its ids."""

import asyncio
from urllib.parse import urlencode

from proxy.core.errors import InvalidRequest
from proxy.core.request import Json
from proxy.workers.adapter import Job
from proxy.workers.engines.base import stated
from proxy.workers.engines.llamacpp_model import Props
from proxy.workers.transport.http import HttpTransport


async def pictured(transport: HttpTransport, job: Job, name: str | None) -> Json:
    """The `prompt` of a job that has images."""
    assert job.speller
    if not all(url.startswith("data:") for url in job.prompt.images):
        raise InvalidRequest("llama.cpp takes an image only as a data: URI", param="items")
    naming, ids = {"model": name} if name else {}, job.prompt.ids
    # The marker is new at each start of the server, which the proxy may not have noticed yet.
    marker = (await stated(transport, Props, f"/props?{urlencode(naming)}")).media_marker
    match await transport.post("/tokenize", {"content": "", "add_special": True, **naming}):
        case {"tokens": [first, *_]} if first == ids[0]:
            ids = ids[1:]  # It puts that token before any text.
    return {
        "prompt_string": await asyncio.to_thread(job.speller.text, ids, marker),
        "multimodal_data": [url.partition(",")[2] for url in job.prompt.images],
    }
