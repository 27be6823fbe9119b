"""Gives each API key so many tokens a day. Load it before `routing`.

The counts are kept in memory, and in the proxy's store from a stop to the next start. So they cover
one process, and it needs configured keys: without them, a caller could simply make up a new one.
"""

import json
from collections import Counter
from datetime import UTC, datetime

from pydantic import BaseModel, PositiveInt

from proxy import ConfigError, Context, Finish, Next, Overloaded, Request, Stream


def today() -> str:
    return datetime.now(UTC).date().isoformat()


class Quota:
    class Settings(BaseModel):
        tokens_per_day: PositiveInt

    def __init__(self, settings: Settings, context: Context) -> None:
        server = context.config.server
        if not (server.api_keys or server.api_key_files or context.config.callers):
            raise ConfigError("the quota needs server.api_keys, server.api_key_files or callers")
        self.limit = settings.tokens_per_day
        self.store = context.store
        self.days: dict[str, Counter[str]] = context.keep("spent", dict)

    @property
    def spent(self) -> Counter[str]:
        if (day := today()) not in self.days:
            self.days.clear()
            self.days[day] = Counter()
        return self.days[day]

    async def __aenter__(self) -> None:
        if not self.spent and (saved := await self.store.get("everyone", "quota", today())):
            self.spent.update(json.loads(saved))

    async def __aexit__(self, *_: object) -> None:
        await self.store.put("everyone", "quota", today(), json.dumps(self.spent).encode())

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        if request.purpose != "generate":  # Counting tokens is free.
            return await call_next(request)
        caller = request.caller.id
        if self.spent[caller] >= self.limit:
            raise Overloaded(f"Today's {self.limit} tokens are used up.", code="quota_exceeded")

        def charge(finish: Finish) -> None:
            self.spent[caller] += finish.usage.prompt + finish.usage.completion

        return (await call_next(request)).on_finish(charge)
