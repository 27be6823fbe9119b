"""How much of the context an item takes, and how much of it there is.

A weight is close to the item's tokens, and depends on the item alone. So what was decided about the
start of a history is decided again when the history has grown, and the engine's cache holds.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from proxy.backends import Backend
from proxy.core.items import Call, Item, Result, Text, Thought, is_assistants
from proxy.core.request import Request
from proxy.prompt import PromptStage
from proxy.store.cache import Cache

_BYTES_PER_TOKEN = 4
_FRAME = 8
"""The tokens that a template writes around an item."""
_ATTACHMENT = 1000
_SAMPLE = 2**18
"""Of a longer text, only this many characters are tokenized."""
_UNKNOWN_CONTEXT = 2**24


@dataclass(frozen=True, slots=True)
class Room:
    """The sizes that follow from a model's context."""

    context: int

    @property
    def reply(self) -> int:
        """What a prompt should leave free."""
        return min(self.context // 8, 4096)

    @property
    def full(self) -> int:
        """A longer prompt is truncated."""
        return self.context - self.reply

    @property
    def crowded(self) -> int:
        """No trigger is higher, so that a summary still fits after one more step."""
        return self.context - min(self.context // 4, 16384)


@dataclass(frozen=True, slots=True)
class Weights:
    tokens: Mapping[str, int]
    """Of the texts that were tokenized. Any other is estimated."""
    tools: str
    thoughts: bool
    """Whether old thoughts are known to stay in the prompt."""

    def __call__(self, item: Item) -> int:
        if isinstance(item, Thought) and not self.thoughts:
            return 0
        media = item.media if isinstance(item, Text | Result) else ()
        return _FRAME + self.of(text_of(item)) + _ATTACHMENT * len(media)

    def of(self, text: str) -> int:
        return self.tokens.get(text) or len(text.encode(errors="replace")) // _BYTES_PER_TOKEN

    def total(self, items: Iterable[Item]) -> int:
        return self.of(self.tools) + sum(map(self, items))


class Scale:
    def __init__(self, backend: Backend) -> None:
        self.room = Room(backend.facts.context_length or _UNKNOWN_CONTEXT)
        self._keeps = backend.facts.settings.keep_thoughts
        self._prompts = backend.prompt if isinstance(backend.prompt, PromptStage) else None
        self._counts = Cache[int]("weights", 4 << 20)

    async def weigh(self, request: Request, *others: str) -> Weights:
        """The weights of a request's items, and of `others`, which edits may put among them."""
        tools = msgspec.json.encode(request.head).decode()
        tokens, whose = {}, (request.caller.id, request.serving.salt)
        if prompts := self._prompts:
            for text in filter(None, (tools, *others, *map(text_of, request.items))):
                if (count := self._counts.get(key := hash((whose, text)))) is None:
                    sample = text[:_SAMPLE]
                    count = len(await prompts.tokenize(sample, False)) * len(text) // len(sample)
                    self._counts.put(key, count, 0)
                    await asyncio.sleep(0)  # Short texts are tokenized on the event loop.
                tokens[text] = count
        keep = request.thinking.keep
        return Weights(tokens, tools, self._keeps if keep is None else keep)


def text_of(item: Item) -> str:
    return item.arguments if isinstance(item, Call) else item.text


def is_users(item: Item) -> bool:
    return isinstance(item, Text) and item.role == "user"


def steps(items: Sequence[Item]) -> Iterator[tuple[int, int]]:
    """The spans by which the history grew, each ending where the model was asked. No call is
    parted from its result."""
    start = 0
    for at in range(1, len(items)):
        if is_assistants(items[at]) and not is_assistants(items[at - 1]):
            yield start, at
            start = at
    yield start, len(items)
