"""Sending a job to an adapter, and reading all of its answer."""

from dataclasses import dataclass, field

from proxy.core.request import Prompt, Sampling
from proxy.workers.adapter import Job


@dataclass
class Output:
    ids: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    count: int = 0
    cached: int = 0
    finish: str | None = None

    def add(self, chunk):
        self.ids += chunk.ids
        self.text += chunk.text or ""
        self.logprobs += chunk.logprobs
        self.count = chunk.completion_tokens or self.count + len(chunk.ids)
        self.cached = chunk.cached_tokens or self.cached
        self.finish = chunk.finish


def job(prompt=b"Hello", grammar=None, markers=(), headers=None, **sampling):
    sampling = Sampling(**{"max_tokens": 200} | sampling)
    return Job("job-1", Prompt(list(prompt)), sampling, grammar, markers, headers or {})


async def run(adapter, job, output=None):
    output = output or Output()
    chunks = await adapter.generate(job)
    try:
        while output.finish is None:
            output.add(await chunks.read())
    finally:
        chunks.cancel()
    return output
