"""`proxy connect`: the settings that point an agent at a running proxy.

Standard output has the settings alone, so that it can be saved or evaluated. They hold no key, and
name a variable for it. Advice goes to standard error.
"""

import json
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from proxy.cli.running import RunningProxy
from proxy.config.models import UNNAMED
from proxy.core.errors import ConfigError
from proxy.core.request import Json

_KEY = "PROXY_KEY"
_LONGEST_REPLY = 32_000
_CLAUDES_MARGIN, _ROOMY = 13_000, 100_000
"""Claude Code compacts this far short of its window, less the longest reply. In a context that is
not roomy it would do so without end, so there the margin is added to the window."""


class _Model(Struct):
    """An entry of Codex's catalog, which says all that the other agents need too."""

    slug: str
    context_window: int | None
    auto_compact_token_limit: int | None
    input_modalities: list[str]
    supported_reasoning_levels: list[Json]

    @property
    def reply(self) -> int | None:
        """The agents take the longest reply off the window, so a small one needs a short reply."""
        return self.context_window and min(self.context_window // 4, _LONGEST_REPLY)


class _Listing(Struct):
    models: list[_Model]


@dataclass(frozen=True, slots=True)
class _Offer:
    url: str
    keyed: bool
    model: _Model
    models: list[_Model]


def connect(options: Namespace) -> int:
    proxy = RunningProxy.find(options)
    offer = _offer(proxy, getattr(options, "model", None))
    write, where = _CLIENTS[options.client]
    print(write(offer))
    advice = [where]
    if offer.keyed:
        advice.append(f"Put your API key in the variable {_KEY} first.")
    if offer.model.context_window is None:
        advice.append(
            "The model's context length is not known, so the agent may compact too late. "
            "Set context_length on the model, and run this again."
        )
    if len(offer.models) > 1 and "model" not in options:
        advice.append(f"These settings are for {offer.model.slug}. --model picks another.")
    if proxy.trust is not True:
        advice.append("The agent must trust the proxy's certificate. --url gives the name on it.")
    print(*advice, sep="\n", file=sys.stderr)
    return 0


def _offer(proxy: RunningProxy, name: str | None) -> _Offer:
    models = _models(proxy)
    if (model := _chosen(models, name)).context_window is None:
        # A model may be opened only at its first request, and this is the smallest.
        with suppress(ConfigError):
            proxy.ask("/v1/responses/input_tokens", {"model": model.slug, "input": "Hi"})
        first = name is None and model.slug == UNNAMED
        models = _models(proxy)
        model = _chosen(models, None if first else model.slug)
    return _Offer(proxy.url, proxy.key is not None, model, models)


def _models(proxy: RunningProxy) -> list[_Model]:
    try:
        models = msgspec.convert(proxy.ask("/v1/models"), _Listing).models
    except msgspec.ValidationError:
        raise ConfigError(f"what answers at {proxy.url} is not this release of the proxy") from None
    # The names may be a worker's, and must not add lines or steer the terminal.
    return [model for model in models if model.slug.isprintable()]


def _chosen(models: list[_Model], name: str | None) -> _Model:
    if not models:
        raise ConfigError("the proxy serves no model to this key; see proxy status")
    if found := next((model for model in models if name in (None, model.slug)), None):
        return found
    raise ConfigError(
        f"there is no model {name!r}; choose from {', '.join(x.slug for x in models)}"
    )


def _codex(offer: _Offer) -> str:
    def lines(**values: object) -> list[str]:
        return [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items() if v]

    model = offer.model
    top = lines(
        model=model.slug,
        model_provider="proxy",
        model_context_window=model.context_window,
        model_auto_compact_token_limit=model.auto_compact_token_limit,
    )
    provider = lines(
        name="proxy",
        base_url=f"{offer.url}/v1",
        model_catalog_url=f"{offer.url}/v1/models",
        env_key=offer.keyed and _KEY,
    )
    # The proxy's summary extends the cached prompt, and covers even a history that is too long.
    provider.append('capabilities = { remote_compaction = "v2" }')
    return "\n".join([*top, "", "[model_providers.proxy]", *provider])


def _claude(offer: _Offer) -> str:
    model = offer.model
    values: dict[str, object] = {"ANTHROPIC_BASE_URL": offer.url, "ANTHROPIC_MODEL": model.slug}
    for family in "FABLE", "OPUS", "SONNET", "HAIKU":  # Sub-agents and small chores ask for these.
        values[f"ANTHROPIC_DEFAULT_{family}_MODEL"] = model.slug
    values["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = 1
    if context := model.context_window:
        values["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = context + _CLAUDES_MARGIN * (context < _ROOMY)
        values["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = model.reply
    lines = [f"export {key}={shlex.quote(str(value))}" for key, value in values.items()]
    # Without a token of its own, Claude Code would send the proxy the user's key for Anthropic.
    token = f'"${{{_KEY}:-none}}"' if offer.keyed else "none"
    return "\n".join(["unset ANTHROPIC_API_KEY", f"export ANTHROPIC_AUTH_TOKEN={token}", *lines])


def _opencode(offer: _Offer) -> str:
    def described(model: _Model) -> Json:
        facts: Json = {
            "reasoning": bool(model.supported_reasoning_levels),
            "modalities": {"input": model.input_modalities, "output": ["text"]},
        }
        limit = {"context": model.context_window, "output": model.reply}
        return facts | {"limit": limit} if model.context_window else facts

    key = {"apiKey": f"{{env:{_KEY}}}"} if offer.keyed else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{offer.url}/v1"} | key,
        "models": {model.slug: described(model) for model in offer.models},
    }
    name = f"proxy/{offer.model.slug}"
    text = json.dumps(
        {"model": name, "small_model": name, "provider": {"proxy": provider}}, indent=2
    )
    # opencode fills in these marks before it parses the file, also where a model's name has one.
    return re.sub(r'(?<!"apiKey": ")\{(?=env:|file:)', r"\\u007b", text)


_CLIENTS: dict[str, tuple[Callable[[_Offer], str], str]] = {
    "codex": (_codex, "Put this in ~/.codex/config.toml, with its first lines above any table."),
    "claude": (_claude, 'Run these lines in the shell, as with: eval "$(proxy connect claude)"'),
    "opencode": (_opencode, "Save this as opencode.json, in a project or in ~/.config/opencode."),
}
