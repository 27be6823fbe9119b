"""Typed errors. Each has a stable code and a message that says what to change.

Messages reach clients, logs and traces, so they never hold a secret.
"""


class ConfigError(Exception):
    """The operator's set-up cannot work. Shown as one message, with no traceback."""


class ProxyError(Exception):
    """A request failed. Each API writes this in its own error shape.

    `param` names what is at fault. Below the API layer it is an attribute of `Request` or
    `Sampling`, such as `items` or `max_tokens`, which each API translates to its own field.
    """

    status = 500
    code = "internal_error"
    retry_after = 1
    """Seconds, for the `Retry-After` of a 429 or a 503."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        if code is not None:
            self.code = code


class InvalidRequest(ProxyError):
    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidRequest):
    """The prompt and its reply do not fit the context. A count is None if no worker told it."""

    code = "context_length_exceeded"

    def __init__(
        self,
        message: str,
        *,
        prompt_tokens: int | None = None,
        context_length: int | None = None,
        param: str | None = "items",
    ) -> None:
        super().__init__(message, param=param)
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class Refused(ProxyError):
    """HTTP itself has a status for what is wrong: the key, the method, or the body's size."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


class Forbidden(ProxyError):
    status = 403
    code = "forbidden"


class NotFound(ProxyError):
    status = 404
    code = "not_found"


class UnknownModel(NotFound):
    code = "model_not_found"

    def __init__(self, name: str, known: list[str]) -> None:
        message = f"There is no model {name[:200]!r}. The models are: {', '.join(known) or 'none'}."
        super().__init__(message, param="model")


class Overloaded(ProxyError):
    """Answered with a `Retry-After` header."""

    status = 429
    code = "overloaded"


class WorkerFailed(ProxyError):
    status = 502
    code = "worker_failed"


class Unavailable(ProxyError):
    """Something that the request needs is down for now: every worker, a server or the store."""

    status = 503
    code = "unavailable"


class WorkerTimeout(ProxyError):
    status = 504
    code = "worker_timeout"
