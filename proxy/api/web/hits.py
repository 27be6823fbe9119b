"""The pages that a search tool's result names.

MCP has no shape for them. Servers write JSON, or text with a paragraph or a list item for each.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from proxy.core.request import Json

_MAX_CHARS, _MAX_HITS, _MAX_FAULTS, _MAX_TITLE = 200_000, 100, 20, 300
_ADDRESS = r"https?://(?:[^\s<>\"'`()\[\]]|\([^\s<>\"()]{0,200}\))++"
_URL = re.compile(_ADDRESS, re.I)
_LABEL = r"^[ \t*-]{0,8}(?:\d{1,3}\. )?\**(?:%s)\**:\**[ \t]*"
_LABELLED_URL = re.compile(_LABEL % "url|link|source" + f"<?({_ADDRESS})", re.I | re.M)
_LABELLED_TITLE = re.compile(_LABEL % "title" + "(.+)", re.I | re.M)
_LINK = re.compile(r"\[(?:link to (.{1,300}): https?://|([^\[\]\n]{1,300})\]\(https?://)")
_LISTED = re.compile(r"\n(?=\d{1,3}[.)] |[-*] \[|\[link to |https?://)")
_ORNAMENT = re.compile(r"^(?:\d{1,3}[.)] |[#*\s-])+")
_OBJECT = re.compile(r'\{\s*"')
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class Hit:
    url: str
    title: str
    text: str
    """All that the result says of the page."""
    snippet: str


def hits(text: str) -> list[Hit]:
    text = re.sub(r"\r\n?", "\n", text[:_MAX_CHARS])
    return [*islice(_in_json(text), _MAX_HITS)] or [*islice(_in_prose(text), _MAX_HITS)]


def is_url(value: object) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("http://", "https://"))


def _in_json(text: str) -> Iterator[Hit]:
    """It may be several objects, have words around it, or have been cut."""
    at = faults = 0
    while faults < _MAX_FAULTS and (start := _OBJECT.search(text, at)):
        try:
            value, at = _decode(text, start.start())
            yield from _in_value(value)
        except (ValueError, RecursionError):
            at, faults = start.end(), faults + 1


def _in_value(value: object) -> Iterator[Hit]:
    waiting = [value]
    while waiting:
        match waiting.pop():
            case dict(fields) if hit := _hit(fields):
                yield hit
            case dict(fields):
                waiting += reversed(fields.values())
            case list(members):
                waiting += reversed(members)


def _hit(fields: Json) -> Hit | None:
    """An object with a list of pages is no page, though it may have the search's own address."""
    texts = {key.lower(): value for key, value in fields.items() if isinstance(value, str)}
    url = next(filter(is_url, map(texts.get, ("url", "link", "href", "uri"))), None)
    if url is None or isinstance(fields.get("results"), list):
        return None
    about = map(texts.get, ("snippet", "description", "content", "body", "summary", "text"))
    title = texts.get("title") or texts.get("name") or url
    snippet = next(filter(None, about), "")
    whole = json.dumps(fields, ensure_ascii=False)
    return Hit(*map(_sendable, (url, title[:_MAX_TITLE], whole, snippet)))


def _sendable(text: str) -> str:
    """JSON can spell half of a surrogate pair."""
    return text.encode(errors="replace").decode()


def _in_prose(text: str) -> Iterator[Hit]:
    """Where addresses have labels, the others are only links in a page's text."""
    labelled = _LABELLED_URL.search(text) is not None
    for record in _records(text, labelled):
        if found := (_LABELLED_URL if labelled else _URL).search(record):
            url = found[1 if labelled else 0].rstrip(".,;:!?*")
            yield Hit(url, _title(record)[:_MAX_TITLE] or url, record.strip(), record.strip())


def _records(text: str, labelled: bool) -> Iterator[str]:
    if labelled and (title := _LABELLED_TITLE.search(text)):
        url = _LABELLED_URL.search(text)
        first = _LABELLED_URL if url and url.start() < title.start() else _LABELLED_TITLE
        starts = [each.start() for each in first.finditer(text)]
        yield from (text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))
        return
    for paragraph in re.split(r"\n[ \t]*\n", text):
        several = len(_URL.findall(paragraph)) > 1
        yield from _LISTED.split(paragraph) if several else [paragraph]


def _title(record: str) -> str:
    if found := _LABELLED_TITLE.search(record):
        return found[1].strip()
    if found := _LINK.search(record):
        return found[1] or found[2]
    line = _URL.sub("", _LABELLED_URL.sub("", record)).strip().partition("\n")[0]
    return _ORNAMENT.sub("", line).strip(" \t*:()<>-")
