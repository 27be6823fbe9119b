"""Message threads, which the SDK's tool runner uses unasked. None is kept here.

A request that continues one has only the new messages. When the SDK is told that the thread is
gone, it sends the whole conversation.
"""

from proxy.core.errors import NotFound
from proxy.core.request import Json


class NoThread(NotFound):
    code = "thread_not_found"


def refuse_continuation(body: Json) -> None:
    if isinstance(thread := body.get("thread"), dict) and thread.get("type") == "continue":
        raise NoThread("This server keeps no threads. Send the whole conversation.", param="thread")
