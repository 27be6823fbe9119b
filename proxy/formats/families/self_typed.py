"""Tool formats whose arguments carry their own types: JSON, Python and Gemma's literals."""

from dataclasses import replace

from proxy.formats.definition import Envelope, ToolFormat
from proxy.formats.families.reasoning import COHERE, HARMONY, INKLING
from proxy.formats.families.shorthand import Family, proper, tags, varied
from proxy.formats.families.tagged import QWEN_XML
from proxy.formats.syntax import GemmaSyntax, PythonSyntax

# One JSON object holds the name and the arguments.

JSON = Family("json xlam default", "xLAM; any model under a JSON grammar", "xlam").calls(
    envelope=Envelope(),
    separator="\n",
    marked=False,
    also=[proper(section=("```json\n", "\n```")), proper(section=("```\n", "\n```"))],
)
_OBJECTS = (
    JSON,
    Family("llama llama3 llama3_json llama4_json", "Llama 3.1 to 3.3", "llama-?3").calls(
        envelope=Envelope(arguments="parameters"),
        separator="; ",
        marked=False,
        also=[proper(section=("<|python_tag|>", ""), marked=True)],
    ),
    Family(
        "qwen hermes qwen2.5 qwen25 qwen3_json qwen_3 granite4 ernie45 ripple trinity exaone",
        "Qwen2.5, Qwen3, QwQ, Hermes, Granite 4, SmolLM3, ERNIE 4.5, EXAONE",
        "qwen|qwq|hermes|granite-4|smollm|ernie-4|trinity|exaone",
    ).calls(
        block=tags("tool_call", "\n"),
        envelope=Envelope(),
        separator="\n",
        also=[
            {"head": "```json\n", "tail": "\n```"},
            {
                "head": QWEN_XML.head,
                "tail": QWEN_XML.tail,
                "envelope": None,
                "syntax": QWEN_XML.syntax,
                "wrapped": True,
            },
        ],
    ),
    Family("longcat", "LongCat", "longcat").calls(
        block=tags("longcat_tool_call", "\n"), envelope=Envelope(), separator="\n"
    ),
    Family("granite-20b-fc", "Granite 20B function calling", "granite-20b").calls(
        block=("<function_call> ", ""), envelope=Envelope(), separator="\n"
    ),
    Family("internlm interns1", "InternLM 2, Intern-S1", "intern(lm|-s)").calls(
        block=("<|action_start|><|plugin|>\n", "<|action_end|>"),
        envelope=Envelope(arguments="parameters"),
    ),
    Family("gigachat3", "GigaChat 3", r"gigachat-?3(?!\.5)").calls(
        block=("<|function_call|>", ""),
        envelope=Envelope(),
        also=[proper(block=("<|message_sep|>\n\nfunction call<|role_sep|>\n", ""))],
    ),
    Family("inkling inkling2", "Inkling", "inkling").calls(
        head="{name}<|content_invoke_tool_json|>",
        envelope=Envelope(arguments="args"),
        tail="<|end_message|>",
        separator=INKLING.between,
        wrapper=INKLING,
        also=[proper(head="<|content_invoke_tool_json|>")],
    ),
)

# A list of such objects.

_ARRAY = ToolFormat(name="", listed=True, envelope=Envelope(), separator=", ")
_MISTRAL_V13 = Family(
    "mistral_v13 mistral_v11",
    "Mistral Small 3.2, Devstral, Magistral, Ministral 3",
    r"mistral-(small-3\.[2-9]|medium|large-3)|[dm](ev|agi|ini)stral",
).calls(
    head="[TOOL_CALLS]{name}[ARGS]",
    ids="mistral",
    also=[proper(head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"), {"head": "[TOOL_CALLS]{name}"}],
)
_MISTRAL = Family("mistral", "Mistral 7B, Mixtral, Nemo", "mi[sx]tral").calls(
    _ARRAY, section=("[TOOL_CALLS]", ""), ids="mistral"
)
_ARRAYS = (
    # vLLM and SGLang read both generations under one name.
    replace(_MISTRAL, variants=(_MISTRAL_V13, *_MISTRAL_V13.variants)),
    Family("cohere cohere_command3 cohere_command4", "Command R7B, A", "command|cohere").calls(
        _ARRAY,
        section=("<|START_ACTION|>", "<|END_ACTION|>"),
        envelope=Envelope("tool_name", "parameters", index="tool_call_id"),
        wrapper=COHERE,
    ),
    Family("granite", "Granite 3", "granite-3").calls(
        _ARRAY, section=("<|tool_call|>", ""), also=[proper(section=("<tool_call>", ""))]
    ),
    Family("jamba hunyuan_a13b", "Jamba, Hunyuan A13B", "jamba|a13b").calls(
        _ARRAY, section=tags("tool_calls")
    ),
    Family("phi4 phi4_mini_json", "Phi-4 mini", "phi-?4").calls(_ARRAY, section=("functools", "")),
    Family(
        "llama_nemotron nemotron_deci",
        "Llama Nemotron, Nemotron Nano 2",
        "llama.*nemotron|nemotron-nano.*v2",
    ).calls(_ARRAY, section=tags("TOOLCALL")),
    Family("sarashina", "Sarashina", "sarashina").calls(
        _ARRAY,
        section=("<|tool_calls|>", ""),
        syntax=PythonSyntax(keywords=False),
        also=[proper(section=("", ""), marked=False)],
    ),
    Family("apertus apertus2509", "Apertus", "apertus").calls(
        _ARRAY,
        section=("<|tools_prefix|>", "<|tools_suffix|>"),
        envelope=None,
        head='{"{name}": ',
        tail="}",
    ),
)

# The name between markers, then JSON.

_DEEPSEEK = Family(
    "deepseek deepseek_v3 deepseekv3 deepseek_r1", "DeepSeek V3, R1", r"deepseek-(r1|v3(?!\.))"
).calls(
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    block=("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    head="function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```",
    separator="\n",
)
_DEEPSEEK31 = Family(
    "deepseek31 deepseek_v31 deepseekv31 deepseek_v3_1",
    "DeepSeek V3.1, V3.2-Exp",
    r"deepseek-v3\.(1|2-exp)",
).calls(_DEEPSEEK, head="{name}<｜tool▁sep｜>", tail="", separator="")
_NAMED = (
    replace(_MISTRAL_V13, variants=(*_MISTRAL_V13.variants, _MISTRAL)),
    varied(
        _DEEPSEEK,
        {"head": "function<｜tool▁sep｜>{name}\n```"},
        {"head": "function<｜tool▁sep｜>{name}", "tail": ""},
        {"head": _DEEPSEEK31.head, "tail": ""},
    ),
    varied(_DEEPSEEK31, {"head": _DEEPSEEK.head, "tail": _DEEPSEEK.tail}),
    Family("kimik2 kimi_k2 kimi_k25 kimi", "Kimi K2, K2.5", "kimi-k2").calls(
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        block=("<|tool_call_begin|>", "<|tool_call_end|>"),
        head="functions.{name}:{index}<|tool_call_argument_begin|>",
        ids="kimi",
        also=[
            {"head": "functions.{name}<|tool_call_argument_begin|>"},
            {"head": "{name}:{index}<|tool_call_argument_begin|>"},
            {"head": "{id}<|tool_call_argument_begin|>"},
            {"head": "functions.{name}:{index}"},
            {"section": ("<|tool_call_section_begin|>", "<|tool_call_section_end|>")},
        ],
    ),
    Family("harmony openai gpt-oss", "gpt-oss", "gpt-oss").calls(
        head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        tail="<|call|>",
        separator=HARMONY.between,
        wrapper=HARMONY,
        also=[
            # The recipient may come before the channel, and a built-in tool has no namespace.
            proper(head=" to=functions.{name}<|channel|>commentary json<|message|>"),
            proper(head=" to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>"),
            *(
                {"head": channel + " to=" + namespace + "{name}{any}<|message|>"}
                for channel in ("<|channel|>{noise}", "")
                for namespace in ("functions.", "")
            ),
        ],
    ),
    Family("plamo3", "PLaMo 3", "plamo").calls(
        section=("<|plamo:begin_tool_requests:plamo|>", "<|plamo:end_tool_requests:plamo|>"),
        block=("<|plamo:begin_tool_request:plamo|>", "<|plamo:end_tool_request:plamo|>"),
        head="<|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
        "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
        tail="<|plamo:end_tool_arguments:plamo|>",
    ),
)

# Python calls, and Gemma's literals.

_PYTHONIC = Family(
    "pythonic llama4_pythonic", "Llama 4, Llama 3.2, ToolACE", "llama-?4|toolace"
).calls(listed=True, head="{name}", syntax=PythonSyntax(), separator=", ", marked=False)
_LITERALS = (
    varied(
        _PYTHONIC,
        proper(section=("<|python_start|>", "<|python_end|>"), marked=True),
        proper(section=("<|python_tag|>", ""), marked=True),
    ),
    Family("lfm2.5 lfm2", "LFM2, LFM2.5", "lfm2").calls(
        _PYTHONIC, section=("<|tool_call_start|>", "<|tool_call_end|>"), marked=True
    ),
    Family("olmo3", "Olmo 3", "olmo-?3").calls(
        section=tags("function_calls"), head="{name}", syntax=PythonSyntax(), separator="\n"
    ),
    Family("gemma4 gemma-4 gemma_4", "Gemma 4", "gemma-?4").calls(
        block=("<|tool_call>", "<tool_call|>"),
        head="call:{name}",
        syntax=GemmaSyntax('<|"|>'),
        also=[{"head": ":{name}"}],
    ),
    Family("functiongemma function_gemma", "FunctionGemma", "functiongemma").calls(
        block=("<start_function_call>", "<end_function_call>"),
        head="call:{name}",
        syntax=GemmaSyntax("<escape>"),
    ),
)

SELF_TYPED = (*_OBJECTS, *_ARRAYS, *_NAMED, *_LITERALS)
