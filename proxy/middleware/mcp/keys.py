"""The keys by which a stored reply is found again from the client's copy of it.

A reply with a call to the client is known by that call's id. A plain answer has no id, so it is
known by its words and by the whole conversation before it. Records outlive releases, so what goes
into a key never changes.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from proxy import Call, Item, Result, Text
from proxy.mcp import Toolset
from proxy.middleware.mcp.transcript import Entry, is_assistants

# Other conversations have these too: ids that are counted, like `functions.search:0`, and short
# ones, which a model may have written itself.
_COMMON_ID = re.compile(r".{0,19}|.*[:_-]\d{1,6}", re.DOTALL)


class Keys:
    """Reads a conversation from its start, and gives the keys of a reply at the point reached."""

    def __init__(self, toolset: Toolset) -> None:
        # The users of one application share an API key, but not the headers that servers get.
        servers = (offer.server for offer in toolset.offered.values())
        users = {(server.label, server.headers) for server in servers if server.headers}
        self._whole = hashlib.sha256(msgspec.json.encode(sorted(users)))
        self._inputs = hashlib.sha256()
        self._undigested: list[str] = []

    def read(self, items: Iterable[Item]) -> None:
        """Thoughts do not count, since clients drop old ones."""
        for item in items:
            if isinstance(item, Text):
                media = [(each.at, each.part) for each in item.media]
                self._add(item.role, item.name, item.text, media)
                if item.role == "user":
                    self._undigested.append(item.text)
            elif isinstance(item, Result):
                self._add(item.call_id, item.text, [(each.at, each.part) for each in item.media])
                self._undigested.append(item.text)
            elif isinstance(item, Call):
                self._add(item.id, item.name, item.arguments)

    def of_answer(self, reply: Iterable[Entry]) -> str:
        """White space does not count, since each API and client parts the rounds in its own way."""
        key = self._whole.copy()
        key.update("".join("".join(texts(reply)).split()).encode(errors="replace"))
        return f"answer:{key.hexdigest()}"

    def of_call(self, call: Call) -> str:
        """Only the user's texts and the results count beside a common id, and nothing otherwise."""
        key = hashlib.sha256()
        if _COMMON_ID.fullmatch(call.id):
            for text in self._undigested:
                self._inputs.update(text.encode(errors="replace") + b"\0")
            self._undigested.clear()
            key = self._inputs.copy()
        key.update(call.id.encode(errors="replace"))
        return key.hexdigest()

    def of_replies(self, runs: Sequence[Sequence[Item]]) -> Iterator[tuple[int, str]]:
        """The place and the key of each run that is the assistant's."""
        for index, run in enumerate(runs):
            if call := next((item for item in run if isinstance(item, Call)), None):
                yield index, self.of_call(call)
            elif is_assistants(run[0]):
                yield index, self.of_answer(run)
            self.read(run)

    def _add(self, *fields: object) -> None:
        self._whole.update(msgspec.json.encode(fields))


def texts(entries: Iterable[Entry]) -> list[str]:
    return [entry.text for entry in entries if isinstance(entry, Text)]
