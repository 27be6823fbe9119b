"""Tool formats whose arguments are raw text between tags."""

from dataclasses import replace

from proxy.formats.definition import Envelope, ToolFormat
from proxy.formats.families.reasoning import KIMI_K3
from proxy.formats.families.shorthand import also, proper, tags
from proxy.formats.syntax import ElementSyntax, JsonSyntax, ParameterSyntax

_AS_JSON = {"head": "", "tail": "", "envelope": Envelope(), "syntax": JsonSyntax()}
"""Some models write a JSON object in the block instead."""

# <function=f><parameter=k>

QWEN_XML = ToolFormat(
    name="qwen_xml",
    aliases=(
        *("qwen_coder", "qwen3_coder", "qwen3_xml", "qwen_3_coder", "qwen_3_5", "qwen4"),
        *("nemotron", "nemotron_nano", "step3p5", "step5", "nanbeige", "granite_toolcall_parser"),
    ),
    models=r"qwen3-coder|qwen3\.[5-9]|qwen4|nemotron-3|step-?(3\.5|5)|nanbeige",
    used_by="Qwen3-Coder, Qwen3.5 and later, Nemotron 3, Step 3.5",
    block=("<tool_call>\n", "\n</tool_call>"),
    head="<function={name}>\n",
    syntax=ParameterSyntax("<parameter={key}>\n", "\n</parameter>", "\n"),
    tail="</function>",
    separator="\n",
)


def _drifting(form: ToolFormat) -> ToolFormat:
    """Models slip into real XML's attributes, or drop the bracket after the name."""
    assert isinstance(form.syntax, ParameterSyntax)
    named = replace(form.syntax, open=form.syntax.open.replace("={key}", " name={key}"))
    slips = (
        {"head": '<function="{name}">'},
        {"head": "<function={name}"},
        {"syntax": named},
        {"head": '<function name="{name}">', "syntax": named},
    )
    return also(form, *({"wrapped": True, **slip} for slip in slips), _AS_JSON)


_FUNCTIONS = (
    QWEN_XML,
    replace(
        QWEN_XML,
        name="seed_oss",
        aliases=(),
        models="seed-oss",
        used_by="Seed-OSS",
        block=tags("seed:tool_call", "\n"),
        syntax=ParameterSyntax("<parameter={key}>", "</parameter>", "\n"),
    ),
    ToolFormat(
        name="mimo",
        models="mimo",
        used_by="MiMo",
        block=tags("tool_call"),
        head="<function={name}>",
        syntax=ParameterSyntax("<parameter={key}>", "</parameter>"),
        tail="</function>",
    ),
    replace(
        QWEN_XML,
        name="zaya",
        aliases=("zaya_xml", "zyphra_xml"),
        models="zaya",
        used_by="ZAYA",
        block=tags("zyphra_tool_call", "\n"),
    ),
)

# <invoke name="f"><parameter name="k">


def _empty(form: ToolFormat) -> dict[str, str]:
    """A call without arguments as one tag that closes itself."""
    return {"head": form.head.removesuffix(">\n"), "tail": "/>"}


def _invoke(name: str, section: str, used_by: str, models: str, *aliases: str) -> ToolFormat:
    form = ToolFormat(
        name=name,
        aliases=aliases,
        models=models,
        used_by=used_by,
        section=tags(section, "\n"),
        head='<invoke name="{name}">\n',
        syntax=ParameterSyntax('<parameter name="{key}">', "</parameter>", "\n"),
        tail="</invoke>",
        separator="\n",
    )
    unquoted = ParameterSyntax("<parameter name={key}>", "</parameter>", "\n")
    return also(form, _empty(form), {"head": "<invoke name={name}>", "syntax": unquoted})


def _dsml(
    token: str, name: str, section: str, used_by: str, models: str, *aliases: str
) -> ToolFormat:
    """The same with a token in every tag, and a type on every value."""
    form = replace(
        _invoke(name, token + section, used_by, models, *aliases),
        head=f'<{token}invoke name="{{name}}">\n',
        syntax=ParameterSyntax(
            f'<{token}parameter name="{{key}}" string="{{type}}">',
            f"</{token}parameter>",
            "\n",
            types=("true", "false"),
        ),
        tail=f"</{token}invoke>",
        variants=(),
    )
    untyped = ParameterSyntax(f'<{token}parameter name="{{key}}">', f"</{token}parameter>", "\n")
    # Each generation also writes the wrapper of its neighbours.
    others = [x for x in ("tool_calls", "function_calls") if x != section]
    wrappers = ({"section": tags(token + other, "\n")} for other in others)
    return also(form, *wrappers, _empty(form), {"syntax": untyped})


_M3 = "]<]minimax[>["
_INVOKES = (
    _invoke("minimax_m2", "minimax:tool_call", "MiniMax M2", "minimax-m2", "minimax-m2", "minimax"),
    _invoke("dots", "dots_function_call", "dots", r"\bdots", "dots3"),
    _invoke("ernie55", "ernie:tool_call", "ERNIE 5.5", "ernie-?5"),
    _dsml(
        *("｜DSML｜", "deepseek32", "function_calls", "DeepSeek V3.2", r"deepseek-v3\.2(?!-exp)"),
        *("deepseek_v32", "deepseekv32", "deepseek_v3_2"),
    ),
    _dsml(
        "｜DSML｜", "deepseek_v4", "tool_calls", "DeepSeek V4", r"deepseek-v4(?!\.)", "deepseekv4"
    ),
    _dsml(
        *("｜DSML｜ ", "deepseek_v41", "calls", "DeepSeek V4.1", r"deepseek-v4\.1"),
        *("deepseek_v4.1", "deepseekv41"),
    ),
    _dsml(
        "｜GCML｜",
        "gigachat35",
        "tool_calls",
        "GigaChat 3.5, 4",
        r"gigachat-?(3\.5|4)",
        "gigachat4",
    ),
    also(
        ToolFormat(
            name="step3",
            models=r"step-?3(?!\.)",
            used_by="Step-3",
            section=("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>"),
            block=("<｜tool_call_begin｜>function<｜tool_sep｜>", "<｜tool_call_end｜>"),
            head='<steptml:invoke name="{name}">',
            syntax=ParameterSyntax('<steptml:parameter name="{key}">', "</steptml:parameter>"),
            tail="</steptml:invoke>",
        ),
        {"block": ("<｜tool_call_begin｜>", "<｜tool_call_end｜>")},
    ),
    ToolFormat(
        name="minicpm5",
        models="minicpm-?5",
        used_by="MiniCPM5",
        head='<function name="{name}">',
        syntax=ParameterSyntax('<param name="{key}">', "</param>", cdata=True),
        tail="</function>",
        separator="\n",
    ),
    also(
        ToolFormat(
            name="kimi_k3",
            aliases=("kimi-k3",),
            models="kimi-k3",
            used_by="Kimi K3",
            section=("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
            head='<|open|>call tool="{name}" index="{index}"<|sep|>',
            syntax=ParameterSyntax(
                '<|open|>argument key="{key}" type="{type}"<|sep|>',
                "<|close|>argument<|sep|>",
                types=("string", None),
                escapes_keys=True,
            ),
            tail="<|close|>call<|sep|>",
            first_index=1,
            wrapper=KIMI_K3,
        ),
        {"head": '<|open|>call tool="{name}"<|sep|>'},
    ),
    ToolFormat(
        name="minimax_m3",
        aliases=("minimax-m3", "minimax_m3_nom"),
        models="minimax-m3",
        used_by="MiniMax M3",
        section=(f"{_M3}<tool_call>\n", f"\n{_M3}</tool_call>"),
        head=_M3 + '<invoke name="{name}">',
        syntax=ElementSyntax(_M3),
        tail=f"{_M3}</invoke>",
        separator="\n",
    ),
)

# f<arg_key>k</arg_key><arg_value>


def _pairs(tag: str = "arg_{}", line: str = "") -> ParameterSyntax:
    key, value = tags(tag.format("key")), tags(tag.format("value"))
    return ParameterSyntax(f"{key[0]}{{key}}{key[1]}{line}{value[0]}", value[1], line)


def _hunyuan(name: str, version: int, suffix: str = "") -> ToolFormat:
    """A checkpoint may add a suffix to every tag."""
    line = "\n" if version == 3 else ""
    return ToolFormat(
        name=name,
        models=f"hy-?v?{version}",
        used_by=f"Hy{version}" + (f", with {suffix} in its tags" if suffix else ""),
        section=tags("tool_calls" + suffix, line),
        block=tags("tool_call" + suffix),
        head="{name}" + (f"<tool_sep{suffix}>\n" if version == 3 else ""),
        syntax=_pairs("arg_{}" + suffix, line),
        separator=line,
    )


_HY3, _HY4 = (_hunyuan(f"hy_v{n}_opensource", n, ":opensource") for n in (3, 4))
_GLM47 = ToolFormat(
    name="glm47_moe",
    aliases=("glm47", "glm_4_7", "spark25", "flint"),
    models=r"glm-(4\.7|5)",
    used_by="GLM-4.7, GLM-5",
    block=tags("tool_call"),
    head="{name}",
    syntax=_pairs(),
)
_LIKE_GLM = (
    _GLM47,
    replace(
        _GLM47,
        name="glm45_moe",
        aliases=("glm45", "glm", "ling", "ling3", "poolside_v1"),
        models=r"glm-4\.[56]|\bling-?3|laguna",
        used_by="GLM-4.5, GLM-4.6, Ling 3, Laguna",
        head="{name}\n",
        syntax=_pairs(line="\n"),
        separator="\n",
    ),
    replace(
        _GLM47,
        name="iquest_q1",
        aliases=("iquest",),
        models="iquest",
        used_by="IQuest Q1",
        block=tags("iquest_tool_call"),
    ),
    replace(
        _GLM47,
        name="xing4_0",
        aliases=(),
        models=r"\bxing",
        used_by="Xing 4.0",
        syntax=_pairs("param_{}"),
    ),
)
_KEYED = (
    *(also(form, _AS_JSON) for form in _LIKE_GLM),
    also(
        ToolFormat(
            name="k2_horizon",
            models="k2-horizon",
            used_by="K2 Horizon",
            section=tags("ifm|tool_calls", "\n"),
            block=tags("ifm|tool_call"),
            head="{name}\n",
            syntax=_pairs("ifm|arg_{}", "\n"),
            separator="\n",
        ),
        proper(**_AS_JSON),
        proper(
            syntax=ParameterSyntax(
                "<ifm|arg_key>{key}</ifm|arg_key><ifm|arg_type>{hint}</ifm|arg_type>"
                "<ifm|arg_value>",
                "</ifm|arg_value>",
            )
        ),
    ),
    replace(_hunyuan("hy_v3", 3), aliases=("hunyuan",), variants=(_HY3,)),
    replace(_hunyuan("hy_v4", 4), aliases=("hy4",), variants=(_HY4,)),
    _HY3,
    _HY4,
)

TAGGED = (*map(_drifting, _FUNCTIONS), *_INVOKES, *_KEYED)
