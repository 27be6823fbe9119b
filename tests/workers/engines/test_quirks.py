"""What engines report or refuse in a way of their own, and what a client sees of it."""

import openai
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2

from proxy.core.errors import (
    ContextOverflow,
    InvalidRequest,
    Overloaded,
    Unavailable,
    WorkerFailed,
)
from proxy.testing import Reply, ScriptedWorker, running_proxy, write_model
from tests.harness import clients
from tests.workers.engines.grpc_servers import SglangGrpc, SglangNative, Trtllm, VllmNative
from tests.workers.engines.http_servers import SglangHttp, VllmHttp
from tests.workers.engines.jobs import job, run

one_reader = pytest.mark.parametrize("reach", ["grpcio"], indirect=True)
BUSY = "The engine is currently busy and cannot accept new requests."
LORA_ID = "3006da5b9e145d7fa441bb6ff555b0b0"
"""SGLang's own id for `--lora-paths sql=/adapters/sql`."""
LORA_REF = f"LoRARef(lora_id={LORA_ID}, lora_name=sql, lora_path=/adapters/sql, pinned=False)"


@one_reader
@pytest.mark.parametrize(
    ("server", "message", "error"),
    [
        (ScriptedWorker, BUSY, Overloaded),
        (VllmHttp, "The engine has reached its prefill token backlog limit.", Overloaded),
        (SglangHttp, "The request queue is full.", Overloaded),
        (SglangNative, "Request waiting timeout reached.", Overloaded),
        (SglangGrpc, "The request is aborted by a higher priority request.", Overloaded),
        (VllmHttp, "server busy, please try again.  maximum pending requests exceeded", Overloaded),
        (VllmHttp, "Loading model", Unavailable),
    ],
)
async def test_a_full_queue_is_told_from_an_outage(folder, reach, server, message, error):
    async with server(folder, Reply(refuse=503, message=message)) as worker:
        with pytest.raises(error):
            await run(await reach(worker.url), job())


async def test_workers_with_full_queues_all_stay_in_the_pool(folder):
    full = {"respond": lambda _: Reply(refuse=503, message=BUSY)}
    async with ScriptedWorker(folder, **full) as one, ScriptedWorker(folder, **full) as two:
        model = {"name": "m", "workers": [one.url, two.url], "pool": {"health_interval": 3600}}
        async with running_proxy({"models": [model]}) as url, clients(url, one) as s:
            for _ in range(4):
                with pytest.raises(openai.RateLimitError) as caught:
                    await s.chat()
                assert caught.value.response.headers["retry-after"]
    assert len(one.requests) == len(two.requests) == 4


@one_reader
@pytest.mark.parametrize(
    ("failure", "error"),
    [
        ({"message": 'Guided decoding error: Unsupported type "x"'}, InvalidRequest),
        ({"message": "default_max_tokens (-5) must be > 0: max_seq_len (4096)"}, ContextOverflow),
        ({"message": "Guided decoding error: internal error in fetch: oops"}, WorkerFailed),
        ({"message": "CUDA out of memory"}, WorkerFailed),
        ({"message": "Guided decoding error: no token", "refuse": 0, "break_at": 1}, WorkerFailed),
    ],
)
async def test_trtllm_calls_its_refusals_internal(folder, reach, failure, error):
    async with Trtllm(folder, Reply("abc", **{"refuse": 500} | failure)) as worker:
        with pytest.raises(error) as caught:
            await run(await reach(worker.url), job())
    assert type(caught.value) is error and failure["message"] in caught.value.message


@one_reader
@pytest.mark.parametrize(
    ("parser", "start"), [("openai_gptoss", "first_token"), ("qwen3", "after_reasoning")]
)
async def test_vllm_holds_no_grammar_back_for_gpt_oss(folder, reach, parser, start):
    class Parsing(ScriptedWorker):
        async def info(self, *_):
            return vllm_engine_pb2.GetServerInfoResponse(
                constrained_decoding_start="after_reasoning", engine_reasoning_parser=parser
            )

        def handlers(self):
            return super().handlers() | {"vllm.grpc.engine.VllmEngine/GetServerInfo": self.info}

    async with Parsing(folder) as worker:
        assert (await (await reach(worker.url)).describe()).grammar_start == start


@one_reader
@pytest.mark.parametrize(
    ("algorithm", "topk", "steps", "drafts", "context"),
    [
        ("EAGLE", 8, 5, 32, 4096 - 40),
        ("EAGLE3", 1, 3, 64, 4096 - 64),
        ("EAGLE", 1, 3, 4, 4096 - 6),
        ("NGRAM", None, None, 64, 4096 - 6),
    ],
)
async def test_sglang_keeps_room_for_drafts(folder, reach, algorithm, topk, steps, drafts, context):
    async with SglangHttp(folder) as worker:
        worker.flags = {
            "speculative_algorithm": algorithm,
            "speculative_eagle_topk": topk,
            "speculative_num_steps": steps,
            "speculative_num_draft_tokens": drafts,
        }
        assert (await (await reach(worker.url)).describe()).context_length == context


@one_reader
@pytest.mark.parametrize(
    ("server", "flags", "ignored"),
    [
        (SglangHttp, {"version": "0.5.23"}, True),
        (SglangHttp, {"version": "0.5.23", "enable_deterministic_inference": True}, False),
        (SglangHttp, {"version": "1.0.1"}, False),
        (SglangHttp, {"version": "1.0.1", "speculative_algorithm": "EAGLE"}, True),
        (SglangNative, {}, False),
        (SglangNative, {"speculative_algorithm": "EAGLE"}, True),
    ],
)
async def test_sglang_uses_a_seed_only_in_some_modes(folder, reach, server, flags, ignored):
    async with server(folder) as worker:
        worker.flags = flags
        assert ("seed" in (await (await reach(worker.url)).describe()).unsupported) == ignored


@one_reader
@pytest.mark.parametrize(
    "server", [ScriptedWorker, VllmHttp, VllmNative, SglangGrpc, SglangHttp, SglangNative, Trtllm]
)
async def test_a_name_that_the_worker_does_not_report_is_refused(folder, reach, server):
    async with server(folder, "ok", name="smol") as worker:
        with pytest.raises(WorkerFailed, match=r"serves smol.*not 'smoll'; check served_name"):
            await (await reach(worker.url, served_name="smoll")).describe()
        adapter = await reach(worker.url, served_name="smol")
        assert (await adapter.describe()).model == "smol"
        assert (await run(adapter, job())).finish == "stop"
        assert not getattr(worker, "adapter", None)


@one_reader
@pytest.mark.parametrize(
    ("server", "flags", "sent"),
    [
        (VllmNative, {}, "sql"),
        (SglangHttp, {}, "sql"),
        (SglangNative, {}, "sql"),
        (SglangGrpc, {}, LORA_ID),
        (SglangGrpc, {"lora_paths": [LORA_REF]}, LORA_ID),
    ],
)
async def test_served_name_picks_a_lora_adapter(folder, reach, server, flags, sent):
    async with server(folder, "ok") as worker:
        worker.adapters, worker.flags = ["chess", "sql"], flags
        adapter = await reach(worker.url, served_name="sql")
        assert (await adapter.describe()).model == "sql"
        await run(adapter, job())
    assert worker.adapter == sent


async def test_a_models_own_penalties_are_defaults(tmp_path):
    model = write_model(tmp_path, sampling={"presence_penalty": 1.5, "frequency_penalty": 0.25})
    async with VllmHttp(model, "Hi.") as worker:
        settings = {"models": [{"name": "m", "workers": [worker.url]}]}
        async with running_proxy(settings) as url, clients(url, worker) as s:
            await s.chat(frequency_penalty=0)
    sent = worker.requests[0].sampling
    assert (sent.presence_penalty, sent.frequency_penalty) == (1.5, 0)
