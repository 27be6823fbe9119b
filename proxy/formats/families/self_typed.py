"""Tool formats whose arguments carry their own types: JSON, Python and Gemma's literals."""

from dataclasses import replace

from proxy.formats.definition import Envelope, Pair, ToolFormat
from proxy.formats.families.reasoning import COHERE, HARMONY, INKLING
from proxy.formats.families.shorthand import also, proper, tags
from proxy.formats.families.tagged import QWEN_XML
from proxy.formats.syntax import GemmaSyntax, PythonSyntax

# One JSON object holds the name and the arguments.

JSON = also(
    ToolFormat(
        name="json",
        aliases=("xlam", "default"),
        models="xlam",
        used_by="xLAM; any model under a JSON grammar",
        envelope=Envelope(),
        separator="\n",
        marked=False,
    ),
    proper(section=("```json\n", "\n```")),
    proper(section=("```\n", "\n```")),
)
_OBJECTS = (
    JSON,
    also(
        ToolFormat(
            name="llama",
            aliases=("llama3", "llama3_json", "llama4_json"),
            models="llama-?3",
            used_by="Llama 3.1 to 3.3",
            envelope=Envelope(arguments="parameters"),
            separator="; ",
            marked=False,
        ),
        proper(section=("<|python_tag|>", ""), marked=True),
    ),
    also(
        ToolFormat(
            name="qwen",
            aliases=(
                *("hermes", "qwen2.5", "qwen25", "qwen3_json", "qwen_3", "granite4"),
                *("ernie45", "ripple", "trinity", "exaone"),
            ),
            models="qwen|qwq|hermes|granite-4|smollm|ernie-4|trinity|exaone",
            used_by="Qwen2.5, Qwen3, QwQ, Hermes, Granite 4, SmolLM3, ERNIE 4.5, EXAONE",
            block=tags("tool_call", "\n"),
            envelope=Envelope(),
            separator="\n",
        ),
        {"head": "```json\n", "tail": "\n```"},
        {
            "head": QWEN_XML.head,
            "tail": QWEN_XML.tail,
            "envelope": None,
            "syntax": QWEN_XML.syntax,
            "wrapped": True,
        },
    ),
    ToolFormat(
        name="longcat",
        models="longcat",
        used_by="LongCat",
        block=tags("longcat_tool_call", "\n"),
        envelope=Envelope(),
        separator="\n",
    ),
    ToolFormat(
        name="granite-20b-fc",
        models="granite-20b",
        used_by="Granite 20B function calling",
        block=("<function_call> ", ""),
        envelope=Envelope(),
        separator="\n",
    ),
    ToolFormat(
        name="internlm",
        aliases=("interns1",),
        models="intern(lm|-s)",
        used_by="InternLM 2, Intern-S1",
        block=("<|action_start|><|plugin|>\n", "<|action_end|>"),
        envelope=Envelope(arguments="parameters"),
    ),
    also(
        ToolFormat(
            name="gigachat3",
            models=r"gigachat-?3(?!\.5)",
            used_by="GigaChat 3",
            block=("<|function_call|>", ""),
            envelope=Envelope(),
        ),
        proper(block=("<|message_sep|>\n\nfunction call<|role_sep|>\n", "")),
    ),
    also(
        ToolFormat(
            name="inkling",
            aliases=("inkling2",),
            models="inkling",
            used_by="Inkling",
            head="{name}<|content_invoke_tool_json|>",
            envelope=Envelope(arguments="args"),
            tail="<|end_message|>",
            separator=INKLING.between,
            wrapper=INKLING,
        ),
        proper(head="<|content_invoke_tool_json|>"),
    ),
)

# A list of such objects.


def _array(name: str, section: Pair, used_by: str, models: str, *aliases: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        aliases=aliases,
        models=models,
        used_by=used_by,
        section=section,
        listed=True,
        envelope=Envelope(),
        separator=", ",
    )


_MISTRAL_V13 = also(
    ToolFormat(
        name="mistral_v13",
        aliases=("mistral_v11",),
        models=r"mistral-(small-3\.[2-9]|medium|large-3)|[dm](ev|agi|ini)stral",
        used_by="Mistral Small 3.2, Devstral, Magistral, Ministral 3",
        head="[TOOL_CALLS]{name}[ARGS]",
        ids="mistral",
    ),
    proper(head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
    {"head": "[TOOL_CALLS]{name}"},
)
_MISTRAL = replace(
    _array("mistral", ("[TOOL_CALLS]", ""), "Mistral 7B, Mixtral, Nemo", "mi[sx]tral"),
    ids="mistral",
)
_ARRAYS = (
    # vLLM and SGLang read both generations under one name.
    replace(_MISTRAL, variants=(_MISTRAL_V13, *_MISTRAL_V13.variants)),
    replace(
        _array(
            "cohere", ("<|START_ACTION|>", "<|END_ACTION|>"), "Command R7B, A", "command|cohere"
        ),
        aliases=("cohere_command3", "cohere_command4"),
        envelope=Envelope("tool_name", "parameters", index="tool_call_id"),
        wrapper=COHERE,
    ),
    also(
        _array("granite", ("<|tool_call|>", ""), "Granite 3", "granite-3"),
        proper(section=("<tool_call>", "")),
    ),
    _array("jamba", tags("tool_calls"), "Jamba, Hunyuan A13B", "jamba|a13b", "hunyuan_a13b"),
    _array("phi4", ("functools", ""), "Phi-4 mini", "phi-?4", "phi4_mini_json"),
    _array(
        "llama_nemotron",
        tags("TOOLCALL"),
        "Llama Nemotron, Nemotron Nano 2",
        "llama.*nemotron|nemotron-nano.*v2",
        "nemotron_deci",
    ),
    also(
        replace(
            _array("sarashina", ("<|tool_calls|>", ""), "Sarashina", "sarashina"),
            syntax=PythonSyntax(keywords=False),
        ),
        proper(section=("", ""), marked=False),
    ),
    replace(
        _array("apertus", ("<|tools_prefix|>", "<|tools_suffix|>"), "Apertus", "apertus"),
        aliases=("apertus2509",),
        envelope=None,
        head='{"{name}": ',
        tail="}",
    ),
)

# The name between markers, then JSON.

_DEEPSEEK = ToolFormat(
    name="deepseek",
    aliases=("deepseek_v3", "deepseekv3", "deepseek_r1"),
    models=r"deepseek-(r1|v3(?!\.))",
    used_by="DeepSeek V3, R1",
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    block=("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    head="function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```",
    separator="\n",
)
_DEEPSEEK31 = replace(
    _DEEPSEEK,
    name="deepseek31",
    aliases=("deepseek_v31", "deepseekv31", "deepseek_v3_1"),
    models=r"deepseek-v3\.(1|2-exp)",
    used_by="DeepSeek V3.1, V3.2-Exp",
    head="{name}<｜tool▁sep｜>",
    tail="",
    separator="",
)
_NAMED = (
    replace(_MISTRAL_V13, variants=(*_MISTRAL_V13.variants, _MISTRAL)),
    also(
        _DEEPSEEK,
        {"head": "function<｜tool▁sep｜>{name}\n```"},
        {"head": "function<｜tool▁sep｜>{name}", "tail": ""},
        {"head": _DEEPSEEK31.head, "tail": ""},
    ),
    also(_DEEPSEEK31, {"head": _DEEPSEEK.head, "tail": _DEEPSEEK.tail}),
    also(
        ToolFormat(
            name="kimik2",
            aliases=("kimi_k2", "kimi_k25", "kimi"),
            models="kimi-k2",
            used_by="Kimi K2, K2.5",
            section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            block=("<|tool_call_begin|>", "<|tool_call_end|>"),
            head="functions.{name}:{index}<|tool_call_argument_begin|>",
            ids="kimi",
        ),
        {"head": "functions.{name}<|tool_call_argument_begin|>"},
        {"head": "{name}:{index}<|tool_call_argument_begin|>"},
        {"head": "{id}<|tool_call_argument_begin|>"},
        {"head": "functions.{name}:{index}"},
        {"section": ("<|tool_call_section_begin|>", "<|tool_call_section_end|>")},
    ),
    also(
        ToolFormat(
            name="harmony",
            aliases=("openai", "gpt-oss"),
            models="gpt-oss",
            used_by="gpt-oss",
            head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
            tail="<|call|>",
            separator=HARMONY.between,
            wrapper=HARMONY,
        ),
        # The recipient may come before the channel, and a built-in tool has no namespace.
        proper(head=" to=functions.{name}<|channel|>commentary json<|message|>"),
        proper(head=" to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>"),
        *(
            {"head": channel + " to=" + namespace + "{name}{any}<|message|>"}
            for channel in ("<|channel|>{noise}", "")
            for namespace in ("functions.", "")
        ),
    ),
    ToolFormat(
        name="plamo3",
        models="plamo",
        used_by="PLaMo 3",
        section=("<|plamo:begin_tool_requests:plamo|>", "<|plamo:end_tool_requests:plamo|>"),
        block=("<|plamo:begin_tool_request:plamo|>", "<|plamo:end_tool_request:plamo|>"),
        head="<|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
        "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
        tail="<|plamo:end_tool_arguments:plamo|>",
    ),
)

# Python calls, and Gemma's literals.

_PYTHONIC = ToolFormat(
    name="pythonic",
    aliases=("llama4_pythonic",),
    models="llama-?4|toolace",
    used_by="Llama 4, Llama 3.2, ToolACE",
    listed=True,
    head="{name}",
    syntax=PythonSyntax(),
    separator=", ",
    marked=False,
)
_LITERALS = (
    also(
        _PYTHONIC,
        proper(section=("<|python_start|>", "<|python_end|>"), marked=True),
        proper(section=("<|python_tag|>", ""), marked=True),
    ),
    replace(
        _PYTHONIC,
        name="lfm2.5",
        aliases=("lfm2",),
        models="lfm2",
        used_by="LFM2, LFM2.5",
        section=("<|tool_call_start|>", "<|tool_call_end|>"),
        marked=True,
    ),
    ToolFormat(
        name="olmo3",
        models="olmo-?3",
        used_by="Olmo 3",
        section=tags("function_calls"),
        head="{name}",
        syntax=PythonSyntax(),
        separator="\n",
    ),
    also(
        ToolFormat(
            name="gemma4",
            aliases=("gemma-4", "gemma_4"),
            models="gemma-?4",
            used_by="Gemma 4",
            block=("<|tool_call>", "<tool_call|>"),
            head="call:{name}",
            syntax=GemmaSyntax('<|"|>'),
        ),
        {"head": ":{name}"},
    ),
    ToolFormat(
        name="functiongemma",
        aliases=("function_gemma",),
        models="functiongemma",
        used_by="FunctionGemma",
        block=("<start_function_call>", "<end_function_call>"),
        head="call:{name}",
        syntax=GemmaSyntax("<escape>"),
    ),
)

SELF_TYPED = (*_OBJECTS, *_ARRAYS, *_NAMED, *_LITERALS)
