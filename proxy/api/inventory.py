"""The client's own tools, as a conversation finds, adds and removes them.

Each change gives the text that tells the model of it, for the item where it stands, and leaves the
prompt's head alone. Only a new definition of a tool in the head changes the head.
"""

from dataclasses import dataclass, field, replace

from proxy.core.errors import InvalidRequest
from proxy.core.request import Search, SearchKind, Tool, ToolChoice
from proxy.search import text

_MAX_CHARS = 16 << 20
"""A short reference stands for a long definition, so the body's size is no bound on these."""
_CHANGE_CHARS = 100


@dataclass
class Inventory:
    tools: dict[str, Tool] = field(default_factory=dict)
    searches: dict[str, SearchKind] = field(default_factory=dict)
    """The search tools that the proxy is to run, by name."""
    groups: list[str] = field(default_factory=list)
    """A line on what each group of deferred tools is for."""
    removed: set[str] = field(default_factory=set)
    unseen: set[str] = field(default_factory=set)
    _has_head: bool = False
    _spent: int = 0

    @property
    def headless(self) -> bool:
        """A template says how to write a call only if it has a tool to list."""
        return not (self.searches or self._has_head)

    def declare(self, tool: Tool) -> None:
        """A deferred tool waits to be found. Any other is in the head."""
        self.tools[tool.name] = tool
        self._has_head |= not tool.deferred
        self.removed.discard(tool.name)
        (self.unseen.add if tool.deferred else self.unseen.discard)(tool.name)

    def search(self, name: str, kind: SearchKind) -> None:
        self.searches[name] = kind
        self.tools.pop(name, None)
        self.removed.discard(name)

    def add(self, tool: Tool) -> str:
        known = self.tools.get(tool.name)
        self.tools[tool.name] = replace(tool, deferred=known is None or known.deferred)
        return self.load(tool.name)

    def load(self, name: str) -> str:
        self.unseen.discard(name)
        self.removed.discard(name)
        line = text.definition(self.tools[name]) if name in self.tools else text.reference(name)
        self.spend(len(line))
        return line

    def called(self, name: str) -> None:
        """The search that found it may have been compacted away."""
        self.unseen.discard(name)

    def remove(self, name: str) -> str:
        """Empty if the model has nothing to be told."""
        news = name not in self.unseen and name not in self.removed
        self.removed.add(name)
        self.spend(len(name))
        return text.removal(name) if news else ""

    def spend(self, chars: int) -> None:
        self._spent += _CHANGE_CHARS + chars
        if self._spent > _MAX_CHARS:
            message = f"The conversation's changes of tools come to over {_MAX_CHARS} characters."
            raise InvalidRequest(message, param="items", code="limit_exceeded")

    def settle(self, choice: ToolChoice) -> tuple[tuple[Tool, ...], ToolChoice, Search | None]:
        """The request's tools, its choice among them, and the search that it asks for."""
        tools = {k: x for k, x in self.tools.items() if not (x.deferred and k in self.removed)}
        if barred := frozenset(self.removed):
            after = choice.after and replace(choice.after, barred=barred)
            choice = replace(choice, barred=barred, after=after)
        if self.searches:
            search = Search(self.searches, frozenset(self.unseen - barred), tuple(self.groups))
            return tuple(tools.values()), choice, search
        # The model cannot call a chosen tool without its definition.
        chosen = self.unseen.intersection(choice.names or ())
        offered = (
            replace(tool, deferred=False) if name in chosen or self.headless else tool
            for name, tool in tools.items()
            if name in chosen or name not in self.unseen
        )
        return tuple(offered), choice, None
