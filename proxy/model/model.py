"""What the proxy knows of a model from its files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from proxy.config.models import ModelSettings
from proxy.config.text import read_text
from proxy.core.collector import COLLECTOR
from proxy.core.errors import ConfigError, InvalidRequest
from proxy.core.items import Call
from proxy.core.request import Json, Tool
from proxy.formats import Formats, Registry
from proxy.formats.detect import Evidence, detect
from proxy.formats.templates import bundled_template
from proxy.model.escape import Escaper, control_tokens
from proxy.model.files import ModelFiles
from proxy.model.gguf.rebuild import rebuild
from proxy.model.sample import Sample
from proxy.model.template.images import Placeholder
from proxy.model.template.jinja import Jinja
from proxy.model.template.probe import ANSWER, ASK, CALL, THOUGHT, USER, VALUE, Probe, calling, say
from proxy.model.template.quirks import THOUGHT_KEYS
from proxy.model.template.template import Template
from proxy.model.template.thinking import Switches
from proxy.model.tokenizer import Tokenizer
from proxy.model.vocabulary import load_vocabulary
from proxy.schema.validation import first_fit

log = structlog.get_logger(__name__)

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
_NO_TEMPLATE = (
    "the model has no Jinja chat template, so it serves only /v1/completions; set `chat_template` "
    'to a .jinja file, or let the workers render with protocol = "chat"'
)


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    """A model may have a template of its own for tools, and any template has other quirks then."""

    plain: Template
    with_tools: Template
    eos: str | None
    missing: bool = False
    """The model has none, and so serves only completions."""

    def choose(self, tools: Sequence[Tool]) -> Template:
        if self.missing:
            raise InvalidRequest(_NO_TEMPLATE, param="model", code="no_chat_template")
        for tool in tools:
            if not tool.deferred:
                return self.with_tools
        return self.plain


@dataclass(frozen=True, slots=True)
class Model:
    tokenizer: Tokenizer
    template: ChatTemplate
    formats: Formats
    tool_reason: str
    """Why the tool format is this one, or none."""
    reasoning_reason: str
    eos_ids: tuple[int, ...]
    sampling: Mapping[str, float]
    """The defaults of generation_config.json, by the names in `Sampling`."""
    context_length: int | None
    controls: Mapping[str, int]
    """The tokens that only the template and the model may write."""
    escaper: Escaper
    source: str
    digest: bytes
    """Of its vocabulary's files."""


def load_model(
    settings: ModelSettings, source: str, registry: Registry, sample: Sample | None = None
) -> Model:
    """Read the model at `source`: a hub id, a folder or a GGUF file. This blocks for seconds."""
    files = ModelFiles(source)
    tokenizer = _load_tokenizer(files, sample)
    COLLECTOR.release_memory()  # Loading a vocabulary frees over 50 MB, which glibc would keep.
    tokens = _named_tokens(files, tokenizer)
    plain, with_tools = _compile(settings, files, tokenizer, tokens, bool(files.gguf or sample))
    configured = settings.chat_template_kwargs
    if reserved := plain.reserved.intersection(configured).difference(tokens):
        raise ConfigError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
    probes = Probe(plain, configured, False), Probe(with_tools, configured, True)
    if not plain.source:
        log.warning(_NO_TEMPLATE, model=settings.name)
    elif not probes[0].render([USER]):
        log.warning("chat template fails on a single user message", model=settings.name)

    evidence = _gather(probes[1], files, settings, tokenizer)
    tool, reasoning = detect(evidence, registry, settings.tool_format, settings.reasoning_format)
    formats = Formats(tool.format, reasoning.format, first_fit)
    formats.warm()
    for kind, choice in (("tool", tool), ("reasoning", reasoning)):
        (log.warning if choice.doubtful else log.info)(
            f"{kind} format chosen",
            model=settings.name,
            format=choice.format.name if choice.format else "passthrough",
            reason=choice.reason,
        )

    literals = {plain.source, with_tools.source, *formats.markers, *tokens.values()}
    controls = control_tokens(tokenizer, literals)
    escaper = Escaper(controls)
    given = settings.images.placeholder
    image = None if given is None else Placeholder.configured(given, escaper)
    first, second = (Template(probe, formats, escaper, configured, image) for probe in probes)
    config = files.config | (files.config.get("text_config") or {})
    eos = tokens.get("eos_token")
    ends, listed = [eos], _ids(files.generation.get("eos_token_id"))
    if not listed:
        # Without that list, the only token named may be the base model's end of text.
        ending = probes[0].reply(say("assistant", ANSWER)).partition(ANSWER)[2]
        ends += {ending.removesuffix(eos or "").strip()} - formats.markers
        listed = _ids(config.get("eos_token_id"))
    named = [controls[end] for end in ends if end in controls]
    # transformers writes 10**30 for a length that it does not know.
    lengths = _numbers(config, _LENGTH_KEYS) | _numbers(files.tokenizer, ["model_max_length"])
    return Model(
        tokenizer,
        ChatTemplate(first, second, eos, missing=not plain.source),
        formats,
        tool.reason,
        reasoning.reason,
        eos_ids=tuple(dict.fromkeys(named + listed)),
        sampling=_numbers(files.generation, _SAMPLING),
        context_length=next((int(n) for n in lengths.values() if 0 < n < 10**9), None),
        controls=controls,
        escaper=escaper,
        source=source,
        digest=files.digest,
    )


def spell(files: ModelFiles, ids: Sequence[int]) -> str:
    """What `ids` say in another model's vocabulary, which is loaded only for this."""
    return _load_tokenizer(files).decode(ids)


def _load_tokenizer(files: ModelFiles, sample: Sample | None = None) -> Tokenizer:
    return rebuild(files.gguf, files, sample) if files.gguf else Tokenizer(load_vocabulary(files))


def _compile(
    settings: ModelSettings,
    files: ModelFiles,
    tokenizer: Tokenizer,
    tokens: Mapping[str, str],
    led: bool,
) -> tuple[Jinja, Jinja]:
    path = settings.chat_template
    sources = {"default": read_text(path)} if path else files.templates
    default = sources.get("default") or sources.get("tool_use") or ""
    if path and not default:
        raise ConfigError(f"the chat template {path} is empty")
    if not path and (own := bundled_template(files.config, default, tokenizer.added_ids.values())):
        default, sources = own, {}
    # llama.cpp adds the first token itself, so a template that is meant for it may lack that.
    lead = tokenizer.decode(tokenizer.encode("", framed=True)) if led else ""
    plain = Jinja(default, tokens, lead)
    return plain, Jinja(sources["tool_use"], tokens, lead) if "tool_use" in sources else plain


def _named_tokens(files: ModelFiles, tokenizer: Tokenizer) -> dict[str, str]:
    # A release with only tekken.json does not name them.
    tekken = {"bos_token": "<s>", "eos_token": "</s>"} if not files.tokenizer else {}
    known = set(tokenizer.special_ids.values())
    return {name: text for name, text in tekken.items() if text in known} | files.named_tokens


def _gather(
    probe: Probe, files: ModelFiles, settings: ModelSettings, tokenizer: Tokenizer
) -> Evidence:
    def called(*calls: Call) -> list[str]:
        shapes = (
            calling(*calls, text=text, parsed=parsed)
            for parsed in (True, False)
            for text in (None, "")
        )
        outputs = [output for shape in shapes if VALUE in (output := probe.output(shape))]
        return list(dict.fromkeys(outputs))

    on = Switches(probe).on
    thought = dict.fromkeys(THOUGHT_KEYS, THOUGHT)
    replies = (say("assistant", ANSWER, **thought), calling(CALL) | thought)
    # A folder in the hub's cache is named for its commit, and a parent for its model.
    cached = re.search(r"models--[^/]+", files.source)
    folder = cached[0] if cached else Path(files.source).name
    prompt = probe.render([USER], True, **on)
    ends = [tokenizer.added_ids.get(id) for id in _ids(files.generation.get("eos_token_id"))]
    return Evidence(
        called=called,
        thoughts=[probe.reply(reply, **on) for reply in replies],
        prompt=prompt,
        source=probe.jinja.source,
        lists_tools=probe.lists_tools,
        names=(folder, settings.name, settings.served_name or ""),
        response_template=files.tokenizer.get("response_template"),
        answer=probe.reply(say("assistant", ANSWER), **on),
        headers=(probe.render([USER]).partition(ASK)[2], prompt.partition(ASK)[2]),
        ends=[end for end in (*ends, probe.jinja.tokens.get("eos_token")) if end],
    )


def _ids(value: object) -> list[int]:
    return [id for id in (value if isinstance(value, list) else [value]) if isinstance(id, int)]


def _numbers(table: Json, keys: Sequence[str]) -> dict[str, float]:
    return {key: table[key] for key in keys if type(table.get(key)) in (int, float)}
