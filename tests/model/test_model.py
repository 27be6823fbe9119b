"""Loading a model's files, and finding its formats in them."""

import json

import pytest
from huggingface_hub import constants
from structlog.testing import capture_logs

from proxy.core.errors import ConfigError
from tests.model.conversations import WEATHER, user
from tests.model.models import CHATML, Served, write_model

PLAIN, TOOLS = "plain" + CHATML, "tools {{ tools }}" + CHATML


async def test_a_named_template_serves_tools(tmp_path):
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": TOOLS}]
    served = Served(write_model(tmp_path, named))
    assert (await served.text(user())).startswith("plain")
    assert (await served.text(user(), tools=(WEATHER,))).startswith("tools")


async def test_template_files_take_precedence_as_in_transformers(tmp_path):
    async def first_word(**settings):
        return (await Served(tmp_path, **settings).text(user())).partition("<")[0]

    write_model(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json" + CHATML}))
    assert await first_word() == "json"
    write_model(tmp_path, "config" + CHATML)
    assert await first_word() == "config"
    (tmp_path / "chat_template.jinja").write_text("file" + CHATML)
    assert await first_word() == "file"
    (tmp_path / "own.jinja").write_text("own" + CHATML, encoding="utf-8-sig")
    assert await first_word(chat_template=tmp_path / "own.jinja") == "own"


async def test_tokens_and_defaults_come_from_the_configuration(tmp_path):
    write_model(tmp_path, "{{ bos_token }}{% generation %}{{ eos_token }}{% endgeneration %}")
    size = Served(tmp_path).model.tokenizer.vocab_size
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    files = {
        "tokenizer_config.json": config
        | {"model_max_length": 10**30, "added_tokens_decoder": {size: {"content": "<s>"}}},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
        "generation_config.json": {"eos_token_id": [7], "temperature": 0.6, "top_k": None},
        "config.json": {"text_config": {"max_position_embeddings": 4096}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    served = Served(tmp_path)
    model = served.model
    assert (await served.prompt(user())).ids == [size, model.eos_ids[0]]
    assert (model.eos_ids[1:], model.sampling, model.context_length) == (
        (7,),
        {"temperature": 0.6},
        4096,
    )


@pytest.mark.parametrize("after", ["", "{{ eos_token if not add_generation_prompt }}"])
def test_without_a_list_of_stop_tokens_the_end_of_a_turn_is_one(tmp_path, after):
    def stops():
        model = Served(tmp_path).model
        return model.tokenizer.decode(model.eos_ids)

    write_model(tmp_path, CHATML + after, eos_token="<|endoftext|>")
    assert stops() == "<|endoftext|><|im_end|>"
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0]}')
    assert stops() == "<|endoftext|>!"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", "\n{% if %}", "not valid Jinja, at line 2"),
        ("config.json", "{", "config.json of .* is not JSON"),
        ("tokenizer.json", "{}", "cannot read tokenizer.json"),
        ("tokenizer.json", None, "has none of tokenizer.json, tiktoken.model, tekken.json"),
    ],
)
def test_bad_files_are_configuration_errors(tmp_path, name, content, message):
    path = write_model(tmp_path) / name
    path.write_text(content) if content else path.unlink()
    with pytest.raises(ConfigError, match=message):
        Served(tmp_path)


def test_a_hub_id_loads_offline_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--some--model"
    write_model(repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    assert Served("some/model").model.eos_ids
    with pytest.raises(ConfigError, match="'some/other' is not a folder here"):
        Served("some/other")


def writing(call):
    call = call.replace("NAME", "{{ c.function.name }}")
    call = call.replace("ARGS", "{{ c.function.arguments | tojson }}")
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)


OBJECT = '{"name": "NAME", "arguments": ARGS}'
EXAMPLE = '<tool_call>\n{"name": <function-name>, "arguments": <args>}\n</tool_call>'


@pytest.mark.parametrize(
    ("template", "name", "format", "reason"),
    [
        (
            writing('<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'),
            "glm-4.7",
            "qwen",
            "reads back",
        ),
        (EXAMPLE + CHATML, "glm-4.7", "qwen", "markers"),
        (CHATML, "Qwen2.5-7B", "qwen", "name"),
        ("<tool_call>" + CHATML, "m", None, "fit equally well"),
        ("<tool_call>" + CHATML, "Qwen2.5-7B", "qwen", "opening marker"),
        (writing("<tool_call>NAME => ARGS</tool_call>"), "Qwen2.5-7B", "derived", "was made"),
        (writing('invoke {"name": "NAME", "arguments": ARGS}'), "m", "derived", "was made"),
        (writing(f"<tool_calls_v9>{OBJECT}</tool_calls_v9>"), "m", "derived", "was made"),
        (writing("NAME => ARGS"), "m", None, "no known format"),
        (writing(OBJECT), "m", "json", "reads back"),
        (writing(f"[TOOL_CALLS] [{OBJECT}]"), "m", "mistral", "reads back"),
        (writing(f"<|action_start|><|plugin|>\n{OBJECT}<|action_end|>"), "m", "internlm", "reads"),
        (writing(f"<|message_sep|>\n\nfunction call<|role_sep|>\n{OBJECT}"), "m", "gigachat3", ""),
        (writing("[NAME(zkey={{ c.function.arguments.zkey }})]"), "m", "pythonic", "reads back"),
        ('functools[{"name": .., "arguments": ..}]' + writing(OBJECT), "m", "phi4", "asks for"),
        (CHATML, "m", None, "has no tools"),
    ],
)
def test_the_strongest_evidence_decides(tmp_path, template, name, format, reason):
    with capture_logs() as logs:
        model = Served(write_model(tmp_path / "folder", template), name=name).model
    assert (model.formats.tool and model.formats.tool.name) == format
    assert reason in model.tool_reason
    (logged,) = [entry for entry in logs if entry["event"] == "tool format chosen"]
    assert (logged["format"], logged["reason"]) == (format or "passthrough", model.tool_reason)
    assert (logged["log_level"] == "warning") == ("set `tool_format`" in model.tool_reason)


def test_a_token_that_ends_turns_is_no_sign_of_reasoning(tmp_path):
    template = CHATML.replace("<|im_end|>", "<|end|>")
    assert Served(write_model(tmp_path, template)).model.formats.reasoning is None


def test_the_configuration_overrides_detection(tmp_path):
    folder = write_model(tmp_path, EXAMPLE + "<think></think>" + CHATML)
    formats = Served(folder, tool_format="mistral", reasoning_format="passthrough").model.formats
    assert (formats.tool.name, formats.reasoning) == ("mistral", None)
    with pytest.raises(ConfigError, match="has no response_template"):
        Served(folder, tool_format="hf")


def test_a_response_template_is_honoured(tmp_path):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>", "content": "text"}, "content": {}}
    shipped = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model = Served(write_model(tmp_path, EXAMPLE + CHATML, response_template=shipped)).model
    assert model.formats.reasoning.open == "<hm>" and "response_template" in model.reasoning_reason
    assert model.formats.tool.name == "qwen"
