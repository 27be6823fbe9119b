"""Tool formats whose arguments are raw text between tags."""

from dataclasses import replace

from proxy.formats.definition import Envelope, ToolFormat
from proxy.formats.families.reasoning import KIMI_K3
from proxy.formats.families.shorthand import Family, proper, tags, varied
from proxy.formats.syntax import ElementSyntax, JsonSyntax, ParameterSyntax

_AS_JSON = {"head": "", "tail": "", "envelope": Envelope(), "syntax": JsonSyntax()}
"""Some models write a JSON object in the block instead."""

# <function=f><parameter=k>

QWEN_XML = Family(
    "qwen_xml qwen_coder qwen3_coder qwen3_xml qwen_3_coder qwen_3_5 qwen4 nemotron "
    "nemotron_nano step3p5 step5 nanbeige granite_toolcall_parser",
    "Qwen3-Coder, Qwen3.5 and later, Nemotron 3, Step 3.5",
    r"qwen3-coder|qwen3\.[5-9]|qwen4|nemotron-3|step-?(3\.5|5)|nanbeige",
).calls(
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
    return varied(form, *({"wrapped": True, **slip} for slip in slips), _AS_JSON)


_FUNCTIONS = (
    QWEN_XML,
    Family("seed_oss", "Seed-OSS", "seed-oss").calls(
        QWEN_XML,
        block=tags("seed:tool_call", "\n"),
        syntax=ParameterSyntax("<parameter={key}>", "</parameter>", "\n"),
    ),
    Family("mimo", "MiMo", "mimo").calls(
        block=tags("tool_call"),
        head="<function={name}>",
        syntax=ParameterSyntax("<parameter={key}>", "</parameter>"),
        tail="</function>",
    ),
    Family("zaya zaya_xml zyphra_xml", "ZAYA", "zaya").calls(
        QWEN_XML, block=tags("zyphra_tool_call", "\n")
    ),
)

# <invoke name="f"><parameter name="k">


def _unended(form: ToolFormat) -> tuple[dict[str, str], ...]:
    """A first tag that lacks its bracket, or that closes itself for want of arguments."""
    head = form.head.removesuffix(">\n")
    return {"head": head}, {"head": head, "tail": "/>"}


def _invoke(family: Family, section: str) -> ToolFormat:
    form = family.calls(
        section=tags(section, "\n"),
        head='<invoke name="{name}">\n',
        syntax=ParameterSyntax('<parameter name="{key}">', "</parameter>", "\n"),
        tail="</invoke>",
        separator="\n",
    )
    unquoted = ParameterSyntax("<parameter name={key}>", "</parameter>", "\n")
    return varied(form, *_unended(form), {"head": "<invoke name={name}>", "syntax": unquoted})


def _dsml(family: Family, token: str, section: str = "tool_calls") -> ToolFormat:
    """The same with a token in every tag, and a type on every value."""
    form = replace(
        _invoke(family, token + section),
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
    return varied(form, *wrappers, *_unended(form), {"syntax": untyped})


_M3 = "]<]minimax[>["
_INVOKES = (
    _invoke(
        Family("minimax_m2 minimax-m2 minimax", "MiniMax M2", "minimax-m2"), "minimax:tool_call"
    ),
    _invoke(Family("dots dots3", "dots", r"\bdots"), "dots_function_call"),
    _invoke(Family("ernie55", "ERNIE 5.5", "ernie-?5"), "ernie:tool_call"),
    _dsml(
        Family(
            "deepseek32 deepseek_v32 deepseekv32 deepseek_v3_2",
            "DeepSeek V3.2",
            r"deepseek-v3\.2(?!-exp)",
        ),
        "｜DSML｜",
        "function_calls",
    ),
    _dsml(Family("deepseek_v4 deepseekv4", "DeepSeek V4", r"deepseek-v4(?!\.)"), "｜DSML｜"),
    _dsml(
        Family("deepseek_v41 deepseek_v4.1 deepseekv41", "DeepSeek V4.1", r"deepseek-v4\.1"),
        "｜DSML｜ ",
        "calls",
    ),
    _dsml(Family("gigachat35 gigachat4", "GigaChat 3.5, 4", r"gigachat-?(3\.5|4)"), "｜GCML｜"),
    Family("step3", "Step-3", r"step-?3(?!\.)").calls(
        section=("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>"),
        block=("<｜tool_call_begin｜>function<｜tool_sep｜>", "<｜tool_call_end｜>"),
        head='<steptml:invoke name="{name}">',
        syntax=ParameterSyntax('<steptml:parameter name="{key}">', "</steptml:parameter>"),
        tail="</steptml:invoke>",
        also=[{"block": ("<｜tool_call_begin｜>", "<｜tool_call_end｜>")}],
    ),
    Family("minicpm5", "MiniCPM5", "minicpm-?5").calls(
        head='<function name="{name}">',
        syntax=ParameterSyntax('<param name="{key}">', "</param>", cdata=True),
        tail="</function>",
        separator="\n",
    ),
    Family("kimi_k3 kimi-k3", "Kimi K3", "kimi-k3").calls(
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
        also=[{"head": '<|open|>call tool="{name}"<|sep|>'}],
    ),
    Family("minimax_m3 minimax-m3 minimax_m3_nom", "MiniMax M3", "minimax-m3").calls(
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
_GLM47 = Family("glm47_moe glm47 glm_4_7 spark25 flint", "GLM-4.7, GLM-5", r"glm-(4\.7|5)").calls(
    block=tags("tool_call"), head="{name}", syntax=_pairs()
)
_LIKE_GLM = (
    _GLM47,
    Family(
        "glm45_moe glm45 glm ling ling3 poolside_v1",
        "GLM-4.5, GLM-4.6, Ling 3, Laguna",
        r"glm-4\.[56]|\bling-?3|laguna",
    ).calls(_GLM47, head="{name}\n", syntax=_pairs(line="\n"), separator="\n"),
    Family("iquest_q1 iquest", "IQuest Q1", "iquest").calls(_GLM47, block=tags("iquest_tool_call")),
    Family("xing4_0", "Xing 4.0", r"\bxing").calls(_GLM47, syntax=_pairs("param_{}")),
)
_KEYED = (
    *(varied(form, _AS_JSON) for form in _LIKE_GLM),
    Family("k2_horizon", "K2 Horizon", "k2-horizon").calls(
        section=tags("ifm|tool_calls", "\n"),
        block=tags("ifm|tool_call"),
        head="{name}\n",
        syntax=_pairs("ifm|arg_{}", "\n"),
        separator="\n",
        also=[
            proper(**_AS_JSON),
            proper(
                syntax=ParameterSyntax(
                    "<ifm|arg_key>{key}</ifm|arg_key><ifm|arg_type>{hint}</ifm|arg_type>"
                    "<ifm|arg_value>",
                    "</ifm|arg_value>",
                )
            ),
        ],
    ),
    replace(_hunyuan("hy_v3", 3), aliases=("hunyuan",), variants=(_HY3,)),
    replace(_hunyuan("hy_v4", 4), aliases=("hy4",), variants=(_HY4,)),
    _HY3,
    _HY4,
)

TAGGED = (*map(_drifting, _FUNCTIONS), *_INVOKES, *_KEYED)
