import pytest

from tests.harness import ASK, TIDE, stack

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CROWD = {"allowed_tools": {"mode": "auto", "tools": [TIDE] * 1025}}

BAD_FIELDS = [
    ({"model": None}, "model"),
    ({"messages": []}, "messages"),
    ({"messages": "hi"}, "messages"),
    ({"messages": [{"role": "robot", "content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    (
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        "messages[0].content[0].text",
    ),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
    ({"messages": [*ASK, {"role": "tool", "content": "4"}]}, "messages[1].tool_call_id"),
    ({"messages": [{"role": "user", "content": "x" * 40_000}]}, "messages"),
    ({"temperature": 3}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"n": 0}, "n"),
    ({"stop": [1]}, "stop[0]"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 500}}, "logit_bias"),
    ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools"),
    ({"tools": [TIDE, TIDE]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "sometimes"}, "tool_choice"),
    ({"tools": [TIDE], "tool_choice": {"type": "function"}}, "tool_choice.function"),
    ({"tools": [TIDE], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ({"tools": [TIDE], "tool_choice": {"type": "allowed_tools"} | CROWD}, "tool_choice"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.regex"),
    ({"functions": [TIDE["function"]]}, "functions"),
    ({"continue_final_message": True}, "continue_final_message"),
]


async def refusal(proxy, path=CHAT, method="POST", **options):
    async with proxy.http.request(method, path, **options) as reply:
        error = (await reply.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return reply.status, error


@pytest.mark.parametrize("stream", [False, True])
async def test_a_bad_field_is_named(model, stream):
    async with stack(model) as proxy:
        for fields, param in BAD_FIELDS:
            body = {"model": "m", "messages": ASK, "stream": stream} | fields
            status, error = await refusal(proxy, json=body)
            assert (status, error["param"]) == (400, param), error
        assert proxy.worker.requests == []


async def test_a_body_that_is_no_json_object(model):
    async with stack(model) as proxy:
        for data in b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": NaN}':
            status, error = await refusal(proxy, data=data, headers=JSON)
            assert (status, error["code"]) == (400, "invalid_json"), data


async def test_what_does_not_exist(model):
    async with stack(model) as proxy:
        status, error = await refusal(proxy, json={"model": "x", "messages": ASK, "stream": True})
        assert (status, error["code"]) == (404, "model_not_found")
        assert error["message"].endswith("The models are: m.")
        status, error = await refusal(proxy, "/chat/completions", json={})
        assert status == 404 and CHAT in error["message"]
        assert (await refusal(proxy, method="GET"))[0] == 405
        assert (await refusal(proxy, "/v1/responses/resp_1/cancel"))[0] == 404
