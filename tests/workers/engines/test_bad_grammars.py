"""Engines that do not refuse a bad grammar as the request's fault."""

import pytest

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.core.request import Grammar
from proxy.testing import Reply
from tests.workers.engines.grpc_servers import VllmNative
from tests.workers.engines.http_servers import LlamaCpp
from tests.workers.engines.jobs import job, run

pytestmark = pytest.mark.parametrize("reach", ["grpcio"], indirect=True)


@pytest.mark.parametrize("text", ["root ::= nowhere", 'start ::= "a"'])
async def test_a_grammar_that_llamacpp_would_ignore_is_refused(folder, reach, text):
    async with LlamaCpp(folder, "free text") as worker:
        with pytest.raises(InvalidRequest, match="cannot parse the grammar"):
            await run(await reach(worker.url), job(grammar=Grammar("grammar", text)))
        assert not worker.requests


async def test_a_grammar_that_llamacpp_parses_is_sent_as_written(folder, reach):
    grammar = Grammar("grammar", 'root ::= "root" root-2\nroot-2 ::= [0-9] root?')
    async with LlamaCpp(folder, "root1") as worker:
        await run(await reach(worker.url), job(grammar=grammar))
        assert [request.grammar for request in worker.requests] == [grammar]


@pytest.mark.parametrize(
    ("grammar", "failure", "error"),
    [
        (Grammar("regex", "("), {"refuse": 500}, InvalidRequest),
        (None, {"refuse": 500}, WorkerFailed),
        (Grammar("regex", "a+"), {"refuse": 500, "message": "engine is dead"}, WorkerFailed),
    ],
)
async def test_vllm_native_fails_internally_on_a_bad_one(folder, reach, grammar, failure, error):
    reply = Reply("aaa", **{"message": "engine failed during generation"} | failure)
    async with VllmNative(folder, reply) as worker:
        with pytest.raises(error):
            await run(await reach(worker.url), job(grammar=grammar))
