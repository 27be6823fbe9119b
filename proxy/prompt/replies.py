"""The replies that workers wrote, and the exact tokens of the prompts that led to them.

A reply is known by its caller, by all that came before it, and by what a client keeps of it: its
words and its calls, however their JSON is spaced. So an edit leaves every later reply unknown. Its
tokens are stored as what it added to an earlier reply's, so a conversation takes linear room.
"""

from array import array
from collections.abc import Hashable, Sequence
from contextlib import suppress
from hashlib import blake2s
from itertools import count, groupby
from operator import attrgetter
from sys import getsizeof
from typing import TypeAlias

import msgspec
from msgspec import Struct, field

from proxy.core.items import Call, Item, Thought, Turn, is_assistants
from proxy.core.request import Request
from proxy.prompt.encoder import Segment
from proxy.prompt.frame import Frame
from proxy.prompt.ids import TokenIds
from proxy.prompt.trial import Trial
from proxy.store.cache import Cache

Owner: TypeAlias = tuple[str, str | None, bytes] | str

# JavaScript writes 1.0 as 1. Infinity, which would be written as null, raises.
_decode = msgspec.json.Decoder(
    float_hook=lambda x: int(y) if (y := float(x)) == int(y) else y
).decode
_encode = msgspec.json.Encoder(order="sorted").encode
_SIZE = attrgetter("size")
_LONGEST_DECODED = 2**19
"""Longer arguments must come back as they were written: decoding would hold the GIL too long."""
_SLIGHT = 4096
"""Bytes, or some 300 tokens. Most exchanges so short are never continued, and without a thought or
a call, little is lost by rendering one afresh."""


class Link(Struct, gc=False):
    """One round: what its prompt added to that of its `parent`, and its output."""

    parent: int | None
    added: Sequence[Segment]
    """The token cache has the same objects, so prompts that begin alike share their memory."""
    frame: Frame
    output: Sequence[int] = ()
    serial: int = field(default_factory=count().__next__)


class _Known(Struct, gc=False):
    thought: str
    link: int
    after: int
    """`Recalled.thoughts` of its prompt."""


class _Exchange(Struct, array_like=True, gc=False):
    caller: Owner
    before: int
    thoughts: int
    """These two are the `key` and the `thoughts` of its prompt's `Recalled`."""
    link: Link
    text: str


# A slight exchange waits in one piece. Keeping its many objects would add 3% to a short request.
_pack = msgspec.msgpack.Encoder(enc_hook=lambda ids: ids.array.tolist()).encode
_unpack = msgspec.msgpack.Decoder(_Exchange, dec_hook=lambda _, ids: TokenIds.of(ids)).decode
_ANSWERED = _Known("", -1, 0)
_CLEARED = Thought("")
"""It stands where an edit took a thought out, which is then not put back."""


class Recalled(Struct):
    """What is known of one request's history."""

    items: list[Item]
    """With the thoughts that the client left out."""
    key: int
    """Of all that comes before the new reply."""
    begun: Sequence[Item] = ()
    """The start of the new reply, which a prefill gives."""
    thoughts: int = 0
    """A digest of the known replies' thoughts, which `key` leaves out."""
    restored: int = 0
    """The characters of the thoughts that the client left out."""
    link: int | None = None
    span: tuple[int, int] = (0, 0)
    """The latest known reply, and its place in `items`."""
    stranger: Sequence[Item] = ()
    """The last reply, if it is not known."""
    answered: bool = False
    """A reply to what comes before the stranger is known, though."""


class Replies:
    def __init__(self, max_bytes: int) -> None:
        self._cache = Cache[_Known | Link | Frame]("replies", max_bytes - max_bytes // 32)
        self._trial = Trial(max_bytes // 32)

    def recall(self, request: Request) -> Recalled:
        caller, get = owner(request), self._peek
        runs = [(own, [*run]) for own, run in groupby(request.items, is_assistants)]
        found = Recalled([], 0, runs.pop()[1] if runs and runs[-1][0] else ())
        # No client has had a say in this reply's own rounds, so a missing thought is an edit.
        rounds_from = len(runs) - 2 * request.round.index
        has_sent = False
        for at, (own, run) in enumerate(runs):
            known = None
            if own:
                # Most histories come from elsewhere, which shows without parsing their JSON.
                found.answered = get((caller, found.key)) is not None
                if found.answered:
                    turn = as_turn(run)
                    key, sent = hash((found.key, _kept(turn))), turn.thought.strip()
                    known = get((caller, key, hash(sent)))
            if (
                isinstance(known, _Known)
                and not (
                    known.thought and not turn.thought and (at >= rounds_from or _CLEARED in run)
                )
                # Two conversations may differ in nothing but an earlier thought.
                and not (has_sent and known.after != found.thoughts)
            ):
                start = len(found.items)
                if known.thought and not turn.thought:
                    found.items.append(Thought(known.thought))
                    found.restored += len(known.thought)
                has_sent = has_sent or bool(sent)
                found.thoughts = hash((known.after, known.thought))
                found.key, found.link, found.stranger = key, known.link, ()
                found.span = start, len(found.items) + len(run)
            else:
                found.key, found.stranger = hash((found.key, *run)), run if own else found.stranger
            found.items += run
        found.items += found.begun
        return found

    def chain(self, serial: int | None) -> list[Link]:
        """A round and those that it extended, oldest first. Empty if any has been forgotten."""
        links = []
        while serial is not None:
            if not isinstance(link := self._cache.get(serial), Link):
                return []
            links.append(link)
            serial = link.parent
        return links[::-1]

    def frame_of(self, caller: Owner, turn: Turn) -> Frame | None:
        """That of a reply like this one, whatever came before it. It only explains a miss."""
        frame = self._peek((caller, hash(_kept(turn)), None))
        return frame if isinstance(frame, Frame) else None

    def remember(
        self, caller: Owner, before: Recalled, link: Link, output: Sequence[int], reply: Turn
    ) -> None:
        if before.begun:
            lead = as_turn(before.begun)
            reply = Turn(
                lead.thought + reply.thought, lead.text + reply.text, lead.calls + reply.calls
            )
        link.output = output
        exchange = _Exchange(caller, before.key, before.thoughts, link, reply.text)
        if not (reply.thought or reply.calls or link.parent is not None or _size(link) > _SLIGHT):
            keys = _keys(caller, before.key, _kept(reply))
            # An earlier reply in the same words may have had a thought, and must be replaced.
            if self._cache.peek(keys[-1]) is None:
                with suppress(UnicodeEncodeError):  # Half a surrogate pair cannot be packed.
                    self._trial.add(keys, _pack(exchange))
                    return
        self._keep(exchange, reply)

    def _keep(self, exchange: _Exchange, reply: Turn) -> None:
        link, thought, put = exchange.link, reply.thought, self._cache.put
        link.output = array("I", link.output)
        known = _Known(thought, link.serial, exchange.thoughts)
        asked, said, exact = keys = _keys(exchange.caller, exchange.before, _kept(reply))
        put(link.serial, link, _size(link))
        put(asked, _ANSWERED, 0)
        put(said, link.frame, link.frame.size)
        put(exact, known, getsizeof(thought))
        if thought:
            put((*exact[:-1], hash(thought.strip())), known, getsizeof(thought))
        for key in keys:
            self._trial.drop(key)

    def _peek(self, key: Hashable) -> _Known | Link | Frame | None:
        """An exchange on trial that is asked for stays like any other."""
        if record := self._trial.get(key):
            exchange = _unpack(record)
            self._keep(exchange, Turn("", exchange.text))
        return self._cache.peek(key)


def _keys(caller: Owner, before: int, kept: Hashable) -> tuple[tuple[Hashable, ...], ...]:
    """For what came before a reply, for the reply alone, and for both without a thought."""
    return (caller, before), (caller, hash(kept), None), (caller, hash((before, kept)), hash(""))


def _size(link: Link) -> int:
    return 4 * len(link.output) + sum(map(_SIZE, link.added)) + link.frame.size


def owner(request: Request) -> Owner:
    """Whose replies a request may know. One key may serve many users, each with a salt, and an
    adapter must not be given another's thoughts as its own."""
    caller, serving = request.caller.id, request.serving
    return (
        (caller, serving.adapter, _digest(serving.salt))
        if serving.adapter or serving.salt
        else caller
    )


def as_turn(items: Sequence[Item]) -> Turn:
    turn = Turn()
    for item in items:
        if isinstance(item, Call):
            turn.calls += (item,)
        elif isinstance(item, Thought):
            turn.thought += item.text
        else:
            turn.text += item.text
    return turn


def _digest(salt: str | None) -> bytes:
    """The cache does not count the bytes inside a key, so those must be few."""
    return blake2s((salt or "").encode()).digest()


def _kept(turn: Turn) -> Hashable:
    return turn.text.strip(), *map(_kept_call, turn.calls)


def _kept_call(call: Call) -> Hashable:
    return call.id, call.name, _canonical(call.arguments)


def _canonical(arguments: str) -> str | bytes:
    if len(arguments) > _LONGEST_DECODED:
        return arguments
    try:
        return _encode(_decode(arguments.strip() or "{}"))
    except (ValueError, OverflowError, RecursionError):
        return arguments
