"""Following the flags that an engine reports of itself. The configuration comes before them.

What cannot be followed does not stop the model. It is a `Gap`, for the log and `proxy check`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError
from proxy.model import Model
from proxy.workers.adapter import Launch, WorkerInfo

_BACKENDS = get_args(ModelSettings.model_fields["grammar_backend"].annotation)
_SET_TEMPLATE = "Set chat_template to the Jinja file that prompts should follow."


@dataclass(frozen=True, slots=True)
class Gap:
    what: str
    advice: str


def assumed(settings: ModelSettings, launch: Launch) -> list[str]:
    """The keys that stay at their defaults only because the engine tells nothing of its flags."""
    keys = "chat_template", "chat_template_kwargs", "grammar_backend"
    return [key for key in keys if launch == Launch() and key not in settings.model_fields_set]


def changes_prompts(settings: ModelSettings, launch: Launch) -> bool:
    named = (launch.template or launch.template_name) and not settings.chat_template
    return bool(named or launch.template_args.keys() - settings.chat_template_kwargs.keys())


def load_following(
    settings: ModelSettings, launch: Launch, load: Callable[[ModelSettings], Model]
) -> tuple[Model, Gap | None]:
    """The model with the engine's template and its arguments. This blocks."""
    if not changes_prompts(settings, launch):
        return load(settings), None
    gap, arguments = None, launch.template_args | settings.chat_template_kwargs
    values: dict[str, Any] = {"chat_template_kwargs": arguments}
    with TemporaryDirectory(prefix="proxy-template-") as folder:
        if launch.template and not settings.chat_template:
            values["chat_template"] = path = Path(folder, "chat_template.jinja")
            path.write_text(launch.template, "utf-8")
        elif (name := launch.template_name) and not settings.chat_template:
            # A worker must not be able to have just any file here sent to it as a prompt.
            if name.endswith(".jinja") and Path(name).is_file():
                values["chat_template"] = Path(name)
            else:
                what = f"the worker's chat template, {name}, is not a .jinja file on this machine"
                gap = Gap(f"{what}, so the model's own is used", _SET_TEMPLATE)
        try:
            return load(settings.model_copy(update=values)), gap
        except ConfigError as error:
            what = f"the worker's chat template and its arguments are not used: {error}"
    return load(settings), Gap(what, _SET_TEMPLATE)


def with_backend(settings: ModelSettings, info: WorkerInfo) -> tuple[ModelSettings, WorkerInfo]:
    """A backend that the proxy does not know gets no structural tag, and `none` no grammar."""
    backend = info.launch.grammar_backend
    if backend is None or "grammar_backend" in settings.model_fields_set:
        return settings, info
    if backend in _BACKENDS:
        return settings.model_copy(update={"grammar_backend": backend}), info
    kinds = frozenset() if backend == "none" else info.grammars - {"structural_tag"}
    return settings, replace(info, grammars=kinds)


def backend_gap(settings: ModelSettings, launch: Launch) -> Gap | None:
    """Why grammars that are written for `settings` may fail on a worker, if they may."""
    theirs, ours = launch.grammar_backend, settings.grammar_backend
    if theirs in (None, ours):
        return None
    if theirs == "none":
        what = "the worker has no grammar backend, so schemas and forced calls are refused"
    elif theirs in _BACKENDS:
        what = f"the worker's grammar backend is {theirs}, but grammars are written for {ours}"
    else:
        what = f"the worker's grammar backend, {theirs}, is not one that the proxy knows"
    return Gap(what, "Start every worker with xgrammar, and leave grammar_backend out.")
