"""Images in the public templates of vision models."""

import pytest

from proxy.core.items import Media, Result, Text
from tests.model.conftest import public  # noqa: F401
from tests.model.conversations import ROUND, WEATHER
from tests.model.models import needs_public


def shown(url, at):
    return (Media(at, {"type": "image_url", "image_url": {"url": url}}),)


@needs_public
@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("qwen3.5", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("gemma-4", "<|image|>"),
        ("kimi-k2.5", "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n"),
        ("ministral-3-reasoning", "[IMG]"),
    ],
)
async def test_the_placeholder_is_the_templates_own(public, name, place):  # noqa: F811
    asked, call = Text("user", "One\ntwo", shown("a", 3)), ROUND[1]
    result = Result(call.id, "Shot", media=shown("b", 4))
    prompt = await public(name).prompt(asked, call, result, tools=(WEATHER,))
    assert f"One{place}two" in prompt.text and f"Shot{place}" in prompt.text
    assert prompt.images == ("a", "b")
