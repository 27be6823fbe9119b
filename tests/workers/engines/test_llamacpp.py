"""What only llama.cpp needs."""

import pytest

from proxy.core.errors import InvalidRequest
from proxy.core.request import Grammar
from tests.workers.engines.http_servers import LlamaCpp
from tests.workers.engines.jobs import job, run

pytestmark = pytest.mark.parametrize("reach", ["grpcio"], indirect=True)


@pytest.mark.parametrize("text", ["root ::= nowhere", 'start ::= "a"'])
async def test_a_grammar_that_it_would_ignore_is_refused(folder, reach, text):
    async with LlamaCpp(folder, "free text") as worker:
        with pytest.raises(InvalidRequest, match="cannot parse the grammar"):
            await run(await reach(worker.url), job(grammar=Grammar("grammar", text)))
        assert not worker.requests


async def test_a_grammar_that_it_parses_is_sent_as_written(folder, reach):
    grammar = Grammar("grammar", 'root ::= "root" root-2\nroot-2 ::= [0-9] root?')
    async with LlamaCpp(folder, "root1") as worker:
        await run(await reach(worker.url), job(grammar=grammar))
        assert [request.grammar for request in worker.requests] == [grammar]
