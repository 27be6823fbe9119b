"""The stage that settles which of a conversation's attachments the model gets.

A client sends its history again on every turn, so an attachment in it never fails a request: a note
takes its place, with a warning. Only one in the user's new message is refused. A note reads the
same on every turn, so that the prompt goes on growing.
"""

import re
from collections.abc import Awaitable

from proxy.app.attachments.conversation import Attached, Attachment
from proxy.app.attachments.rules import Rules, Unfit
from proxy.backends import Backend
from proxy.core.aside import HEAVY, aside
from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.items import has_media
from proxy.core.request import Request
from proxy.core.stream import Next, Stream
from proxy.store.cache import Cache

_MANY = 1000
_REFUSED = "the model's server refused it"
_NO_ROOM = "the context has no room for it"
_CROWDED = "the prompt has too many images"
_ABOUT_ONE = re.compile(
    r"image|audio|video|\bfile|pdf|multi.?modal|vision|media\b|base64|content.{0,30}type",
    re.IGNORECASE,
)


class Attachments:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._refused = Cache[dict[int, str]]("attachments", 4 << 20)
        """By conversation, which attachments a worker did not take and why, so that its later turns
        need not ask again."""

    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]:
        if has_media(request.items):
            return self._send(request, call_next)
        return call_next(request)

    def fitted(self, request: Request) -> Attached:
        """Without what is known not to be taken."""
        attached = Attached(request)
        rules = Rules(self._backend.sight(), self._backend.facts.settings.images)
        refused = next(filter(None, map(self._refused.peek, reversed(attached.prefixes()))), {})
        for at, each in enumerate(attached.all):
            try:
                each.media = rules.admit(each.media, each.role)
            except Unfit as unfit:
                if each.new:
                    raise each.refusal(str(unfit)) from None
                each.why = str(unfit)
            else:
                each.why = None if each.new else refused.get(at)
        if rules.most is not None:
            _thin([x for x in attached.all if x.kind == "image" and not x.why], rules.most)
        return attached

    async def _send(self, request: Request, call_next: Next) -> Stream:
        """Workers word their refusals freely, so only trying shows what they object to."""
        if sum(len(getattr(item, "media", ())) for item in request.items) > _MANY:
            HEAVY.set(True)
        attached = await aside(self.fitted, request)
        refusal: InvalidRequest | None = None
        for suspects in _suspects([x for x in attached.all if not (x.why or x.new)]):
            for each in suspects:
                each.why = _NO_ROOM if isinstance(refusal, ContextOverflow) else _REFUSED
            try:
                stream = await call_next(await aside(attached.request))
            except InvalidRequest as error:
                if error.param not in (None, "items"):
                    raise
                refusal = error
                for each in suspects:
                    each.why = None
                continue
            if suspects:
                self._remember(attached)
            stream.warnings += attached.warnings()
            return stream
        assert refusal
        new = next((each for each in attached.all if each.new), None)
        about_it = refusal.code == Unfit.code or _ABOUT_ONE.search(refusal.message)
        if new and about_it and not isinstance(refusal, ContextOverflow):
            raise new.refusal(refusal.message)
        raise refusal

    def _remember(self, attached: Attached) -> None:
        refused = {at: x.why for at, x in enumerate(attached.all) if x.why in (_REFUSED, _NO_ROOM)}
        self._refused.put(attached.prefixes()[-1], refused, 100 * len(refused))


def _thin(images: list[Attachment], most: int) -> None:
    """Old images go in batches, since each change to the history costs the workers' cache."""
    if (surplus := len(images) - most) <= 0:
        return
    if len(new := [each for each in images if each.new]) > most:
        raise new[-1].refusal(f"the message has {len(new)} images, and the limit is {most}")
    batch = max(most // 2, 1)
    rounded = min(surplus + -surplus % batch, sum(not each.latest for each in images))
    for each in [each for each in images if not each.new][: max(surplus, rounded)]:
        each.why = _CROWDED


def _suspects(history: list[Attachment]) -> list[list[Attachment]]:
    """What to leave out in each try: first nothing, and last all."""
    others = [each for each in history if each.kind != "image"]
    earlier = [each for each in history if each.kind != "image" or not each.latest]
    latest = [each for each in history if each.kind != "image" or each.latest]
    tries = [[], others, earlier, latest, history]
    return [each for at, each in enumerate(tries) if each not in tries[:at]]
