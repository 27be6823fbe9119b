"""Chat templates, compiled in the environment that transformers gives them."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

from proxy.core.aside import HEAVY
from proxy.core.errors import ConfigError
from proxy.core.request import Json

_DICT_NAMES = frozenset(dir(dict))
_USUAL_JSON = json.JSONEncoder(ensure_ascii=False)


class Refusal(Exception):
    """The template called `raise_exception`."""


class Lasting(dict[str, Any]):
    """An object that many prompts hold unchanged, such as a tool. It remembers its JSON."""

    written: tuple[object, str] = None, ""

    def __deepcopy__(self, memo: dict[int, Any]) -> Json:
        return deepcopy(dict(self), memo)


class _Generation(Extension):
    """`{% generation %}` marks what to train on, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise Refusal(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    options = ensure_ascii, indent, separators, sort_keys
    if type(value) is Lasting and (written := value.written)[0] == options:
        return written[1]
    encoder = _USUAL_JSON
    if any(options) or indent is not None:
        encoder = json.JSONEncoder(
            ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
    # `encode` is one call in C, during which the event loop cannot run.
    text = "".join(encoder.iterencode(value)) if HEAVY.get() else encoder.encode(value)
    if type(value) is Lasting and not indent:
        value.written = options, text
    return text


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds `message.role` only after an exception, which takes much of a rendering."""
        if isinstance(obj, dict) and attribute not in _DICT_NAMES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _environment(kind: type[SandboxedEnvironment]) -> SandboxedEnvironment:
    made = kind(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    made.filters["tojson"] = _tojson
    made.globals["raise_exception"] = _raise_exception
    made.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return made


_ENVIRONMENT = _environment(_Sandbox)
_MUTABLE = _environment(SandboxedEnvironment)
_MUTATES = re.compile(r"\.(append|extend|insert|pop|update|setdefault)\(").search
"""Templates written for llama.cpp may change a list. Such a one is given copies of everything."""


class Jinja:
    def __init__(self, source: str, tokens: Mapping[str, str], lead: str = "") -> None:
        """`tokens` are `bos_token` and its kin. Every prompt is made to start with `lead`."""
        self._lead = lead
        self.source = source
        self.tokens = tokens
        self._mutates = bool(_MUTATES(source))
        try:
            self._template = (_MUTABLE if self._mutates else _ENVIRONMENT).from_string(source)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from None
        self._globals = {**self._template.globals, **tokens}
        self._template.globals = {}  # Jinja would walk and copy them for each rendering.
        self.reserved = {"messages", "tools", "add_generation_prompt", "chat_template"}
        """The variables that a request may not set."""
        self.reserved.update(tokens, _ENVIRONMENT.globals)

    def render(self, messages: list[Json], variables: Json, *, prompt: bool = True) -> str:
        """Raises `Refusal`, or whatever else the template's own code runs into."""
        if self._mutates:
            messages, variables = deepcopy((messages, variables))
        given = {"messages": messages, "add_generation_prompt": prompt}
        context = self._template.new_context(self._globals | variables | given, shared=True)
        text = "".join(self._template.root_render_func(context))
        return text if text.startswith(self._lead) else self._lead + text
