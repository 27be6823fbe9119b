"""Reasoning formats, and the wrappers that some families put around an answer.

Whether a reply starts inside a thought is read from the prompt. So the formats that share `<think>`
tags read alike, and their names only tell an operator which family was recognised.
"""

from proxy.formats.definition import Wrapper
from proxy.formats.families.shorthand import Family, tags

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
    Family(
        "qwen3 base basic mimo olmo3 holo2 minicpmv ling3 poolside_v1 granite_thinking_parser "
        "interns1 dots qwen4 nanbeige flint iquest_q1 xing4_0 gigachat35 gigachat4 dots3 iquest "
        "ling lfm2.5 llama_nemotron minicpm5 qwen3_coder",
        "Qwen3, SmolLM3, and any model with plain think tags",
        "qwen3(?!.*thinking)|smollm3",
    ).thinks(),
    Family("qwen3_thinking qwen3-thinking", "Qwen3 Thinking", "qwen3.*thinking").thinks(),
    Family("deepseek_r1 deepseek-r1", "DeepSeek R1, QwQ", "deepseek-r1|qwq").thinks(
        tools=("deepseek",)
    ),
    Family(
        "deepseek_v31 deepseek_v3 deepseek-v3 deepseek_v3_1 deepseek_v3_2",
        "DeepSeek V3.1, V3.2",
        r"deepseek-v3\.",
    ).thinks(tools=("deepseek31", "deepseek32")),
    Family("deepseek_v4 deepseek-v4 deepseekv4", "DeepSeek V4", r"deepseek-v4(?!\.)").thinks(
        tools=("deepseek_v4",)
    ),
    Family("deepseek_v41 deepseek-v41 deepseek_v4.1", "DeepSeek V4.1", r"deepseek-v4\.1").thinks(
        tools=("deepseek_v41",)
    ),
    Family("glm45 glm47 glm", "GLM-4.5 and later", "glm").thinks(tools=("glm45_moe", "glm47_moe")),
    Family("step3 step3p5 step5", "Step-3, Step 3.5", "step-?[35]").thinks(
        telltale="<im_patch>", tools=("step3",)
    ),
    Family("minimax minimax_m2", "MiniMax M2", "minimax-m2").thinks(tools=("minimax_m2",)),
    Family(
        "nano_v3 nemotron_v3 nemotron_3 nemotron3 nemotron_nano nemotron_deci",
        "Nemotron 3",
        "nemotron-3",
    ).thinks(telltale="truncate_history_thinking"),
    Family("kimi_k25 kimi_k2 kimi_thinking", "Kimi K2 Thinking, K2.5", "kimi-k2").thinks(
        tools=("kimik2",)
    ),
    # The rest have markers of their own.
    Family("kimi", "Kimi-VL, Kimi-Dev", "kimi-(vl|dev)").thinks(("◁think▷", "◁/think▷")),
    Family("kimi_k3 kimi-k3", "Kimi K3", "kimi-k3").thinks(
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"), wrapper=KIMI_K3, tools=("kimi_k3",)
    ),
    Family("cohere_cmd cohere_command3 cohere_command4", "Command R7B, A", "command|cohere").thinks(
        ("<|START_THINKING|>", "<|END_THINKING|>"), wrapper=COHERE, tools=("cohere",)
    ),
    Family("inkling", "Inkling", "inkling").thinks(
        ("<|content_thinking|>", "<|end_message|>"), wrapper=INKLING, tools=("inkling",)
    ),
    Family("harmony openai_gptoss gpt-oss gpt_oss", "gpt-oss", "gpt-oss").thinks(
        ("<|channel|>analysis<|message|>", "<|end|>"),
        garbled=("<|channel|>analysis{noise}<|message|>",),
        wrapper=HARMONY,
        tools=("harmony",),
    ),
    Family("gemma4 gemma-4", "Gemma 4", "gemma-?4").thinks(
        ("<|channel>thought\n", "<channel|>"), tools=("gemma4",)
    ),
    Family(
        "mistral_v13 mistral", "Magistral, Ministral 3", "magistral|ministral.*reasoning"
    ).thinks(("[THINK]", "[/THINK]"), tools=("mistral_v13",)),
    Family("minimax_m3 minimax-m3", "MiniMax M3", "minimax-m3").thinks(
        tags("mm:think"), skips=True, tools=("minimax_m3",)
    ),
    Family("seed_oss", "Seed-OSS", "seed-oss").thinks(tags("seed:think"), tools=("seed_oss",)),
    Family("ernie55", "ERNIE 5.5", "ernie-?5").thinks(tags("ernie:think"), tools=("ernie55",)),
    Family("apertus apertus2509", "Apertus", "apertus").thinks(
        ("<|inner_prefix|>", "<|inner_suffix|>"), tools=("apertus",)
    ),
    Family("plamo3", "PLaMo 3", "plamo").thinks(
        ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"), tools=("plamo3",)
    ),
    Family("k2_horizon", "K2 Horizon", "k2-horizon").thinks(
        tags("ifm|think"),
        variants=(tags("ifm|think_fast"), tags("ifm|think_faster")),
        tools=("k2_horizon",),
    ),
    Family("hy_v3 hy_v4 hy4 hunyuan", "Hy3, Hy4", "hy-?v?[34]").thinks(
        variants=(tags("think:opensource"),), tools=("hy_v3", "hy_v4")
    ),
    Family(
        "hy_v3_opensource hy_v4_opensource",
        "Hy3, Hy4, with :opensource in their tags",
        "hy-?v?[34]",
    ).thinks(tags("think:opensource"), telltale=":opensource"),
    Family("granite", "Granite 3.2", r"granite-3\.2").thinks(
        ("Here is my thought process:", "Here is my response:"),
        variants=(("Here's my thought process:", "Here's my response:"),),
    ),
    Family("hunyuan_a13b", "Hunyuan A13B", "a13b").thinks(
        wrapper=Wrapper("<answer>\n", "\n</answer>"), telltale="<answer>"
    ),
    Family("ernie45", "ERNIE 4.5", "ernie-4").thinks(
        wrapper=Wrapper("<response>\n", "\n</response>"), telltale="<response>"
    ),
)
