"""Chat templates for the models that ship a program in place of one."""

from collections.abc import Collection
from importlib.resources import files

from proxy.core.request import Json

_DSML = "｜DSML｜"


def bundled_template(config: Json, shipped: str, tokens: Collection[str]) -> str | None:
    """By config.json, the template that the model's files have, if any, and its added tokens."""
    names = f"{config.get('model_type')} {config.get('architectures')}".lower().replace("_", "")
    # V4.1 may have the architecture of V4. Copies of either may keep an older model's template.
    if "deepseekv4" in names and _DSML not in shipped:
        return _deepseek("4.1" if "deepseekv41" in names else "4")
    # Other makers' base models have the architecture of V3.
    if not shipped and ("deepseekv32" in names or ("deepseekv3" in names and _DSML in tokens)):
        return _deepseek("3.2")
    return None


def _deepseek(release: str) -> str:
    source = files(__name__).joinpath("deepseek.jinja").read_text(encoding="utf-8")
    return f"{{% set release = '{release}' %}}{source}"
