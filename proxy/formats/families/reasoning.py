"""Reasoning formats, and the wrappers that some families put around an answer.

Whether a reply starts inside a thought is read from the prompt. So the formats that share `<think>`
tags read alike, and their names only tell an operator which family was recognised.
"""

from proxy.formats.definition import ReasoningFormat, Wrapper
from proxy.formats.families.shorthand import tags

HARMONY = Wrapper(
    "<|channel|>final<|message|>",
    "<|end|>",
    between="<|start|>assistant",
    others=(
        "<|return|>",
        "<|channel|>commentary<|message|>",
        "<|channel|>final {word}<|message|>",
        "<|channel|>final <|constrain|>{word}<|message|>",
        "<|channel|>commentary {word}<|message|>",
        "<|channel|>commentary <|constrain|>{word}<|message|>",
    ),
    # A header that names no tool and is no thought's opens the answer.
    garbled=(
        "<|channel|>{noise}<|message|>",
        "<|channel|>{noise}to=assistant<|message|>",
        "<|channel|>{noise}to=assistant <|channel|>{noise}<|message|>",
        "<|message|>",
    ),
)
INKLING = Wrapper(
    "<|content_text|>",
    "<|end_message|>",
    between="<|message_model|>",
    others=("<|content_model_end_sampling|>",),
)
KIMI_K3 = Wrapper(
    "<|open|>response<|sep|>", "<|close|>response<|sep|>", others=("<|close|>message<|sep|>",)
)
COHERE = Wrapper(
    "<|START_RESPONSE|>", "<|END_RESPONSE|>", others=("<|START_TEXT|>", "<|END_TEXT|>")
)

REASONING_FORMATS = (
    ReasoningFormat(
        name="qwen3",
        aliases=(
            *("base", "basic", "mimo", "olmo3", "holo2", "minicpmv", "ling3", "poolside_v1"),
            *("granite_thinking_parser", "interns1", "dots", "qwen4", "nanbeige", "flint"),
            *("iquest_q1", "xing4_0", "gigachat35", "gigachat4", "dots3", "iquest", "ling"),
            *("lfm2.5", "llama_nemotron", "minicpm5", "qwen3_coder"),
        ),
        models="qwen3(?!.*thinking)|smollm3",
        used_by="Qwen3, SmolLM3, and any model with plain think tags",
    ),
    ReasoningFormat(
        name="qwen3_thinking",
        aliases=("qwen3-thinking",),
        models="qwen3.*thinking",
        used_by="Qwen3 Thinking",
    ),
    ReasoningFormat(
        name="deepseek_r1",
        aliases=("deepseek-r1",),
        models="deepseek-r1|qwq",
        used_by="DeepSeek R1, QwQ",
        tools=("deepseek",),
    ),
    ReasoningFormat(
        name="deepseek_v31",
        aliases=("deepseek_v3", "deepseek-v3", "deepseek_v3_1", "deepseek_v3_2"),
        models=r"deepseek-v3\.",
        used_by="DeepSeek V3.1, V3.2",
        tools=("deepseek31", "deepseek32"),
    ),
    ReasoningFormat(
        name="deepseek_v4",
        aliases=("deepseek-v4", "deepseekv4"),
        models=r"deepseek-v4(?!\.)",
        used_by="DeepSeek V4",
        tools=("deepseek_v4",),
    ),
    ReasoningFormat(
        name="deepseek_v41",
        aliases=("deepseek-v41", "deepseek_v4.1"),
        models=r"deepseek-v4\.1",
        used_by="DeepSeek V4.1",
        tools=("deepseek_v41",),
    ),
    ReasoningFormat(
        name="glm45",
        aliases=("glm47", "glm"),
        models="glm",
        used_by="GLM-4.5 and later",
        tools=("glm45_moe", "glm47_moe"),
    ),
    ReasoningFormat(
        name="step3",
        aliases=("step3p5", "step5"),
        models="step-?[35]",
        used_by="Step-3, Step 3.5",
        telltale="<im_patch>",
        tools=("step3",),
    ),
    ReasoningFormat(
        name="minimax",
        aliases=("minimax_m2",),
        models="minimax-m2",
        used_by="MiniMax M2",
        tools=("minimax_m2",),
    ),
    ReasoningFormat(
        name="nano_v3",
        aliases=("nemotron_v3", "nemotron_3", "nemotron3", "nemotron_nano", "nemotron_deci"),
        models="nemotron-3",
        used_by="Nemotron 3",
        telltale="truncate_history_thinking",
    ),
    ReasoningFormat(
        name="kimi_k25",
        aliases=("kimi_k2", "kimi_thinking"),
        models="kimi-k2",
        used_by="Kimi K2 Thinking, K2.5",
        tools=("kimik2",),
    ),
    # The rest have markers of their own.
    ReasoningFormat(
        name="kimi",
        models="kimi-(vl|dev)",
        used_by="Kimi-VL, Kimi-Dev",
        open="◁think▷",
        close="◁/think▷",
    ),
    ReasoningFormat(
        name="kimi_k3",
        aliases=("kimi-k3",),
        models="kimi-k3",
        used_by="Kimi K3",
        open="<|open|>think<|sep|>",
        close="<|close|>think<|sep|>",
        wrapper=KIMI_K3,
        tools=("kimi_k3",),
    ),
    ReasoningFormat(
        name="cohere_cmd",
        aliases=("cohere_command3", "cohere_command4"),
        models="command|cohere",
        used_by="Command R7B, A",
        open="<|START_THINKING|>",
        close="<|END_THINKING|>",
        wrapper=COHERE,
        tools=("cohere",),
    ),
    ReasoningFormat(
        name="inkling",
        models="inkling",
        used_by="Inkling",
        open="<|content_thinking|>",
        close="<|end_message|>",
        wrapper=INKLING,
        tools=("inkling",),
    ),
    ReasoningFormat(
        name="harmony",
        aliases=("openai_gptoss", "gpt-oss", "gpt_oss"),
        models="gpt-oss",
        used_by="gpt-oss",
        open="<|channel|>analysis<|message|>",
        close="<|end|>",
        garbled=("<|channel|>analysis{noise}<|message|>",),
        wrapper=HARMONY,
        tools=("harmony",),
    ),
    ReasoningFormat(
        name="gemma4",
        aliases=("gemma-4",),
        models="gemma-?4",
        used_by="Gemma 4",
        open="<|channel>thought\n",
        close="<channel|>",
        tools=("gemma4",),
    ),
    ReasoningFormat(
        name="mistral_v13",
        aliases=("mistral",),
        models="magistral|ministral.*reasoning",
        used_by="Magistral, Ministral 3",
        open="[THINK]",
        close="[/THINK]",
        tools=("mistral_v13",),
    ),
    ReasoningFormat(
        name="minimax_m3",
        aliases=("minimax-m3",),
        models="minimax-m3",
        used_by="MiniMax M3",
        open="<mm:think>",
        close="</mm:think>",
        tools=("minimax_m3",),
    ),
    ReasoningFormat(
        name="seed_oss",
        models="seed-oss",
        used_by="Seed-OSS",
        open="<seed:think>",
        close="</seed:think>",
        tools=("seed_oss",),
    ),
    ReasoningFormat(
        name="ernie55",
        models="ernie-?5",
        used_by="ERNIE 5.5",
        open="<ernie:think>",
        close="</ernie:think>",
        tools=("ernie55",),
    ),
    ReasoningFormat(
        name="apertus",
        aliases=("apertus2509",),
        models="apertus",
        used_by="Apertus",
        open="<|inner_prefix|>",
        close="<|inner_suffix|>",
        tools=("apertus",),
    ),
    ReasoningFormat(
        name="plamo3",
        models="plamo",
        used_by="PLaMo 3",
        open="<|plamo:begin_think:plamo|>",
        close="<|plamo:end_think:plamo|>",
        tools=("plamo3",),
    ),
    ReasoningFormat(
        name="k2_horizon",
        models="k2-horizon",
        used_by="K2 Horizon",
        open="<ifm|think>",
        close="</ifm|think>",
        variants=(tags("ifm|think_fast"), tags("ifm|think_faster")),
        tools=("k2_horizon",),
    ),
    ReasoningFormat(
        name="hy_v3",
        aliases=("hy_v4", "hy4", "hunyuan"),
        models="hy-?v?[34]",
        used_by="Hy3, Hy4",
        variants=(tags("think:opensource"),),
        tools=("hy_v3", "hy_v4"),
    ),
    ReasoningFormat(
        name="hy_v3_opensource",
        aliases=("hy_v4_opensource",),
        models="hy-?v?[34]",
        used_by="Hy3, Hy4, with :opensource in their tags",
        open="<think:opensource>",
        close="</think:opensource>",
        telltale=":opensource",
    ),
    ReasoningFormat(
        name="granite",
        models=r"granite-3\.2",
        used_by="Granite 3.2",
        open="Here is my thought process:",
        close="Here is my response:",
        variants=(("Here's my thought process:", "Here's my response:"),),
    ),
    ReasoningFormat(
        name="hunyuan_a13b",
        models="a13b",
        used_by="Hunyuan A13B",
        wrapper=Wrapper("<answer>\n", "\n</answer>"),
        telltale="<answer>",
    ),
    ReasoningFormat(
        name="ernie45",
        models="ernie-4",
        used_by="ERNIE 4.5",
        wrapper=Wrapper("<response>\n", "\n</response>"),
        telltale="<response>",
    ),
)
