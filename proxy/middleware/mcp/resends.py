"""How one attempt at a request is told from another request.

A client says that it may be repeating itself with an `Idempotency-Key`, by answering an approval,
or with the retry count of the official SDKs. Nothing is hashed until a record is read or written.
"""

import hashlib
import time
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from proxy import Call, Request
from proxy.store.cache import Cache


@dataclass
class Attempt:
    request: Request
    forwarded: frozenset[str]
    """The headers that servers get. The users of one application differ in nothing else."""
    key: str | None
    """The `Idempotency-Key`."""
    retried: bool
    failures: Cache[float]
    """When the first attempts began that failed in this process before they ran a tool."""
    begun: float = field(default_factory=time.time)

    @classmethod
    def of(
        cls, request: Request, forwarded: frozenset[str], failures: Cache[float]
    ) -> "Attempt | None":
        """None if no later request could be known for a repetition of this one."""
        headers = request.caller.headers
        key = headers.get("idempotency-key", "").strip() or None
        count = headers.get("x-stainless-retry-count", "").strip()
        known = request.caller.body and (key or count.isdecimal() or request.mcp.approvals)
        if request.n > 1 or not known:
            return None
        return cls(request, forwarded, key, count.isdecimal() and bool(count.strip("0")), failures)

    @property
    def named(self) -> bool:
        """It has a name that no other request has. Otherwise only its body stands for it."""
        return bool(self.key or self.request.mcp.approvals)

    @property
    def may_repeat(self) -> bool:
        return self.named or self.retried

    @property
    def name(self) -> str:
        return f"key:{self.key}" if self.key else f"body:{self.digest}"

    @cached_property
    def digest(self) -> str:
        """Of the body as JSON, so its spacing and the order of its keys do not count."""
        caller = self.request.caller
        given = {name: caller.headers[name] for name in self.forwarded if name in caller.headers}
        body = msgspec.json.decode(caller.body)
        return hashlib.sha256(msgspec.json.encode([given, body], order="sorted")).hexdigest()

    def note_failure(self) -> None:
        """Its retry must not take the calls of an equal request that was answered before it."""
        if not self.may_repeat:
            self.failures.put(self._likeness(), self.begun, 0)

    def failed_after(self, moment: float) -> bool:
        """Whether its first attempt is known to have begun after `moment`."""
        return (self.failures.peek(self._likeness()) or 0) > moment

    def _likeness(self) -> int:
        caller, last = self.request.caller, self.request.items[-1:]
        ends = [(x.arguments if isinstance(x, Call) else x.text)[-200:] for x in last]
        return hash((caller.id, len(caller.body), *ends))
