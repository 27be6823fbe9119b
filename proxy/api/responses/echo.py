"""What a response repeats of its request.

Open Responses requires each of these fields, also where the request left it out. Such a field has
the value that was used in its place.
"""

from msgspec import Raw

from proxy.api.operation import encode
from proxy.context import ModelFacts
from proxy.core.request import Json

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FUNCTION = dict.fromkeys(("description", "parameters", "strict"))
_SCHEMA_FORMAT = {"name": "output", "description": None, "strict": False}


def echoed(tool: Json) -> Raw:
    """It is written once, since several events repeat it."""
    return Raw(encode(_FUNCTION | tool if tool["type"] == "function" else tool))


def complete(echo: Json, body: Json, model: ModelFacts | None) -> None:
    """Add to `echo` all else that a request may leave out."""
    defaults = model.sampling if model else {}
    echo["service_tier"] = "default"
    for key, neutral in _NEUTRAL.items():
        echo[key] = body.get(key, defaults.get(key, neutral))
    for key in "safety_identifier", "prompt_cache_key":
        echo[key] = hint if isinstance(hint := body.get(key), str) else None
    if (shape := echo["text"]["format"])["type"] == "json_schema":
        echo["text"]["format"] = _SCHEMA_FORMAT | shape
