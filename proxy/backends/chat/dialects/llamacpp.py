"""llama.cpp's chat route."""

from proxy.backends.chat.dialects.dialect import SWITCHES, Dialect, post
from proxy.core.errors import WorkerFailed
from proxy.core.request import Json
from proxy.workers.engines import gbnf
from proxy.workers.transport.http import Events, HttpTransport

_OBJECT = {"name": "response", "schema": {"type": "object"}}


async def _send(transport: HttpTransport, body: Json, warnings: list[str]) -> Events:
    body = {"repeat_penalty" if k == "repetition_penalty" else k: v for k, v in body.items()}
    if "messages" not in body and "json_schema" in body.get("response_format", ()):
        body["json_schema"] = body.pop("response_format")["json_schema"]["schema"]
    if isinstance(grammar := body.get("grammar"), str):
        if "tools" in body:
            body["tool_choice"] = "none"  # It would refuse the request.
            warnings.append("no tool can be called under a grammar or a choice on this model")
        # The grammar starts at the first token, so the answer would be taken for a thought.
        switches = body.get("chat_template_kwargs", {})
        if any(map(switches.get, SWITCHES)):
            warnings.append("the grammar starts at the first token, so the model does not think")
        body["chat_template_kwargs"] = switches | dict.fromkeys(SWITCHES, False)
        await _try_grammar(transport, body | {"grammar": gbnf.trial(grammar)})
    return await post(transport, body, warnings)


async def _try_grammar(transport: HttpTransport, body: Json) -> None:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    match await transport.post(path, body | {"stream": False, "max_tokens": 1, "stop": []}):
        case {"choices": [{"text": str(text)}]}:
            gbnf.judge(text)
        case {"choices": [{"message": dict(message)}]}:
            # After a prefill, the content repeats it.
            gbnf.judge(str(message.get("content") or message.get("reasoning_content"))[-1])
        case _:
            raise WorkerFailed("The worker sent a reply that cannot be read.")


LLAMACPP = Dialect(
    "llama.cpp",
    {
        # It does not enforce `json_object` unless that has a schema.
        "json_object": lambda _: {
            "response_format": {"type": "json_schema", "json_schema": _OBJECT}
        },
        "choice": lambda options: {"grammar": gbnf.choice(options)},
        "grammar": lambda text: {"grammar": text},
    },
    forces_calls=False,
    any_name=True,
    engine_fields=True,
    budget="thinking_budget_tokens",
    ignored=("min_tokens", "stop_token_ids"),
    send=_send,
)
