"""Choosing an adapter, and the quirks that only one engine has."""

import grpc
import pytest
from aiohttp import web
from smg_grpc_proto.generated import common_pb2, trtllm_service_pb2, vllm_engine_pb2

from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError, InvalidRequest, WorkerFailed
from proxy.testing import ScriptedWorker, write_model
from proxy.workers.engines import check_protocol
from tests.workers.engines import grpc_servers, http_servers
from tests.workers.engines.jobs import job, run


@pytest.mark.parametrize(
    ("url", "keys", "words"),
    [
        ("grpc://127.0.0.1:1", {"protocol": "llamacpp"}, "over gRPC it is one of auto, vllm,"),
        ("grpc://127.0.0.1:1", {"protocol": "chat"}, "'chat' cannot be used with grpc://"),
        ("http://127.0.0.1:1", {"protocol": "trtllm"}, "over HTTP .* llamacpp, chat"),
        ("http://127.0.0.1:1", {"protocol": "vlm"}, "'vlm' cannot be used"),
        ("http://127.0.0.1:1", {"connection": {"ca_file": __file__}}, "no worker's URL is grpcs"),
        ("grpcs://127.0.0.1:1", {"connection": {"ca_file": __file__}}, "must be PEM"),
        ("https://127.0.0.1:1", {"connection": {"cert_file": __file__}}, "must be PEM"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_at_the_start(url, keys, words):
    with pytest.raises(ConfigError, match=words):
        check_protocol(ModelSettings(name="model", workers=[url], **keys))


@pytest.mark.parametrize(
    ("server", "protocol"), [(http_servers.HttpScript, "auto"), (http_servers.VllmHttp, "chat")]
)
async def test_a_chat_upstream_is_any_other_server_or_chosen(folder, reach, server, protocol):
    async with server(folder) as worker:
        adapter = await reach(worker.url, protocol=protocol)
        assert (await adapter.describe()).chat


async def test_a_server_that_is_no_worker_is_named_as_such(folder, reach):
    class Site(http_servers.HttpScript):
        async def models(self, _):
            return web.Response(text="<html>Welcome</html>")

    class Other(grpc_servers.Served):
        def handlers(self):
            return {grpc_servers.HEALTH: self.standard_health}

    async with Site(folder) as site, Other(folder) as other:
        with pytest.raises(WorkerFailed, match="does not list its models"):
            await reach(site.url)
        with pytest.raises(WorkerFailed, match="none of vllm"):
            await reach(other.url)
        with pytest.raises(WorkerFailed, match="check protocol"):
            await (await reach(other.url, protocol="trtllm")).check()


async def test_a_worker_tells_of_its_model(tmp_path, reach):
    folder = write_model(tmp_path, sampling={"temperature": 0.5, "top_k": 20, "do_sample": True})
    async with ScriptedWorker(folder) as worker:
        worker.grammar_start = "after_reasoning"
        info = await (await reach(worker.url)).describe()
    assert info.sampling == {"temperature": 0.5, "top_k": 20}
    assert (info.tokenizer, info.eos_ids) == (str(folder), tuple(worker.encode("<|im_end|>")))
    assert info.grammar_start == "after_reasoning"


async def test_a_lora_adapter_has_its_bases_tokenizer(folder, reach):
    class Lora(http_servers.VllmHttp):
        async def models(self, _):
            base = {"id": "base", "owned_by": "vllm", "root": "org/base", "max_model_len": 99}
            lora = {"id": "scripted", "root": "/adapters/one", "parent": "base"}
            return web.json_response({"data": [base, lora]})

    async with Lora(folder, "ok") as worker:
        adapter = await reach(worker.url, served_name="scripted")
        info = await adapter.describe()
        assert (info.model, info.tokenizer, info.context_length) == ("scripted", "org/base", 99)
        assert (await run(adapter, job())).finish == "stop"
        with pytest.raises(WorkerFailed, match="serves base, scripted, not 'typo'"):
            await (await reach(worker.url, served_name="typo")).describe()


async def test_a_vllm_that_returns_no_ids_is_no_empty_answer(folder, reach):
    class Old(http_servers.VllmHttp):
        def events(self, body, *rest):
            return super().events(body | {"return_token_ids": False}, *rest)

    async with Old(folder, "ok") as worker:
        with pytest.raises(WorkerFailed, match='protocol = "chat"'):
            await run(await reach(worker.url), job())


@pytest.mark.parametrize(
    ("ending", "words"), [({"finish_reason": "abort"}, "abort"), (None, "ended before")]
)
async def test_a_stream_that_ends_badly_under_status_ok(folder, reach, ending, words):
    class Aborting(ScriptedWorker):
        def handlers(self):
            return super().handlers() | {"vllm.grpc.engine.VllmEngine/Generate": self.generate}

        async def generate(self, _, context):
            await context.write(vllm_engine_pb2.GenerateResponse(chunk={"token_ids": [1]}))
            return ending and vllm_engine_pb2.GenerateResponse(complete=ending)

    async with Aborting(folder) as worker:
        with pytest.raises(WorkerFailed, match=words):
            await run(await reach(worker.url), job())


@pytest.mark.parametrize(
    ("event", "error"),
    [
        ({"meta_info": {"finish_reason": {"type": "abort", "status_code": 400}}}, InvalidRequest),
        ({"meta_info": {"finish_reason": {"type": "abort"}}}, WorkerFailed),
        ({"meta_info": {"completion_tokens": 3}, "output_ids": [1]}, WorkerFailed),
        ({"output_ids": "not a list"}, WorkerFailed),
        ({"meta_info": {"completion_tokens": 1}, "output_ids": [1]}, WorkerFailed),
    ],
)
async def test_sglangs_done_does_not_make_a_finish(folder, reach, event, error):
    class Odd(http_servers.SglangHttp):
        async def events(self, *_):
            yield event

    async with Odd(folder) as worker:
        with pytest.raises(error):
            await run(await reach(worker.url), job())


async def test_a_grammar_that_fails_is_the_requests_fault(folder, reach):
    class Failing(grpc_servers.SglangGrpc):
        async def generate(self, _, context):
            trailers = (("smg-constraint-failed", "1"),)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no token fits", trailers)

    async with Failing(folder) as worker:
        with pytest.raises(InvalidRequest, match="no token fits"):
            await run(await reach(worker.url), job())


async def test_trtllms_default_input_length_is_no_context_length(folder, reach):
    class Unstated(grpc_servers.Trtllm):
        async def model_info(self, *_):
            return trtllm_service_pb2.GetModelInfoResponse(max_input_len=1024, max_seq_len=1024)

    async with Unstated(folder) as worker:
        assert (await (await reach(worker.url)).describe()).context_length is None


async def test_a_damaged_tokenizer_is_not_unpacked(folder, reach, tmp_path):
    class Damaged(ScriptedWorker):
        async def get_tokenizer(self, request, context):
            await super().get_tokenizer(request, context)
            return common_pb2.GetTokenizerChunk(sha256="0" * 64)

    async with Damaged(folder) as worker:
        with pytest.raises(WorkerFailed, match="damaged"):
            await (await reach(worker.url)).fetch_tokenizer(tmp_path)
    assert not list(tmp_path.iterdir())
