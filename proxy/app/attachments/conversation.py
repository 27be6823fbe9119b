"""A conversation's attachments, and the conversation with notes in the place of some."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from proxy.app.attachments.rules import Unfit, kind_of
from proxy.core.errors import InvalidRequest
from proxy.core.items import Item, Media, Result, Text, is_assistants
from proxy.core.request import Request

_MOST = 10_000
"""Each costs some microseconds, even if only a note stands for it."""


def check_count(attachments: int) -> None:
    if attachments > _MOST:
        raise InvalidRequest(f"A request may have {_MOST:,} attachments.", param="items")


@dataclass(slots=True, eq=False)
class Attachment:
    media: Media
    item: int
    role: str
    latest: bool
    """The assistant has not written since."""
    new: bool
    """It is in the message that the user has just sent."""
    why: str | None = None
    """Why it is left out, if it is."""

    @property
    def kind(self) -> str:
        return kind_of(self.media)

    def refusal(self, why: str) -> InvalidRequest:
        """Claude Code takes an attachment out and goes on if the message starts with its path."""
        media = self.media
        message = f"Could not process {self.kind}: {why.rstrip('.')}. Send the message without it."
        param = media.path if media.fault else "items"
        message = f"{media.path}: {message}" if media.path else message
        return InvalidRequest(message, param=param, code=Unfit.code)


class Attached:
    def __init__(self, request: Request) -> None:
        self._request, items = request, request.items
        check_count(sum(len(getattr(item, "media", ())) for item in items))
        latest = _latest(items)
        asking = [at for at in latest if _role(items[at]) == "user"][-1:]
        # Where a tool's result can hold no image, clients send that in a message after it.
        if any(isinstance(items[at], Result) for at in latest):
            asking = []
        self.all = [
            Attachment(media, at, _role(item), at in latest, at in asking)
            for at, item in enumerate(items)
            if isinstance(item, Text | Result)
            for media in item.media
        ]

    def prefixes(self) -> list[int]:
        """A digest of the conversation up to each input. Clients rewrite the assistant's turns."""
        digest, items = hash(self._request.caller.id), self._request.items
        return [digest := hash((digest, item)) for item in items if not is_assistants(item)]

    def request(self) -> Request:
        items = list(self._request.items)
        for at, attachments in groupby(self.all, lambda each: each.item):
            item = items[at]
            assert isinstance(item, Text | Result)
            items[at] = _noted(item, list(attachments))
        return replace(self._request, items=tuple(items))

    def warnings(self) -> list[str]:
        left_out = Counter((each.kind, each.why) for each in self.all if each.why)
        return [
            f"a note stands for {count} {kind}{'s' * (count > 1)} in the history: {why}"
            for (kind, why), count in left_out.items()
        ]


def _role(item: Item) -> str:
    return item.role if isinstance(item, Text) else "tool"


def _latest(items: Sequence[Item]) -> range:
    """The places of the last inputs, which a prefill may follow."""
    end = len(items)
    while end and is_assistants(items[end - 1]):
        end -= 1
    start = end
    while start and not is_assistants(items[start - 1]):
        start -= 1
    return range(start, end)


def _noted(item: Text | Result, attachments: list[Attachment]) -> Text | Result:
    """Each note has a line of its own."""
    pieces, kept, start, length = [], [], 0, 0
    for each in attachments:
        pieces.append(item.text[start : each.media.at])
        start, length = each.media.at, length + len(pieces[-1])
        if each.why is None:
            kept.append(replace(each.media, at=length))
            continue
        before, after = "\n" * bool(length), "\n" * (item.text[start : start + 1] not in "\n")
        pieces.append(f"{before}[The {each.kind} here is left out: {each.why}.]{after}")
        length += len(pieces[-1])
    return replace(item, text="".join(pieces) + item.text[start:], media=tuple(kept))
