"""The images in MCP results, for a model that sees.

A result stays text, in which the label of each image names a record in the store. So whatever keeps
a result keeps its images, a client's history too. They are read back on the way to the model.
"""

import re
import secrets
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from proxy import Context, Media, Next, Request, Result, Stream, Unavailable
from proxy.mcp import Outcome

_MOST = 32
"""The images of one result. Up to twice as many are read for one prompt."""
_UNSEEN, _NAMED = " bytes, not shown]", " bytes, id "
_NAME = re.compile(rf"(\d{{1,9}}){_NAMED}[0-9a-f]{{24}}\]")
"""The end of a label. All of it is the record's key, so the size in it cannot be false."""


class Pictures:
    def __init__(self, context: Context, request: Request) -> None:
        self._store, self._caller = context.store, request.caller.id
        self._max_chars = context.config.middleware.mcp.max_result_chars
        self._room = context.config.limits.body_mb * 2**20 * 3 / 4
        """As much as a client could send itself, in base64."""
        self._urls: dict[str, str] = {}

    async def keep(self, outcome: Outcome) -> Outcome:
        """A plugin withholds an image by changing its label, and so all that are labelled alike."""
        head = outcome.text[: self._max_chars]
        alike = Counter(each.label for each in outcome.pictures)
        fitting = [each for each in outcome.pictures[:_MOST] if each.size <= self._room]
        with suppress(Unavailable):  # The tool has run, so the rest of its result must not be lost.
            for each in [x for x in fitting if head.count(x.label) >= alike[x.label]]:
                name = f"{_NAMED}{secrets.token_hex(12)}]"
                url = f"data:{each.media_type};base64,{each.base64}".encode()
                await self._store.put(self._caller, "image", f"{each.size}{name}", url)
                head = head.replace(each.label, each.label.removesuffix(_UNSEEN) + name, 1)
        return Outcome(head + outcome.text[self._max_chars :], outcome.error)

    def before(self, call_next: Next) -> Next:
        async def show(request: Request) -> Stream:
            results = {
                at: item
                for at, item in enumerate(request.items)
                if type(item) is Result and _NAMED in item.text and not item.media
            }
            if not results:
                return await call_next(request)
            warnings, items = await self._read(self._latest(results.values())), [*request.items]
            unused = dict(self._urls)
            for at, result in results.items():
                items[at] = _shown(result, unused)
            stream = await call_next(replace(request, items=tuple(items)))
            stream.warnings += warnings
            return stream

        return show

    def _latest(self, results: Iterable[Result]) -> list[str]:
        """Old images go half at a time, since each change to a prompt costs the workers' cache."""
        kept: deque[re.Match[str]] = deque()
        size = 0
        for found in (found for result in results for found in _NAME.finditer(result.text)):
            kept.append(found)
            size += int(found[1])
            if size > self._room or len(kept) > 2 * _MOST:
                while len(kept) > _MOST or size > self._room / min(len(kept) or 1, 2):
                    size -= int(kept.popleft()[1])
        return [found[0] for found in kept]

    async def _read(self, names: list[str]) -> list[str]:
        """Hold these images and no others. Returns warnings."""
        self._urls = {name: self._urls[name] for name in names if name in self._urls}
        missing = [name for name in names if name not in self._urls]
        with suppress(Unavailable):
            found = await self._store.get_many(self._caller, "image", missing)
            self._urls |= {name: x.decode() for name, x in zip(missing, found, strict=True) if x}
        if self._urls.keys() >= set(names):
            return []
        return ["images of earlier MCP results are not shown, since the store does not give them"]


def _shown(result: Result, unused: dict[str, str]) -> Result:
    """An image follows its label, the first time that this comes."""
    media, removed = [], 0

    def label(found: re.Match[str]) -> str:
        nonlocal removed
        url = unused.pop(found[0], None)
        end = found[1] + (" bytes]" if url else _UNSEEN)
        removed += len(found[0]) - len(end)
        if url:
            part: dict[str, object] = {"type": "image_url", "image_url": {"url": url}}
            media.append(Media(found.end() - removed, part))
        return end

    return replace(result, text=_NAME.sub(label, result.text), media=tuple(media))
