"""Formats from a `response_template`, which transformers defines as a chat template's inverse.

If the template reads what a built-in format writes, that format is used, since it also knows the
exact whitespace and the family's quirks. Otherwise a definition is made from the template's
markers. What a definition cannot express is refused, never approximated.
"""

import re
from dataclasses import replace

from proxy.core.errors import ConfigError
from proxy.core.items import Call
from proxy.core.request import Json
from proxy.formats.definition import Envelope, Pair, ReasoningFormat, ToolFormat, Wrapper
from proxy.formats.families import REASONING_FORMATS, TOOL_FORMATS
from proxy.formats.formats import Formats
from proxy.formats.syntax import GemmaSyntax, JsonSyntax, ParameterSyntax, PythonSyntax, Syntax
from proxy.formats.syntax.base import load

NAME = "response_template"
_THOUGHT_FIELDS = ("thinking", "reasoning", "reasoning_content")
_PROBE = Call("a1B2c3D4e", "zname", '{"zkey": "zvalue"}')
_REGEX_PART = re.compile(
    r"\(\?P<(?P<slot>\w+)>(?:\\.|\[(?:\\.|[^]])*\]|[^()])*\)"
    r"|(?P<space>(?:\\[sn]|[ \n])[*+?])"
    r"|(?P<any>\.\*\?)"
    r"|\\(?P<escaped>[\Wn])(?![*+?])"
    r"|(?P<plain>[^\\.^$*+?()[\]|])(?![*+?]|\{\d)"
)


def from_response_template(template: Json) -> Formats:
    """Raises `ConfigError`, which says what cannot be read."""
    try:
        fields = template["fields"]
        if template.get("version", 1) != 1:
            raise ConfigError("only version 1 of response_template is read")
        if unknown := fields.keys() - {*_THOUGHT_FIELDS, "content", "tool_calls"}:
            raise ConfigError(f"a reply has no place for the field {min(unknown)!r}")
        content = fields.get("content", {})
        wrapper = Wrapper(*_markers(content)) if {"open", "open_pattern"} & {*content} else None
        thought = next((fields[name] for name in _THOUGHT_FIELDS if name in fields), None)
        tool = _tool(fields["tool_calls"], wrapper) if "tool_calls" in fields else None
        if wrapper and not (tool or thought):
            raise ConfigError("a wrapper around the content needs a thought or calls beside it")
        return Formats(tool, _reasoning(thought, wrapper) if thought else None)
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise ConfigError(f"the response_template is malformed: {error!r}") from None


def _reasoning(field: Json, wrapper: Wrapper | None) -> ReasoningFormat:
    opener, closer = _markers(field)
    if not (opener.strip() and closer.strip()) or "{any}" in opener + closer:
        raise ConfigError("a thought needs two literal markers")
    for known in REASONING_FORMATS:
        if (known.openers[0], known.closers[0]) == (opener.strip(), closer.strip()):
            answers = [x.open.strip() if x else None for x in (known.wrapper, wrapper)]
            if answers[0] == answers[1]:
                return known
    return ReasoningFormat(name=NAME, open=opener, close=closer, wrapper=wrapper)


def _tool(field: Json, wrapper: Wrapper | None) -> ToolFormat:
    for known in TOOL_FORMATS:
        if _reads(field, known) and (known.wrapper or not wrapper):
            return known
    openers = field["open"] if isinstance(field.get("open"), list) else []
    first, *others = [field | {"open": opener} for opener in openers] or [field]
    return replace(_new_tool(first, wrapper), variants=tuple(_new_tool(x, None) for x in others))


def _new_tool(field: Json, wrapper: Wrapper | None) -> ToolFormat:
    opener, closer = _markers(field)
    syntax = _syntax(field)
    if not opener.strip() or opener.lstrip().startswith("{name}"):
        raise ConfigError("tool_calls needs a marker that opens it")
    form = ToolFormat(name=NAME, syntax=syntax, wrapper=wrapper, separator="\n")
    if isinstance(syntax, PythonSyntax):
        return replace(form, section=(opener, closer), listed=True, head="{name}", separator=", ")
    if "{name}" in opener:
        if _keys(field) != ("name", "content"):
            raise ConfigError("the arguments of a call must be the content of tool_calls")
        # The template may pass over the tag that closes the one with the name in it.
        named = re.search(r"<([^\s<>=]+)[= ][^<]*\{name\}", opener)
        if named and isinstance(syntax, ParameterSyntax):
            tail = f"</{named[1]}>"
            block = (opener[: named.start()], closer.strip().removeprefix(tail))
            return replace(form, block=block, head=opener[named.start() :], tail=tail)
        return replace(form, head=opener, tail=closer)
    if not isinstance(syntax, JsonSyntax):
        raise ConfigError("the open_pattern of tool_calls needs a group called name")
    form = replace(form, envelope=Envelope(*_keys(field)))
    if field.get("transform_each") or not field.get("repeats"):
        return replace(form, section=(opener, closer), listed=True, separator=", ")
    return replace(form, block=(opener, closer))


def _syntax(field: Json) -> Syntax:
    kind, options = field.get("content", "text"), field.get("content_args", {})
    if kind == "python-call-list":
        return PythonSyntax()
    if kind == "xml-inline" and "value_parser_by" not in options:
        opener, closer = _literal(options["tag_pattern"]).split("{value}")
        return ParameterSyntax(opener, closer)
    if kind == "json":
        match options.get("string_delims"):
            case None | [] if not options.get("unquoted_keys"):
                return JsonSyntax()
            case [[opener, closer]] if opener == closer:
                return GemmaSyntax(opener)
    raise ConfigError(f"tool_calls with this kind of {kind!r} content cannot be read")


def _reads(field: Json, known: ToolFormat) -> bool:
    """Whether the field gives back a call that `known` wrote."""
    opener, closer = _regex(field, "open"), _regex(field, "close")
    whole = rf"\s*(?:{opener})(?P<_body>.*?)(?:{closer})\s*"
    if not (found := re.fullmatch(whole, known.write([_PROBE]), re.DOTALL)):
        return False
    body, named = found["_body"].strip(), found.groupdict().get("name") == _PROBE.name
    if field.get("content") == "xml-inline":
        tag = re.search(field["content_args"]["tag_pattern"], body, re.DOTALL)
        return named and tag is not None and (tag["key"], tag["value"]) == ("zkey", "zvalue")
    syntax, arguments = _syntax(field), load(_PROBE.arguments)
    if named:
        return body == syntax.write(arguments)
    if isinstance(syntax, PythonSyntax):
        return body == f"[{_PROBE.name}{syntax.write(arguments)}]"
    keys = known.envelope and (known.envelope.name, known.envelope.arguments)
    listed = bool(field.get("transform_each") or not field.get("repeats"))
    return syntax == known.syntax and keys == _keys(field) and body[:1] == "{["[listed]


def _keys(field: Json) -> Pair:
    """Where the transform takes a call's name and arguments from."""
    transform = field.get("transform") or {}
    function = transform.get("function", transform)
    if not isinstance(function, dict) or not function:
        return "name", "arguments"
    name, arguments = (
        function[key][1:-1].removeprefix("content.") for key in ("name", "arguments")
    )
    if "." in name + arguments:
        raise ConfigError("a call's name and arguments cannot be nested")
    return name, arguments


def _regex(field: Json, side: str) -> str:
    given = field.get(side, "")
    literals = [given] if isinstance(given, str) else given
    return str(field.get(side + "_pattern") or "|".join(map(re.escape, literals)))


def _markers(field: Json) -> Pair:
    markers = []
    for side in ("open", "close"):
        given = field.get(side, "")
        if isinstance(given, list):
            # Further closers are end-of-turn tokens, which never reach the scanner.
            if side == "open" and len(given) > 1:
                raise ConfigError("only tool_calls can have several openers")
            given = given[0]
        regex = field.get(side + "_pattern")
        markers.append(_literal(regex) if regex else given)
    return markers[0], markers[1]


def _literal(regex: str) -> str:
    """A regex as a markup template. It may have whitespace, `.*?` and named groups."""
    # `^|` says that the prompt may have opened the field, which is read from the prompt anyway.
    rest = re.sub(r"^\(\?:\^\|(.*)\)$", r"\1", regex)
    text = ""
    while rest:
        part = _REGEX_PART.match(rest)
        if not part or part["slot"] not in (None, "name", "key", "value", "id", "index"):
            raise ConfigError(f"the pattern {regex!r} is more than markers, names and whitespace")
        if part["slot"] or part["any"]:
            text += "{" + (part["slot"] or "any") + "}"
        else:
            text += part["plain"] or (part["escaped"] or "n").replace("n", "\n")
        rest = rest[part.end() :]
    return text
