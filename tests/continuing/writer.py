"""A scripted model that can take up a reply where its prompt leaves off, as a real one does."""

from contextlib import asynccontextmanager

from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.formats.reading import REGISTRY, paired
from tests.formats.test_served import TEMPLATE, model_of
from tests.harness import clients
from tests.telemetry.test_metrics import scrape, value

PAIRS = {tool.name: paired(tool) for tool in REGISTRY.tools}
OPENING = "<|im_start|>assistant\n"


def written(received, opening=OPENING):
    """The part of the reply that a request's prompt already holds."""
    return received.text.rpartition(opening)[2]


def rest_of(worker, output, cuts, opening):
    """Answers one request's leases with what is left of `output`. It fails once at each cut."""
    ids, ahead = worker.encode(output), iter(cuts)

    def respond(received):
        start = worker.encode(received.text[: received.text.rindex(opening) + len(opening)])
        done, cut = received.ids[len(start) :], next(ahead, None)
        assert done == ids[: len(done)]
        return Reply(ids=ids[len(done) :], break_at=cut and cut - len(done), per_chunk=7)

    return respond


async def continuations(proxy, cause):
    return value(await scrape(proxy), "proxy_continuations_total", cause=cause)


@asynccontextmanager
async def every_format(folder, pool=None, **tables):
    """One model for each tool format, under its name. A prompt is the question and `Reply:`."""
    model = model_of(folder, special=True)
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("[0]", "[-1]"))
    async with ScriptedWorker(model) as worker:
        shared = {"workers": [worker.url], "tokenizer": str(model), "pool": pool or {}}
        models = [
            {"name": name, "tool_format": name, "reasoning_format": pair.reasoning.name} | shared
            for name, pair in PAIRS.items()
        ]
        async with running_proxy({"models": models, **tables}) as url:
            async with clients(url, worker) as proxy:
                yield proxy
