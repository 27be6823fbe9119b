"""The answer to a route that does not exist. It is an operation, so that its body is bounded."""

from collections.abc import Sequence

from starlette.routing import compile_path

from proxy.api.openai import error_body
from proxy.api.operation import Incoming, Operation
from proxy.core.errors import InvalidRequest, NotFound
from proxy.core.request import Json


class MethodNotAllowed(InvalidRequest):
    status = 405
    code = "method_not_allowed"


def fallback(known: Sequence[Operation]) -> Operation:
    patterns = [(compile_path(operation.path)[0], operation.method) for operation in known]
    posts = ", ".join(operation.path for operation in known if operation.method == "POST")

    async def refuse(incoming: Incoming) -> Json:
        path = "/" + incoming.path["path"]
        if methods := [method for pattern, method in patterns if pattern.match(path)]:
            raise MethodNotAllowed(f"Use {' or '.join(methods)} on this route.")
        raise NotFound(f"There is no route {path[:200]!r}. The APIs are at {posts}.")

    return Operation("_OTHER", "/*", refuse, error_body)
