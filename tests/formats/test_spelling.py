"""A closer that the vocabulary has as a token ends a thought only as that token."""

import pytest

from proxy.core.events import Span, ThoughtDelta
from proxy.core.request import Grammar, Tool
from proxy.testing import Reply, ScriptedWorker, write_model
from tests.formats.reading import REGISTRY, formats
from tests.harness import call
from tests.workers.engines.http_servers import LlamaCpp
from tests.workers.pool.rig import content, rig

TAGGED = {form.close: form for form in REGISTRY.reasonings if form.name != "granite"}
TOKENS = sorted(
    {marker for form in TAGGED.values() for marker in formats(None, form.name).markers}
    - {x for x in formats(None, "kimi_k3").markers if x.count("<") > 1}
    - {x for x in formats(None, "harmony").markers if x.count("<") > 1}
)


@pytest.fixture(scope="module", params=["special", "added"])
def folder(request, tmp_path_factory):
    special = TOKENS * (request.param == "special")
    return write_model(tmp_path_factory.mktemp("model"), tokens=TOKENS, special=special)


async def read(stage, worker, *pieces, per_chunk=1, **request):
    """Pieces that are bytes are spelled out, since a byte's id is its value."""
    ids = [id for x in pieces for id in (x if type(x) is bytes else worker.encode(x))]
    worker.queue(Reply(ids=ids, per_chunk=per_chunk))
    events = await stage.run(request=request)
    inner = [x for span in events if type(span) is Span for x in span.events]
    return "".join(x.text for x in inner if type(x) is ThoughtDelta), content(events)


@pytest.mark.parametrize("form", TAGGED.values(), ids=lambda form: form.name)
async def test_every_format_may_quote_its_closer(folder, form):
    answer = form.wrapper.between + form.wrapper.open if form.wrapper else ""
    quoting = f"Say {form.close} or\n{form.close}{answer} é"
    pieces = (form.open, quoting.encode(), form.close, answer, "So.")
    async with (
        ScriptedWorker(folder) as worker,
        rig(folder, worker, reasoning_format=form.name) as stage,
    ):
        for per_chunk in (1, 3, 1000):
            assert await read(stage, worker, *pieces, per_chunk=per_chunk) == (quoting, "So.")


@pytest.mark.parametrize("engine", [ScriptedWorker, LlamaCpp])
async def test_a_quoted_closer_is_thought_wherever_it_stands(folder, engine):
    async with engine(folder) as worker, rig(folder, worker) as stage:
        for thought in ("é </think> 🌊", "`</think>`", call("f") + "</think>", "</think>"):
            pieces = ("<think>", thought.encode(), "</think>", "So.")
            reading = await read(stage, worker, *pieces, per_chunk=5, tools=(Tool("f"),))
            assert reading == (thought, "So.")
        assert await read(stage, worker, "<think>", b"a</think>b") == ("a</think>b", "")


async def test_the_token_ends_a_thought_after_half_a_character(folder):
    async with ScriptedWorker(folder) as worker, rig(folder, worker) as stage:
        reading = await read(stage, worker, "<think>", b"abc\xc3", "</think>d", per_chunk=4)
    assert reading == ("abc\ufffd", "d")


async def test_characters_end_a_thought_under_a_grammar(folder):
    async with ScriptedWorker(folder) as worker, rig(folder, worker) as stage:
        grammar = Grammar("regex", ".*")
        assert await read(stage, worker, "<think>", b"a</think>b", grammar=grammar) == ("a", "b")


async def test_characters_end_a_thought_if_the_vocabulary_has_no_token_for_them(tmp_path):
    folder = write_model(tmp_path, tokens=["<think>"])
    async with ScriptedWorker(folder) as worker, rig(folder, worker) as stage:
        assert await read(stage, worker, "<think>", b"a</think>b") == ("a", "b")
