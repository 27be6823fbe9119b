"""A text and a worker's ids for it, against which a rebuilt tokenizer is checked."""

import re
from dataclasses import dataclass

_TEXT = (
    "Hello, world! It's what they'll say: I'M sure WE'VE won, don't you think?\n\n"
    "In 2024, 1234567 boats paid $3.14159 or 1,000.50€ each;  12 did   not.\r\n\r\n"
    "def getHTTPResponse(self, userName):\n    if self._x >= 10:\n\t\treturn {'a': [1, 22]};\n"
    "        }\n// see https://example.com/a_b?q=1#top.\n/* done */\n \n  \n\n\n"
    '{"name": "get_time", "arguments": {"zone": "Europe/Zürich"}} `x`+`y` JavaScript iPhone\n'
    "Ça coûte très cher, señor. Привет, как дела? Việt Nam, nhiều việc hợp lý.\n"
    "今天天气很好，我们用Python写T恤。こんにちは、カタカナの世界。안녕하세요 مرحبا بالعالم\n"
    "नमस्ते दुनिया, यह हिन्दी है। สวัสดีครับ ที่นี่ 🦙🚀 ½ ²\n"
)
_MARKER = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{2,40}\]")
_MAX_MARKERS = 64


@dataclass(frozen=True, slots=True)
class Sample:
    text: str
    ids: tuple[int, ...]
    """With whatever the model expects around a document."""


def sample_text(template: str) -> str:
    """What tells the known tokenizers apart, and a template's markers with text around them."""
    markers = [*dict.fromkeys(_MARKER.findall(template))][:_MAX_MARKERS]
    return _TEXT + "".join(f"a {marker}\n b{marker}c" for marker in markers)
