"""The embedded worker: behind the proxy, and on its own wire."""

import hashlib
import io
import zipfile

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from tests.engines import suite
from tests.engines.engine import SMALL, TEMPLATE, embedded, vllm_stub

PORT = 21040
EOS = 2
PROMPT = [33, 28, 216, 34, 28, 216, 35, 28]  # 1, 2, 3,


@pytest.fixture(scope="module")
def engine():
    with embedded(SMALL, PORT) as engine:
        yield engine


@pytest.fixture
def stub(engine):
    with vllm_stub(PORT) as stub:
        yield stub


def request(prompt=PROMPT, stream=False, **params):
    params = {"temperature": 0, "max_tokens": 6} | params
    return pb.GenerateRequest(
        request_id="a", tokenized={"input_ids": prompt}, sampling_params=params, stream=stream
    )


def complete(stub, *args, **params):
    (message,) = stub.Generate(request(*args, **params))
    return message.complete


class TestConstraints(suite.Tags):
    pass


class TestBasics(suite.Basics):
    pass


def test_a_stream_has_deltas_and_repeats_the_last_as_vllm_does(stub):
    *chunks, last = stub.Generate(request(stream=True))
    ids = [token for message in chunks for token in message.chunk.token_ids]
    assert ids == complete(stub).output_ids
    assert (last.complete.output_ids, last.complete.completion_tokens) == (ids[-1:], 1)
    assert (last.complete.finish_reason, last.complete.prompt_tokens) == ("length", len(PROMPT))


def test_a_reused_prefix_changes_nothing(stub):
    prompt = PROMPT * 40  # More than one step of prefill.
    complete(stub, [100, 101], max_tokens=1)
    cold = complete(stub, prompt, logprobs=0)
    complete(stub, [*prompt[:300], 100], max_tokens=1)
    warm = complete(stub, prompt, logprobs=0)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 300)
    assert warm.output_ids == cold.output_ids
    expected = pytest.approx(list(cold.output_logprobs.token_logprobs), abs=1e-3)
    assert list(warm.output_logprobs.token_logprobs) == expected


def test_runs_that_take_turns_do_not_mix(stub):
    prompts = [[*PROMPT, 216, 36 + number] for number in range(6)]
    calls = [stub.Generate(request(prompt)) for prompt in prompts]
    together = [next(call).complete.output_ids for call in calls]
    assert together == [complete(stub, prompt).output_ids for prompt in prompts]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_a_filter_can_leave_only_the_best_token(stub, narrow):
    greedy = complete(stub).output_ids
    assert complete(stub, temperature=5, seed=1).output_ids != greedy
    assert complete(stub, temperature=5, seed=1, **narrow).output_ids == greedy


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_lowers_only_tokens_that_were_used(stub, penalty):
    # The biases put two tokens far above the rest, the first just ahead.
    close = {"max_tokens": 2, "logit_bias": {39: 100, 40: 99}, "prompt": [100]}
    plain = complete(stub, **close).output_ids
    penalized = complete(stub, **close, **{penalty: 2}).output_ids
    assert plain[0] == plain[1] == penalized[0] != penalized[1]


def test_each_way_to_stop(stub):
    ending = {"logit_bias": {EOS: 100}}
    assert complete(stub, **ending).output_ids == [EOS]
    assert len(complete(stub, **ending, min_tokens=2).output_ids) == 3
    assert complete(stub, **ending, ignore_eos=True).output_ids == [EOS] * 6
    assert complete(stub, stop_token_ids=[28]).matched_token_id == 28
    assert complete(stub, stop=["4,"]).matched_stop_str == "4,"
    assert complete(stub, regex="7", min_tokens=3).output_ids == [39, EOS]


def test_abort(stub):
    call = stub.Generate(request(stream=True, max_tokens=5000, ignore_eos=True))
    next(call)
    stub.Abort(pb.AbortRequest(request_ids=["a"]))
    assert list(call)[-1].complete.finish_reason == "abort"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [10**6]}, "out of vocabulary"),
        ({"prompt": [5] * 8192}, "maximum model length"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"json_schema": "{"}, "json_schema"),
        ({"structural_tag": '{"format": 1}'}, "structural_tag"),
        ({"regex": "("}, "regex"),
        ({"choice": {"choices": []}}, "choice"),
    ],
)
def test_a_bad_request_is_refused_before_any_chunk(stub, bad, message):
    with pytest.raises(grpc.RpcError) as caught:
        next(stub.Generate(request(stream=True, **bad)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()


def test_the_tokenizer_comes_with_our_template(stub):
    pieces = list(stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    archive = b"".join(piece.data for piece in pieces)
    assert [p.sha256 for p in pieces if p.sha256] == [hashlib.sha256(archive).hexdigest()]
    assert zipfile.ZipFile(io.BytesIO(archive)).read("chat_template.jinja") == TEMPLATE.read_bytes()
