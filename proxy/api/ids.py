"""`return_token_ids`: the ids join the pieces that a choice has anyway."""

from proxy.api.chunks import PROMPT_IDS, Writer
from proxy.core.events import Event, Ids
from proxy.core.request import Json, Request


def with_ids(request: Request, writer: Writer) -> Writer:
    return _IdsWriter(writer) if request.token_ids else writer


class _IdsWriter:
    def __init__(self, inner: Writer) -> None:
        self._inner = inner
        self._first: Json = {}
        self._last: Json = {}
        """What waits for the first and the last of the next pieces."""

    def pieces(self, event: Event) -> list[Json]:
        if type(event) is Ids:
            self._keep(event)
        elif pieces := self._inner.pieces(event):
            pieces[0] |= self._first
            pieces[-1] |= self._last
            self._first, self._last = {}, {}
            return pieces
        return []

    def whole(self, choice: Json) -> Json:
        if PROMPT_IDS in choice:  # The output may be empty.
            choice.setdefault("token_ids", [])
        return self._inner.whole(choice)

    def _keep(self, ids: Ids) -> None:
        if ids.later:
            round = {PROMPT_IDS: ids.prompt, "token_ids": ids.output}
            self._last.setdefault("later_rounds", []).append(round)
            return
        if ids.prompt is not None:
            self._first[PROMPT_IDS] = ids.prompt
        if ids.output is None:
            self._last["token_ids"] = None
        elif ids.output:
            self._last.setdefault("token_ids", []).extend(ids.output)
