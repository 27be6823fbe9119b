"""`priority` and `cache_salt`, which every API and passed route takes as the engines do."""

import hmac
from typing import Annotated

from msgspec import Meta, Struct

from proxy.api.body import invalid
from proxy.api.operation import Incoming
from proxy.core.request import ADAPTER_FIELDS, PLAIN, Serving


class ServingBody(Struct, kw_only=True):
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None

    def serving(self, incoming: Incoming) -> Serving:
        caller, salt = incoming.caller, self.cache_salt
        if caller.name is None:
            unset = salt is None and self.priority is None
            return PLAIN if unset else Serving(priority=self.priority, salt=salt)
        for field in ADAPTER_FIELDS if caller.models is not None else ():
            if incoming.body.get(field):  # It would reach an adapter that is not on the list.
                raise invalid(field, "Name the adapter as the model.")
        if caller.salt:
            salt = hmac.digest(caller.salt.encode(), (salt or "").encode(), "sha256").hex()
        return Serving(None, self.priority, caller.priority, salt, bool(caller.salt))
